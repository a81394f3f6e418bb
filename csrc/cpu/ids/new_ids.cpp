// What a new id gets: a slot, and a row of first values.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {

// One thread, since the order decides the slots. Its cache misses overlap.
void CpuBackend::insert_ids(const IdInsertion& insertion, Context& /*context*/) {
  constexpr int64_t kAhead = 16;
  const auto [vocabulary, pairs, count] = insertion;
  const uint64_t seed = vocabulary.header->seed;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      __builtin_prefetch(vocabulary.slots + vocabulary.first_slot(pairs[i + kAhead].id, seed), 1);
    }
    const Slot pair = pairs[i];
    if (!is_occupied(pair.entry)) continue;
    int64_t place = vocabulary.first_slot(pair.id, seed);
    for (int64_t left = vocabulary.slot_count; left > 0; --left, place = vocabulary.after(place)) {
      if (Slot& slot = vocabulary.slots[place]; !is_occupied(slot.entry) || slot.id == pair.id) {
        slot = pair;
        break;
      }
    }
  }
}

// A task is a range of rows.
void CpuBackend::draw_rows(const RowDrawing& given, Context& context) {
  const int64_t row_cost = int64_t{given.width} * 16;
  const int64_t rows_per_task = ceil_div(kTaskCost, row_cost);
  run_tasks(
      ceil_div(given.count, rows_per_task), given.count * row_cost, context, [&](int64_t task) {
        const RowDrawing drawing = given;  // a copy that no store can change stays in registers
        const auto value = [&](uint64_t choices, int first) {
          return (drawing.quantiles[RowDrawing::choice(choices, first)] +
                  drawing.quantiles[RowDrawing::choice(choices, first + 1)]) *
                 drawing.deviation;
        };
        const int64_t end = std::min((task + 1) * rows_per_task, drawing.count);
        for (int64_t i = task * rows_per_task; i < end; ++i) {
          const uint64_t key = drawing.key_of(drawing.ids[i]);
          float* const row = drawing.rows + i * drawing.width;
          for (int64_t column = 0; column < drawing.width; column += 2) {
            const uint64_t choices = RowDrawing::choices(key, column / 2);
            row[column] = value(choices, 0);
            if (column + 1 < drawing.width) row[column + 1] = value(choices, 2);
          }
        }
      });
}

}  // namespace dense_emb::cpu
