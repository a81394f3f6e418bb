// Cuts the sorted ids into tasks, and sums each row's terms, whatever the destination of the sums.
#pragma once

#include "cpu/backward/sorted_ids.h"
#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {

// Rows [first_row, end_row) of one table, and their ids.
struct RowTask {
  int32_t table;
  uint32_t first_row;
  uint32_t end_row;
  bool uses_max;            // some feature reads the table with MAX
  const Slice* only_slice;  // if just one reads the table
  const Entry* begin;
  const Entry* end;
};

struct RowPlan {
  std::vector<RowTask> tasks;
  int64_t cost = 0;
  int64_t dense_bytes = 0;
};

// With `dense`, a row that is not in use is work too.
RowPlan plan_rows(const Lookup& lookup, const SortedIds& sorted, bool dense);

// The terms of some whole rows, as the kernels take them. A segment has its `end` and its `row`.
struct RowWindow {
  RowFormat format;
  int segment_count;
  const char* terms[kPieceRows + kPrefetchDistance];
  float scales[kPieceRows];
  Segment segments[kPieceRows];
};

// Goes through a task's rows in order. Most go to `sum_window`, which is to sum them. A row with
// MAX, or with more terms than a window holds, is summed here, and goes to `take_row`.
void sum_rows(const Lookup& lookup, const SortedIds& sorted, const RowTask& task,
              const std::function<void(RowWindow& window)>& sum_window,
              const std::function<void(uint32_t row, const float* sums)>& take_row);

}  // namespace dense_emb::cpu
