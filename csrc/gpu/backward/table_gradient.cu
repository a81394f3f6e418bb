#include "gpu/backward/table_gradient.h"
#include "gpu/backward/zero_rows.h"

namespace dense_emb::gpu {
namespace {

std::vector<KeyedTable> assign_keys(const Lookup& lookup) {
  std::vector<KeyedTable> tables;
  tables.reserve(lookup.tables.size());
  for (const Table& table : lookup.tables) {
    const uint32_t first_key = tables.empty() ? 0 : tables.back().end_key();
    tables.push_back({table.data, table.width, table.rows, first_key, kMaxVectorColumns, 0, 0, 0});
  }
  for (int32_t number = 0; number < static_cast<int32_t>(lookup.slices.size()); ++number) {
    const Slice& slice = lookup.slices[number];
    KeyedTable& table = tables[slice.table];
    if (table.end_slice == 0) table.first_slice = number;
    table.end_slice = number + 1;
    const auto allow = [&](const void* rows, int64_t stride, int item_size) {
      const int columns =
          vector_columns(reinterpret_cast<uintptr_t>(rows), stride, table.width, item_size);
      table.vector_columns = std::min(table.vector_columns, columns);
    };
    allow(slice.pooled, slice.pooled_stride, size_of(lookup.pooled_dtype));
    if (lookup.max_indices) {
      allow(lookup.max_indices + slice.packed_offset, slice.packed_stride * sizeof(int32_t),
            sizeof(int32_t));
    }
  }
  return tables;
}

// Vectors need adjacent columns. Misaligned rows only cost more accesses, as vectors.h explains.
void allow_for_updates(std::vector<KeyedTable>& tables, const Lookup& lookup) {
  for (size_t number = 0; number < tables.size(); ++number) {
    if (lookup.tables[number].column_stride != size_of(lookup.table_dtype)) {
      tables[number].vector_columns = 1;
    }
  }
}

std::vector<KeyedSlice> keyed_slices(const Lookup& lookup, const std::vector<KeyedTable>& tables) {
  std::vector<KeyedSlice> slices;
  slices.reserve(lookup.slices.size());
  for (const Slice& slice : lookup.slices) {
    slices.push_back({lookup.tables[slice.table], tables[slice.table].first_key, slice.first_bag,
                      slice.padding, slice.mode});
  }
  return slices;
}

std::vector<TableToUpdate> tables_to_update(const Lookup& lookup, const OptimizerStep* step) {
  std::vector<TableToUpdate> tables(step ? lookup.tables.size() : 0);
  for (size_t t = 0; t < tables.size(); ++t) tables[t] = {lookup.tables[t], step->tables[t]};
  return tables;
}

}  // namespace

void launch_table_gradient(const Lookup& lookup, const GradientDestination& destination,
                           Context& context) {
  const auto* sparse = std::get_if<SparseGradient>(&destination);
  const bool has_ids = lookup.bags.id_count > 0 && !lookup.slices.empty();
  if (sparse && !has_ids) {
    for (size_t table = 0; table < lookup.tables.size(); ++table) sparse->allocate(table, 0);
    return;
  }

  std::vector<KeyedTable> tables = assign_keys(lookup);
  const auto* step = std::get_if<OptimizerStep>(&destination);
  if (step) allow_for_updates(tables, lookup);
  const bool is_dense = std::holds_alternative<DenseGradient>(destination);
  const int64_t zero_blocks = is_dense ? assign_zero_blocks(tables, lookup.table_dtype) : 0;
  const auto [tables_on_device, slices, keyed, updated] = send_descriptors(
      context, tables, lookup.slices, keyed_slices(lookup, tables), tables_to_update(lookup, step));
  GradientSources sources = {tables_on_device, slices, {}};
  if (has_ids) sources.sorted = sort_ids(lookup, keyed, tables.back().end_key(), context);
  if (step) return launch_update_rows(lookup, tables, updated, sources, *step, context);
  if (const auto* norms = std::get_if<GradientNorms>(&destination)) {
    return launch_gradient_norms(lookup, sources, *norms, context);
  }
  if (sparse) {
    keep_used_rows(tables, tables_on_device, sources.sorted, *sparse, context);
    std::tie(sources.tables) = send_descriptors(context, tables);
  }
  launch_store_rows(lookup, sources, zero_blocks, context);
}

}  // namespace dense_emb::gpu
