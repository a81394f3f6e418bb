// The destination of rows that update their table.
//
// A row of zeros is left alone, and the row-wise rule needs a row's squares. One group holds a
// narrow row at once, and sees both. A wide row comes one tile after another. The row-wise rule has
// it summed twice, first to be measured. The other rules sum it once, and pass over its tiles of
// zeros. Where zeros would move a weight too, they pass over only those before the first tile in
// use, and a later kernel catches up on them.
#pragma once

#include "gpu/backward/sum_runs.h"

namespace dense_emb::gpu {

// What the rows of a table share in one step. It has no padding, whose copy would count as a read
// of uninitialised memory.
struct SteppedTable {
  Table table;
  uint32_t first_row;
  uint32_t first_column;
  StepFactors factors;
  uint32_t stochastic_rounding;
  float* state[2];
};

// What the row-wise rule knows of a wide row of the gradient, once all its tiles are summed.
struct alignas(8) RowMeasure {
  float value;       // the sum of its squares, until the update puts its step size here
  uint32_t is_used;  // it is not all zeros
};

constexpr uint32_t kAllZeros = UINT32_MAX;  // in place of a number of columns

struct SquareRoot {
  template <class Number>
  constexpr Number operator()(Number value) const {
    return std::sqrt(value);
  }
};

// `columns` are those that a thread holds.
constexpr bool is_wide(int32_t width, int columns, int warp_width) {
  return width > columns * warp_width;
}

// Any step. Its kernels choose the rule, the dtype and the width of each access as they go.
struct AnyStep {
  static constexpr bool kIsAligned = false;

  Rule rule;
  DType table_dtype;

  DE_DEVICE DType dtype() const { return table_dtype; }
};

// A step without MAX, in which every row of the gradient, the tables and their state is whole,
// aligned vectors. Its kernels are compiled for the rule and for the size of a table's elements.
template <Rule kRule, int kItemSize>
struct AlignedStep {
  static constexpr bool kIsAligned = true;
  static constexpr Rule rule = kRule;

  bool is_float16;

  DE_DEVICE DType dtype() const {
    return kItemSize == 4 ? DType::kFloat32 : is_float16 ? DType::kFloat16 : DType::kBFloat16;
  }
};

// What the passes of a step share.
template <class Step>
struct StepDestination : PlainDestination {
  // A thread also holds their weights and state.
  static constexpr int most_columns(bool uses_max) { return uses_max ? 2 : 4; }
  static constexpr bool kIsAligned = Step::kIsAligned;

  Step step;
  const SteppedTable* tables;
  // For wide rows, by entry. Each is null unless the step needs it.
  RowMeasure* measures;
  uint32_t* skipped_columns;  // before the first tile in use

  DE_DEVICE void begin_table(int32_t number) const {
    shared<SteppedTable>() = load(tables + number);
  }

  DE_DEVICE char* weights_at(const Table& table, uint32_t row, uint32_t column) const {
    if constexpr (kIsAligned) {
      return table.data + uint64_t{column} * size_of(step.dtype()) +
             uint64_t{row} * static_cast<uint32_t>(table.row_stride);
    }
    return table.row(row) + column * table.column_stride;
  }

  // Scales a tile and adds the weights' decay. Returns whether it was other than zeros without
  // that.
  template <int V>
  DE_DEVICE static bool adjust(Lanes lanes, float (&gradient)[V], const float (&weights)[V]) {
    const StepFactors& factors = shared<SteppedTable>().factors;
    bool is_used = false;
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      gradient[v] = scaled(factors, gradient[v]);
      is_used |= gradient[v] != 0;
      gradient[v] = with_weight_decay(factors, gradient[v], weights[v]);
    }
    return any_in(lanes, is_used);
  }

  // The first lane gets the result.
  template <int V>
  DE_DEVICE static float sum_of_squares(Lanes lanes, const float (&gradient)[V]) {
    float sum = 0;
    DE_UNROLL
    for (int v = 0; v < V; ++v) sum += gradient[v] * gradient[v];
    return combine_lanes(lanes, sum, [](float a, float b) { return a + b; });
  }
};

template <class Step>
struct UpdateRows : StepDestination<Step> {
  using Base = StepDestination<Step>;
  using Base::kIsAligned, Base::measures, Base::skipped_columns, Base::step, Base::weights_at;

  DE_DEVICE auto row_prefetcher(uint32_t column) const {
    const SteppedTable& stepped = shared<SteppedTable>();
    return [this, column, table = stepped.table, first = stepped.state[0],
            second = stepped.state[1]](uint32_t row) {
      prefetch(weights_at(table, row, column));
      if (step.rule == Rule::kRowwiseAdagrad) prefetch(first + row);
      if (column_states(step.rule) > 0) prefetch(state_at(first, table, row, column));
      if (column_states(step.rule) > 1) prefetch(state_at(second, table, row, column));
    };
  }

  template <int V>
  DE_DEVICE void finish_row(const KeyedTable&, const RowPart& part, float (&gradient)[V]) const {
    const SteppedTable& stepped = shared<SteppedTable>();
    float weights[V];
    load_values<kIsAligned>(weights_at(stepped.table, part.row, part.column), step.dtype(),
                            weights);
    bool is_used = Base::adjust(part.lanes, gradient, weights);
    const bool has_tiles = is_wide(stepped.table.width, V, warp_width());
    float step_size;
    if (step.rule == Rule::kRowwiseAdagrad) {
      RowMeasure measure = {};  // only the first lane's counts
      if (has_tiles) {
        if (is_first_of(part.lanes)) measure = load(measures + part.entry);
        is_used = any_in(part.lanes, measure.is_used);
      } else {
        measure.value = Base::sum_of_squares(part.lanes, gradient);
      }
      if (!is_used) return;
      if (part.column == 0) {
        float sum = load(stepped.state[0] + part.row);
        measure.value = rowwise_step_size(stepped.factors, measure.value, stepped.table.width, sum,
                                          SquareRoot());
        store(stepped.state[0] + part.row, sum);
        if (has_tiles) store(&measures[part.entry].value, measure.value);
      }
      step_size = shuffle_float(part.lanes, measure.value, part.lanes.first);
    } else {
      if (has_tiles && skipped_columns) is_used |= follows_tile_in_use(part, is_used);
      if (!is_used) return;
      step_size = stepped.factors.step_size;
    }
    update(stepped, part.row, part.column, step_size, gradient, weights);
  }

  // Also notes this tile, if it may be the row's first in use.
  DE_DEVICE bool follows_tile_in_use(const RowPart& part, bool is_used) const {
    bool follows = false;
    if (is_first_of(part.lanes)) {
      follows = part.column > 0 && load(skipped_columns + part.entry) != kAllZeros;
      const uint32_t skipped = is_used ? part.column : uint32_t{kAllZeros};
      if (!follows) store(skipped_columns + part.entry, skipped);
    }
    return any_in(part.lanes, follows);
  }

  template <int V>
  DE_DEVICE void update(const SteppedTable& stepped, uint32_t row, uint32_t column, float step_size,
                        const float (&gradient)[V], float (&weights)[V]) const {
    const auto state = [&](int i) {
      return state_at(stepped.state[i], stepped.table, row, column);
    };
    float states[2][V] = {};
    DE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i < column_states(step.rule))
        load_values<kIsAligned>(state(i), DType::kFloat32, states[i]);
    }
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      float own[2] = {states[0][v], states[1][v]};
      weights[v] = updated_weight(step.rule, stepped.factors, step_size, weights[v], gradient[v],
                                  own, SquareRoot());
      states[0][v] = own[0], states[1][v] = own[1];
    }
    // The addresses are worked out again, since the roots and divisions need their registers.
    if (!kIsAligned || column_states(step.rule) > 0)
      row = not_hoisted(row), column = not_hoisted(column);
    DE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i < column_states(step.rule))
        store_values<kIsAligned>(state(i), DType::kFloat32, states[i]);
    }
    if (step.dtype() != DType::kFloat32 && stepped.stochastic_rounding) {
      const uint32_t key = random_key_of_row(stepped.factors, stepped.first_row + row);
      DE_UNROLL
      for (int v = 0; v < V; ++v) {
        const uint32_t random = random_bits(key, stepped.first_column + column + v);
        weights[v] = rounded_stochastically(step.dtype(), weights[v], random);
      }
    }
    store_values<kIsAligned>(weights_at(stepped.table, row, column), step.dtype(), weights);
  }

  DE_DEVICE static char* state_at(float* state, const Table& table, uint32_t row, uint32_t column) {
    const uint64_t element = uint64_t{row} * static_cast<uint32_t>(table.width) + column;
    return reinterpret_cast<char*>(state + element);
  }
};

// Does what `panel.sum_runs(update)` would, for a step that is an AlignedStep.
void sum_aligned_runs(const RunSummer::Panel& panel, const UpdateRows<AnyStep>& update);

}  // namespace dense_emb::gpu
