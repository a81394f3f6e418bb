// Sorts each table's ids by row, so that a row's gradient terms are adjacent.
#pragma once

#include "cpu/common/tasks.h"

namespace dense_emb::cpu {

// One id of the batch.
struct Entry {
  uint32_t row;
  int32_t payload;  // its bag; or its position, if sample weights or MAX need that
};

struct BagSource {
  int32_t slice;
  float scale;  // MEAN's, or 1
};

struct SortedIds {
  const Entry* entries;              // by table, then row, then position
  std::vector<int64_t> table_begin;  // in `entries`, with a closing entry
  const BagSource* bags;
  const int32_t* bag_of_position;  // null if the payloads are bags
};

SortedIds sort_ids(const Lookup& lookup, const BagPlan& plan, Context& context);

}  // namespace dense_emb::cpu
