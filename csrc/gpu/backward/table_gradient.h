// What the table gradient's kernels share. It sorts the ids by the row that they name, and then
// sums the output gradient over each row's run of ids.
#pragma once

#include "gpu/common/descriptors.h"

namespace dense_emb::gpu {

// The rows of all tables are numbered in one sequence, and a row's number there is its key. The key
// after the last goes to every id that names no row.
struct KeyedTable {
  char* gradient;  // contiguous
  int32_t width;
  uint32_t rows;
  uint32_t first_key;
  int32_t vector_columns;  // that the output gradient allows, and an updated table
  int32_t first_slice;     // no slice outside [first_slice, end_slice) reads the table
  int32_t end_slice;
  int64_t first_zero_block;

  constexpr uint32_t end_key() const { return first_key + rows; }
};

DE_DEVICE int32_t find_table(const Descriptors<KeyedTable>& tables, uint32_t key) {
  return tables.find(key, [](const KeyedTable& table) { return table.first_key; });
}

// What it takes to turn a slice's ids into keys.
struct KeyedSlice {
  Table table;
  uint32_t first_key;
  int32_t first_bag;
  uint32_t padding;
  Mode mode;
};

struct SortedIds {
  int32_t count;
  uint32_t absent_key;
  uint32_t* keys;
  // Each id's bag, which spares a random read. But if the id's position is needed too, for its
  // sample weight, for MAX or for its unpooled row, they are positions, and `bags` is not null.
  uint32_t* payloads;
  uint32_t* bags;   // by position
  int32_t* counts;  // by bag, if any slice uses MEAN

  // The first of [begin, end) whose key is at least `key`.
  DE_DEVICE int32_t lower_bound(int32_t begin, int32_t end, uint32_t key) const {
    return partition_point(begin, end, [&](int32_t i) { return load(keys + i) < key; });
  }
};

SortedIds sort_ids(const Lookup& lookup, const Descriptors<KeyedSlice>& slices, uint32_t absent_key,
                   Context& context);

// Allocates the rows in use. Then `tables` have only those rows, and `sorted` has keys into them.
void keep_used_rows(std::vector<KeyedTable>& tables, const Descriptors<KeyedTable>& on_device,
                    SortedIds& sorted, const SparseGradient& sparse, Context& context);

struct TableToUpdate {
  Table table;
  TableUpdate update;
};

struct GradientSources {
  Descriptors<KeyedTable> tables;
  Descriptors<Slice> slices;
  SortedIds sorted;
};

// Writes each row that has a run, and with `zero_blocks` blocks more, zeroes all the others.
void launch_store_rows(const Lookup& lookup, const GradientSources& sources, int64_t zero_blocks,
                       Context& context);

// `tables` are those that `sources` has on the device.
void launch_update_rows(const Lookup& lookup, const std::vector<KeyedTable>& tables,
                        const Descriptors<TableToUpdate>& updated, const GradientSources& sources,
                        const OptimizerStep& step, Context& context);

void launch_gradient_norms(const Lookup& lookup, const GradientSources& sources,
                           const GradientNorms& norms, Context& context);

void launch_table_gradient(const Lookup& lookup, const GradientDestination& destination,
                           Context& context);

}  // namespace dense_emb::gpu
