// The destination of rows that update their table.
//
// An update needs to know the whole row: whether it is all zeros, and for the row-wise rule its
// squares. One group holds a narrow row at once. Wide rows are summed twice, first to be measured.
#include "gpu/backward/sum_runs.h"

namespace dense_emb::gpu {
namespace {

struct TableToUpdate {
  Table table;
  TableUpdate update;
  bool is_wide;
};

// What the rows of a table share in one step.
struct SteppedTable {
  Table table;
  float* state[2];
  StepFactors factors;
  uint32_t first_row;
  uint32_t first_column;
  // Whole words, since a copy of padding would count as a read of uninitialised memory.
  uint32_t stochastic_rounding;
  uint32_t is_wide;
};

// What an update knows of a row of the gradient, once all its columns are summed.
struct alignas(8) RowMeasure {
  float value;       // the sum of its squares
  uint32_t is_used;  // it is not all zeros
};

struct SquareRoot {
  template <class Number>
  constexpr Number operator()(Number value) const {
    return std::sqrt(value);
  }
};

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
    store<uint32_t>(&result.is_wide,
                    tables.get(number, [](const auto& own) { return own.is_wide; }));
    const TableUpdate update = tables.get(number, [](const auto& own) { return own.update; });
    store(&result.state[0], update.state[0]);
    store(&result.state[1], update.state[1]);
    store(&result.factors, begin_step(rule, update, SquareRoot()));
    store(&result.first_row, update.first_row);
    store(&result.first_column, update.first_column);
    store<uint32_t>(&result.stochastic_rounding, update.stochastic_rounding);
  }
};

struct UpdateRows {
  // A thread also holds their weights and state.
  static constexpr int most_columns(bool uses_max) { return uses_max ? 2 : 4; }
  static constexpr bool kZeroesUnusedRows = false;

  enum Pass : int32_t { kMeasureWideRows, kUpdate };

  Pass pass;
  Rule rule;
  DType dtype;
  const SteppedTable* tables;
  RowMeasure* measures;  // by entry. The row-wise rule replaces the value by the step size

  DE_DEVICE bool wants_table(int32_t number) const {
    return pass != kMeasureWideRows || load(&tables[number].is_wide);
  }

  DE_DEVICE void begin_table(int32_t number) const {
    shared<SteppedTable>() = load(tables + number);
  }

  DE_DEVICE void prefetch_row(uint32_t row, uint32_t column) const {
    if (pass != kUpdate) return;
    prefetch(weights_at(row, column));
    if (rule == Rule::kRowwiseAdagrad) prefetch(shared<SteppedTable>().state[0] + row);
    if (column_states(rule) > 0) prefetch(state_at(0, row, column));
    if (column_states(rule) > 1) prefetch(state_at(1, row, column));
  }

  template <int V>
  DE_DEVICE void finish_row(const KeyedTable&, RowPart part, float (&gradient)[V]) const {
    // Or the lanes' mask is worked out before the loop, where no register is free.
    part.lanes.count = not_hoisted(part.lanes.count);
    part.lanes.first = not_hoisted(part.lanes.first);
    const SteppedTable& stepped = shared<SteppedTable>();
    float weights[V] = {};
    bool is_used = false;
    if (pass == kUpdate || stepped.factors.weight_decay != 0) {
      load_values(weights_at(part.row, part.column), dtype, weights);
    }
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      gradient[v] = scaled(stepped.factors, gradient[v]);
      is_used |= gradient[v] != 0;
      gradient[v] = with_weight_decay(stepped.factors, gradient[v], weights[v]);
    }

    const bool was_measured = pass == kUpdate && stepped.is_wide;
    const bool is_first_lane = is_first_of(part.lanes);
    RowMeasure measure = {};  // only the first lane's counts
    if (!was_measured) {
      measure.is_used = any_in(part.lanes, is_used);
      if (rule == Rule::kRowwiseAdagrad) measure.value = sum_of_squares(part.lanes, gradient);
    }
    if (pass != kUpdate) {
      if (!is_first_lane) return;
      const RowMeasure earlier = load(measures + part.entry);  // of the tiles before
      return store(measures + part.entry,
                   {earlier.value + measure.value, earlier.is_used | measure.is_used});
    }
    if (was_measured) {
      if (is_first_lane) measure = load(measures + part.entry);
      measure.is_used = any_in(part.lanes, measure.is_used);
    }
    if (!measure.is_used) return;

    float step_size = stepped.factors.step_size;
    if (rule == Rule::kRowwiseAdagrad) {
      if (part.column == 0) {
        float sum = load(stepped.state[0] + part.row);
        measure.value = rowwise_step_size(stepped.factors, measure.value, stepped.table.width, sum,
                                          SquareRoot());
        store(stepped.state[0] + part.row, sum);
        if (was_measured) store(measures + part.entry, measure);
      }
      step_size = shuffle_float(part.lanes, measure.value, part.lanes.first);
    }
    update(part, step_size, gradient, weights);
  }

  // The first lane gets the result.
  template <int V>
  DE_DEVICE static float sum_of_squares(Lanes lanes, const float (&gradient)[V]) {
    float sum = 0;
    DE_UNROLL
    for (int v = 0; v < V; ++v) sum += gradient[v] * gradient[v];
    return combine_lanes(lanes, sum, [](float a, float b) { return a + b; });
  }

  template <int V>
  DE_DEVICE void update(const RowPart& part, float step_size, const float (&gradient)[V],
                        float (&weights)[V]) const {
    const SteppedTable& stepped = shared<SteppedTable>();
    float states[2][V] = {};
    DE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i < column_states(rule)) {
        load_values(state_at(i, part.row, part.column), DType::kFloat32, states[i]);
      }
    }
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      float state[2] = {states[0][v], states[1][v]};
      weights[v] = updated_weight(rule, stepped.factors, step_size, weights[v], gradient[v], state,
                                  SquareRoot());
      states[0][v] = state[0], states[1][v] = state[1];
    }
    DE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i < column_states(rule)) {
        store_values(state_at(i, part.row, part.column), DType::kFloat32, states[i]);
      }
    }
    if (dtype != DType::kFloat32 && stepped.stochastic_rounding) {
      const uint32_t key = random_key_of_row(stepped.factors, stepped.first_row + part.row);
      DE_UNROLL
      for (int v = 0; v < V; ++v) {
        const uint32_t random = random_bits(key, stepped.first_column + part.column + v);
        weights[v] = rounded_stochastically(dtype, weights[v], random);
      }
    }
    store_values(weights_at(part.row, part.column), dtype, weights);
  }

  DE_DEVICE static char* weights_at(uint32_t row, uint32_t column) {
    const Table& table = shared<SteppedTable>().table;
    return table.row(row) + column * table.column_stride;
  }

  DE_DEVICE static char* state_at(int which, uint32_t row, uint32_t column) {
    const SteppedTable& stepped = shared<SteppedTable>();
    const uint64_t element = uint64_t{row} * static_cast<uint32_t>(stepped.table.width) + column;
    return reinterpret_cast<char*>(stepped.state[which] + element);
  }
};

RowMeasure* new_measures(const SortedIds& sorted, Context& context) {
  RowMeasure* const measures = context.workspace<RowMeasure>(sorted.count);
  fill_zero(measures, sorted.count * sizeof(RowMeasure), context.stream);
  return measures;
}

}  // namespace

void launch_update_rows(const Lookup& lookup, const std::vector<KeyedTable>& tables,
                        const GradientSources& sources, const OptimizerStep& step,
                        Context& context) {
  std::vector<TableToUpdate> updated;
  updated.reserve(tables.size());
  bool any_is_wide = false;
  for (size_t number = 0; number < tables.size(); ++number) {
    const int columns =
        smaller(tables[number].vector_columns, UpdateRows::most_columns(lookup.max_indices));
    const bool is_wide = tables[number].width > columns * kMinWarpWidth;
    any_is_wide |= is_wide && tables[number].end_slice > 0;
    updated.push_back({lookup.tables[number], step.tables[number], is_wide});
  }
  SteppedTable* const stepped = context.workspace<SteppedTable>(tables.size());
  const bool must_measure = any_is_wide && sources.sorted.count > 0;
  RowMeasure* const measures = must_measure ? new_measures(sources.sorted, context) : nullptr;
  const RunSummer<UpdateRows> summer(lookup, sources, context);
  const auto [descriptors] = send_descriptors(context, updated);
  step.before_writes();
  use_device(context.device);  // it may have used another

  launch(BeginStep{descriptors, step.rule, stepped}, blocks_for(tables.size()), context);
  const auto make_pass = [&](UpdateRows::Pass pass) {
    summer.send_rows_to({pass, step.rule, lookup.table_dtype, stepped, measures});
  };
  if (must_measure) make_pass(UpdateRows::kMeasureWideRows);
  make_pass(UpdateRows::kUpdate);
}

}  // namespace dense_emb::gpu
