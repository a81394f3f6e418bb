// Each sample weight's gradient is its row times its own bag's output gradient.
#include <algorithm>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/common/arrays.h"
#include "cpu/common/row_kernels.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {
namespace {

constexpr int kWindow = 512;

void dot_bags(const Lookup& lookup, const int32_t* offsets, const BagTask& task,
              const FloatArray result) {
  const Slice slice = lookup.slices[task.slice];
  const Table table = lookup.tables[slice.table];
  const auto row_at = [&, ids = lookup.ids](int32_t position) {
    return table.row_of(read(ids, position), slice.padding);
  };

  const char* rows[kWindow + kPrefetchDistance];
  const char* gradients[kWindow];
  int32_t positions[kWindow];
  float divisors[kWindow];
  int waiting = 0;
  const auto flush = [&] {
    float dots[kWindow];
    std::fill_n(rows + waiting, kPrefetchDistance, rows[waiting - 1]);
    column_kernels(table.width)
        .dot(rows, gradients, waiting, {table.width, table.column_stride, lookup.table_dtype},
             lookup.pooled_dtype, dots);
    for (int i = 0; i < waiting; ++i) write(result, positions[i], dots[i] / divisors[i]);
    waiting = 0;
  };

  for (int32_t bag = task.first_bag; bag < task.end_bag; ++bag) {
    const int32_t begin = offsets[bag], end = offsets[bag + 1];
    int32_t count = 0;
    if (slice.mode == Mode::kMean) {
      for (int32_t position = begin; position < end; ++position) {
        count += row_at(position) != kAbsent;
      }
    }
    for (int32_t position = begin; position < end; ++position) {
      const uint32_t row = row_at(position);
      if (row >= table.rows) {
        write(result, position, 0);
        continue;
      }
      rows[waiting] = table.row(row);
      gradients[waiting] = slice.pooled_row(bag);
      positions[waiting] = position;
      divisors[waiting] = static_cast<float>(std::max(count, 1));
      if (++waiting == kWindow) flush();
    }
  }
  if (waiting > 0) flush();
}

}  // namespace

Fault CpuBackend::sample_weight_gradient(const Lookup& lookup, const FloatArray& result,
                                         Context& context) {
  const BagPlan plan = plan_bags(lookup, context);
  if (plan.fault) return plan.fault;
  run_tasks(plan.tasks.size(), plan.cost, context,
            [&](int64_t task) { dot_bags(lookup, plan.offsets, plan.tasks[task], result); });
  for (int32_t spare = plan.offsets[lookup.bags.count]; spare < lookup.bags.id_count; ++spare) {
    write(result, spare, 0);
  }
  return {};
}

}  // namespace dense_emb::cpu
