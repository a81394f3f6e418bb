// The destination of a dense or sparse gradient's rows.
#include "gpu/backward/sum_runs.h"

namespace dense_emb::gpu {
namespace {

struct StoreRows : PlainDestination {
  static constexpr int most_columns(bool uses_max) { return gpu::most_columns(uses_max); }
  static constexpr bool kZeroesUnusedRows = true;

  DType dtype;

  // Read from the arguments, it would be loaded in each round of the loop over rows.
  DE_DEVICE void begin_table(int32_t) const { shared<DType>() = dtype; }

  template <int V>
  DE_DEVICE void finish_row(const KeyedTable& table, const RowPart& part,
                            const float (&sum)[V]) const {
    const uint64_t element = uint64_t{part.row} * static_cast<uint32_t>(table.width) + part.column;
    const DType stored = shared<DType>();
    store_values(table.gradient + element * size_of(stored), stored, sum);
  }
};

}  // namespace

void launch_store_rows(const Lookup& lookup, const GradientSources& sources, int64_t zero_blocks,
                       Context& context) {
  const RunSummer summer(lookup, sources, StoreRows::most_columns(lookup.max_indices), context);
  summer.send_rows_to(StoreRows{{}, lookup.table_dtype}, zero_blocks);
}

}  // namespace dense_emb::gpu
