// An optimizer's step: its factors, the row-wise rule's measures of wide rows, and the update.
#include "gpu/backward/update_rows.h"

namespace dense_emb::gpu {
namespace {

// A thread for each table.
struct BeginStep {
  Descriptors<TableToUpdate> tables;
  Rule rule;
  SteppedTable* results;

  DE_DEVICE void operator()(int64_t block) const {
    if (global_thread(block) >= tables.count) return;
    const auto number = static_cast<int32_t>(global_thread(block));
    SteppedTable& result = results[number];
    store(&result.table, tables.get(number, [](const auto& own) { return own.table; }));
    const TableUpdate update = tables.get(number, [](const auto& own) { return own.update; });
    store(&result.state[0], update.state[0]);
    store(&result.state[1], update.state[1]);
    store(&result.factors, begin_step(rule, update, SquareRoot()));
    store(&result.first_row, update.first_row);
    store(&result.first_column, update.first_column);
    store<uint32_t>(&result.stochastic_rounding, update.stochastic_rounding);
  }
};

// The destination of the row-wise rule's first pass.
struct MeasureWideRows : StepDestination<AnyStep> {
  DE_DEVICE bool wants_table(const KeyedTable& table, int columns) const {
    return is_wide(table.width, columns, warp_width());
  }

  template <int V>
  DE_DEVICE void finish_row(const KeyedTable&, const RowPart& part, float (&gradient)[V]) const {
    const SteppedTable& stepped = shared<SteppedTable>();
    float weights[V] = {};
    if (stepped.factors.weight_decay != 0) {
      load_values(weights_at(stepped.table, part.row, part.column), step.dtype(), weights);
    }
    const bool is_used = adjust(part.lanes, gradient, weights);
    const float squares = sum_of_squares(part.lanes, gradient);
    if (!is_first_of(part.lanes)) return;
    const RowMeasure earlier = part.column > 0 ? load(measures + part.entry) : RowMeasure{};
    store(measures + part.entry, {earlier.value + squares, earlier.is_used | is_used});
  }
};

// Updates the leading tiles of zeros of the wide rows in use. A thread looks at an entry, and then
// the warp takes each row that its lanes have found, with a lane for every warp_width()-th column.
struct UpdateSkippedColumns {
  Descriptors<KeyedTable> tables;
  SortedIds sorted;
  int32_t chunk_size;
  int32_t most_columns;
  UpdateRows<AnyStep> destination;

  DE_DEVICE uint32_t skipped_at(int64_t entry) const {
    if (entry >= sorted.count || !stands_for_run(sorted, chunk_size, entry)) return 0;
    const KeyedTable table = tables[find_table(tables, load(sorted.keys + entry))];
    if (!is_wide(table.width, smaller(table.vector_columns, most_columns), warp_width())) return 0;
    const uint32_t skipped = load(destination.skipped_columns + entry);
    return skipped == kAllZeros ? 0 : skipped;
  }

  DE_DEVICE void operator()(int64_t block) const {
    const uint32_t own = skipped_at(global_thread(block));
    if (!any_in_warp(own > 0)) return;
    DE_NO_UNROLL
    for (int lane = 0; lane < warp_width(); ++lane) {
      const uint32_t skipped = shuffle(own, lane);
      const int64_t entry = global_thread(block) - own_lane() + lane;
      if (skipped > 0) update(load(sorted.keys + entry), skipped);
    }
  }

  DE_DEVICE void update(uint32_t key, uint32_t columns) const {
    const int32_t number = find_table(tables, key);
    const uint32_t row = key - tables[number].first_key;
    const SteppedTable stepped = load(destination.tables + number);
    DE_NO_UNROLL
    for (uint32_t column = own_lane(); column < columns; column += warp_width()) {
      float weight[1];
      load_values(destination.weights_at(stepped.table, row, column), destination.step.dtype(),
                  weight);
      const float gradient[1] = {
          with_weight_decay(stepped.factors, scaled(stepped.factors, 0.f), weight[0])};
      destination.update(stepped, row, column, stepped.factors.step_size, gradient, weight);
    }
  }
};

// Whether a gradient of zero changes a column of a row in use. Without eps, Adagrad may get 0 / 0.
bool zeros_have_effect(Rule rule, const TableUpdate& update) {
  return update.weight_decay != 0 || rule == Rule::kSparseAdam ||
         (rule == Rule::kAdagrad && !(static_cast<float>(update.eps) > 0));
}

// Whether a table, whose gradient comes in vectors of `columns`, may be part of an AlignedStep.
bool is_aligned(const Table& table, const TableUpdate& update, int columns, Rule rule,
                DType dtype) {
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  columns = std::min(
      columns, vector_columns(address(table.data), table.row_stride, table.width, size_of(dtype)));
  for (int i = 0; i < column_states(rule); ++i) {
    columns =
        std::min(columns, vector_columns(address(update.state[i]), 0, table.width, sizeof(float)));
  }
  return columns >= UpdateRows<AnyStep>::most_columns(false) && table.row_stride <= UINT32_MAX;
}

}  // namespace

void launch_update_rows(const Lookup& lookup, const std::vector<KeyedTable>& tables,
                        const Descriptors<TableToUpdate>& updated, const GradientSources& sources,
                        const OptimizerStep& step, Context& context) {
  const int most_columns = UpdateRows<AnyStep>::most_columns(lookup.max_indices);
  const bool is_rowwise = step.rule == Rule::kRowwiseAdagrad;
  bool must_know_rows = false, all_are_aligned = true;
  for (size_t number = 0; number < tables.size(); ++number) {
    const KeyedTable& table = tables[number];
    if (table.end_slice == 0 || table.rows == 0) continue;
    const int columns = std::min(table.vector_columns, most_columns);
    must_know_rows |= is_wide(table.width, columns, kMinWarpWidth) &&
                      (is_rowwise || zeros_have_effect(step.rule, step.tables[number]));
    all_are_aligned &= is_aligned(lookup.tables[number], step.tables[number], columns, step.rule,
                                  lookup.table_dtype);
  }
  SteppedTable* const stepped = context.workspace<SteppedTable>(tables.size());
  StepDestination<AnyStep> common = {
      {}, {step.rule, lookup.table_dtype}, stepped, nullptr, nullptr};
  const int32_t entries = sources.sorted.count;
  if (must_know_rows && entries > 0) {
    if (is_rowwise) {
      common.measures = context.workspace<RowMeasure>(entries);
    } else {
      common.skipped_columns = context.workspace<uint32_t>(entries);
    }
  }
  const RunSummer summer(lookup, sources, most_columns, context);
  step.before_writes();
  use_device(context.device);  // it may have used another

  launch(BeginStep{updated, step.rule, stepped}, blocks_for(tables.size()), context);
  if (common.measures) summer.send_rows_to(MeasureWideRows{common});
  const UpdateRows<AnyStep> update = {common};
  summer.for_panels([&](const RunSummer::Panel& panel) {
    all_are_aligned && !lookup.max_indices ? sum_aligned_runs(panel, update)
                                           : panel.sum_runs(update);
    panel.join_runs(update);  // at most one row of each chunk, which is not worth more kernels
  });
  if (common.skipped_columns) {
    launch(UpdateSkippedColumns{sources.tables, sources.sorted, summer.chunk_size(), most_columns,
                                update},
           blocks_for(entries), context);
  }
}

}  // namespace dense_emb::gpu
