// What is done with a finished row of a table gradient: an optimizer's update, or a norm.
//
// These cover each column exactly once, which tiles do not.
#pragma once

#include "cpu/common/tiling.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {
namespace {

DE_INLINE RowFormat format_of_sums(int64_t count) {
  return {count, sizeof(float), DType::kFloat32};
}

// A norm reads all rows as one, with the zeros between them.
DE_INLINE int64_t extent(const RowConsumer& norm, const SummedRows& rows) {
  return (rows.count - 1) * rows.stride + norm.width;
}

template <int N>
DE_INLINE Floats<N> magnitudes(Floats<N> values) {
  return bit_cast<Floats<N>>(bit_cast<Bits<N>>(values) & 0x7fffffffu);
}

// Follows the order that core/update.h gives. It holds copies, which no store can change.
template <Rule kRule, DType kDType>
class RowUpdates {
 public:
  DE_INLINE RowUpdates(const RowUpdater& updater, const StepFactors& factors)
      : table_(updater.table),
        format_{updater.width, table_.column_stride, kDType},
        update_(updater.update),
        factors_(factors) {}

  DE_INLINE void apply(const SummedRows rows) const {
    bool is_used[SummedRows::kMostRows];
    float squares[SummedRows::kMostRows], step_sizes[SummedRows::kMostRows];
    for (int i = 0; i < rows.count; ++i) {
      const float* sums = rows.sums + i * rows.stride;
      is_used[i] = !is_all_zeros(sums);
      if (kIsRowwise) squares[i] = sum_of_squares(rows.segments[i].row, sums);
    }
    // In a loop of its own, so that the processor overlaps the divisions and square roots.
    for (int i = 0; kIsRowwise && i < rows.count; ++i) {
      if (!is_used[i]) continue;
      float& sum = update_.state[0][rows.segments[i].row];
      step_sizes[i] = rowwise_step_size(factors_, squares[i], table_.width, sum, SquareRoot());
    }
    for (int i = 0; i < rows.count; ++i) {
      if (!is_used[i]) continue;
      update(rows.segments[i].row, rows.sums + i * rows.stride,
             kIsRowwise ? step_sizes[i] : factors_.step_size);
    }
  }

 private:
  static constexpr bool kIsRowwise = kRule == Rule::kRowwiseAdagrad;

  DE_INLINE bool is_all_zeros(const float* sums) const {
    if (DE_LIKELY(scaled(factors_, sums[0]) != 0)) return false;
    return 0 == sum_columns<DType::kFloat32>(
                    format_of_sums(format_.width), [&](auto lanes, int64_t column) {
                      constexpr int N = decltype(lanes)::kCount;
                      return magnitudes<N>(scaled(factors_, read<Floats<N>>(sums + column)));
                    });
  }

  template <int N>
  DE_INLINE Floats<N> gradient(const float* sums, const char* weights, int64_t column) const {
    return with_weight_decay(factors_, scaled(factors_, read<Floats<N>>(sums + column)),
                             load<kDType, N>(weights + column * format_.column_stride));
  }

  DE_INLINE float sum_of_squares(uint32_t row, const float* sums) const {
    return sum_columns<kDType>(format_, [&](auto lanes, int64_t column) {
      const auto values = gradient<decltype(lanes)::kCount>(sums, table_.row(row), column);
      return values * values;
    });
  }

  DE_INLINE void update(uint32_t row, const float* sums, float step_size) const {
    constexpr int kStates = column_states(kRule);
    char* const weights = table_.row(row);
    const int64_t first = row * format_.width;
    const uint32_t row_key = random_key_of_row(factors_, update_.first_row + row);
    for_columns<kDType>(format_, [&](auto lanes, int64_t column) {
      constexpr int N = decltype(lanes)::kCount;
      char* const address = weights + column * format_.column_stride;
      Floats<N> state[2] = {};
      if constexpr (kStates > 0) state[0] = read<Floats<N>>(update_.state[0] + first + column);
      if constexpr (kStates > 1) state[1] = read<Floats<N>>(update_.state[1] + first + column);
      Floats<N> weight = updated_weight(kRule, factors_, step_size, load<kDType, N>(address),
                                        gradient<N>(sums, weights, column), state, SquareRoot());
      if constexpr (kStates > 0) write(update_.state[0] + first + column, state[0]);
      if constexpr (kStates > 1) write(update_.state[1] + first + column, state[1]);
      if (kDType != DType::kFloat32 && update_.stochastic_rounding) {
        const uint32_t in_whole_table = update_.first_column + static_cast<uint32_t>(column);
        const Bits<N> random = random_bits<Bits<N>>(row_key, lane_numbers<N>() + in_whole_table);
        weight = rounded_stochastically(kDType, weight, random);
      }
      write(address, rounded<kDType, N>(weight));
    });
  }

  const Table table_;
  const RowFormat format_;
  const TableUpdate update_;
  const StepFactors factors_;
};

template <Rule kRule, DType kDType>
__attribute__((flatten)) void update_rows(RowConsumer& consumer, const SummedRows& rows) {
  const auto& updater = static_cast<const RowUpdater&>(consumer);
  StepFactors factors = updater.factors;
  if (factors.weight_decay != 0 || factors.gradient_prescale != 1) {
    return RowUpdates<kRule, kDType>(updater, factors).apply(rows);
  }
  // So that the compiler drops both from the loops.
  factors.weight_decay = 0;
  factors.gradient_prescale = 1;
  RowUpdates<kRule, kDType>(updater, factors).apply(rows);
}

RowConsumer::Take updater(Rule rule, DType table_dtype) {
  RowConsumer::Take take = nullptr;
  with_dtype(table_dtype, [&](auto dtype) {
    constexpr RowConsumer::Take kByRule[] = {
        update_rows<Rule::kSgd, dtype>, update_rows<Rule::kAdagrad, dtype>,
        update_rows<Rule::kRowwiseAdagrad, dtype>, update_rows<Rule::kSparseAdam, dtype>};
    take = kByRule[static_cast<int>(rule)];
  });
  return take;
}

// Adds the rows' magnitudes, or their squares. It sums them again if a float was too narrow.
template <int kPower>
__attribute__((flatten)) void add_powers(RowConsumer& norm, const SummedRows& rows) {
  const auto sum_with = [&](float factor) {
    const float sum = sum_columns<DType::kFloat32>(
        format_of_sums(extent(norm, rows)), [&](auto lanes, int64_t column) {
          constexpr int N = decltype(lanes)::kCount;
          const Floats<N> values = factor * read<Floats<N>>(rows.sums + column);
          return kPower == 2 ? values * values : magnitudes<N>(values);
        });
    return sum / power(factor, kPower);
  };
  double sum = sum_with(1);
  const bool overflowed = __builtin_isinf(sum);
  if (DE_UNLIKELY(overflowed || sum < power(1 / GradientNorms::kSafeRange, 2))) {
    sum = sum_with(overflowed ? 1 / GradientNorms::kRescale : GradientNorms::kRescale);
  }
  static_cast<RowNorm&>(norm).total += sum;
}

// Magnitudes are in the order of their bits, with NaN above infinity.
template <int N>
DE_INLINE int32_t largest_lane(Ints<N> bits) {
  return reduce_lanes<Ints, N>(bits, [](auto low, auto high) { return low > high ? low : high; });
}

__attribute__((flatten)) void keep_largest(RowConsumer& norm, const SummedRows& rows) {
  double& total = static_cast<RowNorm&>(norm).total;
  Ints<kNativeLanes> largest = Ints<kNativeLanes>{} + bit_cast<int32_t>(static_cast<float>(total));
  for_columns<DType::kFloat32>(format_of_sums(extent(norm, rows)), [&](auto lanes, int64_t column) {
    constexpr int N = decltype(lanes)::kCount;
    const Ints<N> bits = read<Ints<N>>(rows.sums + column) & 0x7fffffff;
    Ints<kNativeLanes> next = {};
    if constexpr (N == kNativeLanes) {
      next = bits;
    } else {
      next += largest_lane<N>(bits);
    }
    largest = next > largest ? next : largest;
  });
  total = bit_cast<float>(largest_lane<kNativeLanes>(largest));
}

RowConsumer::Take norm(GradientNorms::Order order) {
  return order == GradientNorms::kOne   ? add_powers<1>
         : order == GradientNorms::kTwo ? add_powers<2>
                                        : keep_largest;
}

}  // namespace
}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
