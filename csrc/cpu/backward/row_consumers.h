// What is done with a finished row of a table gradient: an optimizer's update, or a norm.
//
// These cover each column exactly once, which tiles do not.
#pragma once

#include "cpu/common/tiling.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {
namespace {

// How far ahead gradient rows are prefetched. Their stride is often a large power of two, which
// leaves them few places in the first-level cache.
DE_INLINE int terms_ahead(int64_t width) {
  const int64_t rows = 512 / buffer_stride(width);
  return rows < 2 ? 2 : rows < kPrefetchDistance ? rows : kPrefetchDistance;
}

DE_INLINE const float* floats(const char* row) { return reinterpret_cast<const float*>(row); }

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
        factors_(factors),
        rows_ahead_(updater.prefetch_distance),
        terms_ahead_(terms_ahead(updater.width)) {}

  DE_INLINE void apply(const SummedRows rows) const {
    if constexpr (kRule != Rule::kRowwiseAdagrad) {
      for (int i = 0; i < rows.count; ++i) {
        if (is_used(rows, i)) update(rows, i, factors_.step_size);
      }
    } else {
      const int at_once = rows_at_once(format_.width);
      for (int first = 0; first < rows.count; first += at_once) {
        const int count = rows.count - first < at_once ? rows.count - first : at_once;
        apply_rowwise({rows.rows + first, rows.sums + first, count});
      }
    }
  }

 private:
  static constexpr int kStates = column_states(kRule);

  DE_INLINE void apply_rowwise(const SummedRows rows) const {
    bool used[SummedRows::kMostAtOnce];
    float squares[SummedRows::kMostAtOnce], step_sizes[SummedRows::kMostAtOnce];
    for (int i = 0; i < rows.count; ++i) {
      prefetch(address(update_.state[0] + rows.rows[i + rows_ahead_]));
      used[i] = is_used(rows, i);
      squares[i] = sum_of_squares(rows, i);
    }
    // In a loop of its own, so that the processor overlaps the divisions and square roots.
    for (int i = 0; i < rows.count; ++i) {
      if (!used[i]) continue;
      float& sum = update_.state[0][rows.rows[i]];
      step_sizes[i] = rowwise_step_size(factors_, squares[i], table_.width, sum, SquareRoot());
    }
    for (int i = 0; i < rows.count; ++i) {
      if (used[i]) update(rows, i, step_sizes[i]);
    }
  }

  DE_INLINE bool is_used(const SummedRows& rows, int i) const {
    return !is_all_zeros(floats(rows.sums[i]));
  }

  DE_INLINE bool is_all_zeros(const float* sums) const {
    if (DE_LIKELY(scaled(factors_, sums[0]) != 0)) return false;
    return 0 == sum_columns<DType::kFloat32>(
                    float_columns(format_.width), [&](auto lanes, int64_t column) {
                      constexpr int N = decltype(lanes)::kCount;
                      return magnitudes<N>(scaled(factors_, read<Floats<N>>(sums + column)));
                    });
  }

  template <int N>
  DE_INLINE Floats<N> gradient(const float* sums, const char* weights, int64_t column) const {
    return with_weight_decay(factors_, scaled(factors_, read<Floats<N>>(sums + column)),
                             load<kDType, N>(weights + column * format_.column_stride));
  }

  DE_INLINE float sum_of_squares(const SummedRows& rows, int i) const {
    const float* const sums = floats(rows.sums[i]);
    const float* const later_sums = floats(rows.sums[i + terms_ahead_]);
    const char* const weights = table_.row(rows.rows[i]);
    LaneSums squares;
    for_columns<kDType>(
        format_,
        [&](auto lanes, int64_t column) {
          const auto values = gradient<decltype(lanes)::kCount>(sums, weights, column);
          squares.add(lanes, values * values);
        },
        [&](int64_t column) { prefetch(address(later_sums + column)); });
    return squares.total();
  }

  DE_INLINE void update(const SummedRows& rows, int i, float step_size) const {
    const uint32_t row = rows.rows[i], later_row = rows.rows[i + rows_ahead_];
    const float* const sums = floats(rows.sums[i]);
    const float* const later_sums = floats(rows.sums[i + terms_ahead_]);
    char* const weights = table_.row(row);
    const char* const later_weights = table_.row(later_row);
    const int64_t first = row * format_.width, later_first = later_row * format_.width;
    const auto prefetch_at = [&](int64_t column) {
      if (kRule != Rule::kRowwiseAdagrad) prefetch(address(later_sums + column));
      prefetch(address(later_weights + column * kSize<kDType>));
      if constexpr (kStates > 0) prefetch(address(update_.state[0] + later_first + column));
      if constexpr (kStates > 1) prefetch(address(update_.state[1] + later_first + column));
    };
    const uint32_t row_key = random_key_of_row(factors_, update_.first_row + row);
    const auto update_columns = [&](auto lanes, int64_t column) {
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
    };
    for_columns<kDType>(format_, update_columns, prefetch_at);
  }

  const Table table_;
  const RowFormat format_;
  const TableUpdate update_;
  const StepFactors factors_;
  const int rows_ahead_;
  const int terms_ahead_;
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

// Calls `body(lanes, values)` for all the sums of rows [first, end).
template <class Body>
DE_INLINE void for_sums(const SummedRows& rows, int first, int end, int64_t width,
                        const Body& body) {
  const int distance = terms_ahead(width);
  for (int i = first; i < end; ++i) {
    const float* const sums = floats(rows.sums[i]);
    const float* const later_sums = floats(rows.sums[i + distance]);
    for_columns<DType::kFloat32>(
        float_columns(width),
        [&](auto lanes, int64_t column) {
          body(lanes, read<Floats<decltype(lanes)::kCount>>(sums + column));
        },
        [&](int64_t column) { prefetch(address(later_sums + column)); });
  }
}

// Of the rows' magnitudes, or of their squares. It sums them again if a float was too narrow.
template <int kPower>
DE_INLINE double sum_of_powers(const SummedRows& rows, int first, int end, int64_t width) {
  const auto sum_with = [&](float factor) {
    LaneSums sums;
    for_sums(rows, first, end, width, [&](auto lanes, auto values) {
      values *= factor;
      sums.add(lanes, kPower == 2 ? values * values : magnitudes<decltype(lanes)::kCount>(values));
    });
    return sums.total() / power(factor, kPower);
  };
  double sum = sum_with(1);
  const bool overflowed = __builtin_isinf(sum);
  if (DE_UNLIKELY(overflowed || sum < power(1 / GradientNorms::kSafeRange, 2))) {
    sum = sum_with(overflowed ? 1 / GradientNorms::kRescale : GradientNorms::kRescale);
  }
  return sum;
}

template <int kPower>
__attribute__((flatten)) void add_powers(RowConsumer& norm, const SummedRows& rows) {
  const int at_once = rows_at_once(norm.width);
  for (int first = 0; first < rows.count; first += at_once) {
    const int end = rows.count - first < at_once ? rows.count : first + at_once;
    static_cast<RowNorm&>(norm).total += sum_of_powers<kPower>(rows, first, end, norm.width);
  }
}

// Magnitudes are in the order of their bits, with NaN above infinity.
template <int N>
DE_INLINE int32_t largest_lane(Ints<N> bits) {
  return reduce_lanes<Ints, N>(bits, [](auto low, auto high) { return low > high ? low : high; });
}

__attribute__((flatten)) void keep_largest(RowConsumer& norm, const SummedRows& rows) {
  double& total = static_cast<RowNorm&>(norm).total;
  Ints<kNativeLanes> largest = Ints<kNativeLanes>{} + bit_cast<int32_t>(static_cast<float>(total));
  for_sums(rows, 0, rows.count, norm.width, [&](auto lanes, auto values) {
    constexpr int N = decltype(lanes)::kCount;
    const Ints<N> bits = bit_cast<Ints<N>>(values) & 0x7fffffff;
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
