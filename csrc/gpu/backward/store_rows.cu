// The destination of a dense or sparse gradient's rows.
#include "gpu/backward/sum_runs.h"

namespace dense_emb::gpu {
namespace {

struct StoreRows {
  static constexpr int most_columns(bool uses_max) { return gpu::most_columns(uses_max); }
  static constexpr bool kZeroesUnusedRows = true;

  DType dtype;

  DE_DEVICE bool wants_table(int32_t) const { return true; }
  DE_DEVICE void begin_table(int32_t) const {}
  DE_DEVICE void prefetch_row(uint32_t, uint32_t) const {}

  template <int V>
  DE_DEVICE void finish_row(const KeyedTable& table, const RowPart& part,
                            const float (&sum)[V]) const {
    const uint64_t element = uint64_t{part.row} * static_cast<uint32_t>(table.width) + part.column;
    store_values(table.gradient + element * size_of(dtype), dtype, sum);
  }
};

}  // namespace

void launch_store_rows(const Lookup& lookup, const GradientSources& sources, int64_t zero_blocks,
                       Context& context) {
  RunSummer<StoreRows>(lookup, sources, context).send_rows_to({lookup.table_dtype}, zero_blocks);
}

}  // namespace dense_emb::gpu
