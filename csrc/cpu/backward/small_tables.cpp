#include "cpu/backward/small_tables.h"

#include <algorithm>
#include <cstring>

#include "cpu/common/arrays.h"
#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kMaxTableBytes = 512 << 10;
// A table with more work than this goes to buckets, so that threads can share it.
constexpr int64_t kMaxTableCost = 8 * kTaskCost;
constexpr int kWindow = 512;

void scatter_slice(const Lookup& lookup, const int32_t* offsets, const Slice slice) {
  const Table table = lookup.tables[slice.table];
  const auto row_at = [&, ids = lookup.ids](int32_t position) {
    return table.row_of(read(ids, position), slice.padding);
  };
  RowWindow window;
  window.format = {table.width, size_of(lookup.pooled_dtype), lookup.pooled_dtype};
  uint32_t rows[kWindow];
  int waiting = 0;
  const auto flush = [&] {
    if (waiting == 0) return;
    std::fill_n(window.terms + waiting, kPrefetchDistance, window.terms[waiting - 1]);
    column_kernels(table.width)
        .add_to_slots(window, rows, waiting, reinterpret_cast<float*>(table.data), table.width);
    waiting = 0;
  };

  for (int32_t bag = slice.first_bag; bag < slice.first_bag + slice.bags; ++bag) {
    const int32_t begin = offsets[bag], end = offsets[bag + 1];
    int32_t count = 0;
    if (slice.mode == Mode::kMean) {
      for (int32_t position = begin; position < end; ++position) {
        count += row_at(position) != kAbsent;
      }
    }
    const float scale = 1 / static_cast<float>(std::max(count, 1));
    for (int32_t position = begin; position < end; ++position) {
      const uint32_t row = row_at(position);
      if (row >= table.rows) continue;
      rows[waiting] = row;
      window.terms[waiting] = slice.pooled_row(bag);
      window.scales[waiting] = scale * sample_weight(lookup.sample_weights, position);
      if (++waiting == kWindow) flush();
    }
  }
  flush();
}

}  // namespace

Lookup scatter_small_tables(const Lookup& lookup, const int32_t* offsets, Context& context) {
  Lookup rest = lookup;
  if (lookup.table_dtype != DType::kFloat32) return rest;
  std::vector<int64_t> costs(lookup.tables.size());
  std::vector<std::vector<const Slice*>> readers(lookup.tables.size());
  for (const Slice& slice : lookup.slices) {
    const int64_t ids = offsets[slice.first_bag + slice.bags] - offsets[slice.first_bag];
    // The clamp only prevents overflow: a table with such rows is not small.
    const int64_t row_bytes = std::min(lookup.tables[slice.table].row_stride, kMaxTableBytes);
    costs[slice.table] += (ids + slice.bags) * (row_bytes + kStepCost);
    readers[slice.table].push_back(&slice);
  }

  std::vector<size_t> small;
  int64_t total_cost = 0;
  for (size_t t = 0; t < lookup.tables.size(); ++t) {
    const int64_t bytes = lookup.tables[t].rows * lookup.tables[t].row_stride;
    const bool uses_max = std::any_of(readers[t].begin(), readers[t].end(),
                                      [](const Slice* slice) { return slice->mode == Mode::kMax; });
    if (bytes == 0 || bytes > kMaxTableBytes || costs[t] > kMaxTableCost || uses_max) continue;
    small.push_back(t);
    total_cost += costs[t] + bytes;
    rest.tables[t].rows = 0;
  }
  run_tasks(small.size(), total_cost, context, [&](int64_t task) {
    const Table& table = lookup.tables[small[task]];
    std::memset(table.data, 0, table.rows * table.row_stride);
    for (const Slice* slice : readers[small[task]]) scatter_slice(lookup, offsets, *slice);
  });
  return rest;
}

}  // namespace dense_emb::cpu
