// Compiled once for each instruction set, into the namespace DE_INSTRUCTION_SET.
#include "cpu/backward/group_ids.h"
#include "cpu/backward/row_consumers.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {
namespace {

template <class Tiling>
__attribute__((noinline)) void consume_window(const Tiling tiling, const RowWindow& window,
                                              RowConsumer& consumer, float* buffer) {
  const int at_once = rows_at_once(consumer.width), distance = terms_ahead(consumer.width);
  const int64_t stride = buffer_stride(consumer.width) * sizeof(float);
  const int32_t* const ends = window.ends;
  const int first_term = window.first_term, count = window.row_count;
  char* sums[SummedRows::kMostAtOnce + kPrefetchDistance];
  for (int i = 0; i < at_once + distance; ++i) {
    sums[i] = reinterpret_cast<char*>(buffer) + (i < at_once ? i : 0) * stride;
  }
  for (int first = 0, begin = 0; first < count; first += at_once) {
    const int rows = count - first < at_once ? count - first : at_once;
    for (int i = 0; i < rows; ++i) {
      const int end = ends[first + i] - first_term;
      int64_t column = 0;
      do {
        sum_tile(tiling, window.terms, window.scales, begin, end, column, distance)
            .template store_as<DType::kFloat32>(sums[i], column, 0, false);
      } while (tiling.advance(column));
      begin = end;
    }
    consumer.take(consumer, {window.rows + first, sums, rows});
  }
}

// A row is one tile, which is read whole before it is written, so its vectors may overlap.
template <class Tiling>
__attribute__((noinline)) void add_terms(const Tiling tiling, const RowWindow& window,
                                         const uint32_t* slots, int count, float* sums,
                                         int64_t stride) {
  for (int i = 0; i < count; ++i) {
    tiling.prefetch_input(address(window.terms[i + kPrefetchDistance]), 0);
    char* const total = reinterpret_cast<char*>(sums + slots[i] * stride);
    auto tile = tiling.new_tile();
    tile.start_from(total);
    tiling.add(tile, window.terms[i], 0, window.scales[i]);
    tile.template store_as<DType::kFloat32>(total, 0, 0, false);
  }
}

template <DType kDType>
void add_wide_terms(const RowWindow& window, const uint32_t* slots, int count, float* sums,
                    int64_t stride) {
  const RowFormat format = window.format;
  for (int i = 0; i < count; ++i) {
    prefetch_bytes(window.terms[i + kPrefetchDistance], format.width * kSize<kDType>);
    const char* const term = window.terms[i];
    const float scale = window.scales[i];
    float* const total = sums + slots[i] * stride;
    for_columns<kDType>(format, [&](auto lanes, int64_t column) {
      constexpr int N = decltype(lanes)::kCount;
      const auto value = load<kDType, N>(term + column * kSize<kDType>);
      write(total + column, read<Floats<N>>(total + column) + scale * value);
    });
  }
}

void add_to_slots(const RowWindow& window, const uint32_t* slots, int count, float* sums,
                  int64_t stride) {
  with_dtype(window.format.dtype, [&](auto dtype) {
    if (window.format.width > kWidestInSlots)
      return add_wide_terms<dtype>(window, slots, count, sums, stride);
    with_tiling_of<dtype, kNativeLanes, kWidestInSlots / kNativeLanes>(
        window.format, [&](auto tiling) { add_terms(tiling, window, slots, count, sums, stride); });
  });
}

void sum_and_consume(const RowWindow& window, RowConsumer& consumer, float* buffer) {
  if (window.terms_are_sums) {
    return consumer.take(consumer, {window.rows, window.terms, window.row_count});
  }
  with_tiling(window.format,
              [&](auto tiling) { consume_window(tiling, window, consumer, buffer); });
}

template <DType kRow, DType kGradient>
void dot_rows(const char* const* rows, const char* const* gradients, int count, RowFormat format,
              float* results) {
  for (int i = 0; i < count; ++i) {
    prefetch_bytes(rows[i + kPrefetchDistance], format.width * kSize<kRow>);
    results[i] = sum_columns<kRow>(format, [&](auto lanes, int64_t column) {
      constexpr int N = decltype(lanes)::kCount;
      return load<kRow, N>(rows[i] + column * format.column_stride) *
             load<kGradient, N>(gradients[i] + column * kSize<kGradient>);
    });
  }
}

void dot(const char* const* rows, const char* const* gradients, int count, RowFormat format,
         DType gradient_dtype, float* results) {
  with_dtype(format.dtype, [&](auto row) {
    with_dtype(gradient_dtype, [&](auto gradient) {
      dot_rows<decltype(row)::value, gradient>(rows, gradients, count, format, results);
    });
  });
}

template <DType kDType>
void add_won_in(const char* row, RowFormat format, float scale, int32_t position,
                const int32_t* max_indices, float* total) {
  for_columns<kDType>(format, [&](auto lanes, int64_t column) {
    constexpr int N = decltype(lanes)::kCount;
    auto value = scale * load<kDType, N>(row + column * format.column_stride);
    if (max_indices) value = read<Ints<N>>(max_indices + column) == position ? value : Floats<N>{};
    write(total + column, read<Floats<N>>(total + column) + value);
  });
}

void add_at_max(const char* row, RowFormat format, float scale, int32_t position,
                const int32_t* max_indices, float* total) {
  with_dtype(format.dtype, [&](auto dtype) {
    add_won_in<dtype>(row, format, scale, position, max_indices, total);
  });
}

}  // namespace

extern const BackwardKernels kBackward = {
    assign_slots, add_to_slots, sum_and_consume, dot, add_at_max, updater, norm};

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
