// Compiled once for each instruction set, into the namespace DE_INSTRUCTION_SET.
#include "cpu/common/row_kernels.h"

#include "cpu/backward/row_consumers.h"
#include "cpu/common/tiling.h"
#include "cpu/forward/quantized_tiling.h"
#include "cpu/forward/sum_bags.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {
namespace {

__attribute__((noinline)) void zero_bytes(char* begin, int64_t bytes, bool bypass_cache) {
  const int64_t head = -address(begin) % kCacheLine;
  if (!bypass_cache || bytes < head + kCacheLine) {
    __builtin_memset(begin, 0, bytes);
    return;
  }
  const int64_t tail = (bytes - head) % kCacheLine;
  if (head != 0) __builtin_memset(begin, 0, head);
  for (char* line = begin + head; line < begin + bytes - tail; line += kCacheLine) {
    for (int part = 0; part < kCacheLine; part += 4 * kNativeLanes) {
      stream(line + part, Floats<kNativeLanes>{});
    }
  }
  if (tail != 0) __builtin_memset(begin + bytes - tail, 0, tail);
}

void zero(char* begin, int64_t bytes, bool bypass_cache) {
  zero_bytes(begin, bytes, bypass_cache);
  if (bypass_cache) finish_streaming();
}

template <class Tiling>
DE_INLINE auto sum_tile(const Tiling& tiling, const char* const* rows, const float* scales,
                        int begin, int end, int64_t column) {
  auto tile = tiling.new_tile();
  const int64_t skipped = tiling.bytes_before(column);
  for (int i = begin; i < end; ++i) {
    tiling.prefetch_input(address(rows[i + kPrefetchDistance]) + skipped, column);
    tiling.add(tile, rows[i] + skipped, column, scales[i]);
  }
  return tile;
}

template <class Tiling>
__attribute__((noinline)) void sum_segments(const Tiling tiling, const char* const* rows,
                                            const float* scales, const Segment* segments, int count,
                                            const Destination destination) {
  int begin = 0;
  for (const Segment* segment = segments; segment < segments + count; begin = segment++->end) {
    if (segment->gap != 0) {
      zero_bytes(segment->destination - segment->gap, segment->gap, destination.bypass_cache);
    }
    int64_t column = 0;
    do {
      // Destinations are too scattered for the hardware prefetcher.
      if (!destination.bypass_cache && segments + count - segment > kPrefetchDistance) {
        tiling.prefetch_output(segment[kPrefetchDistance].destination, column);
      }
      auto tile = sum_tile(tiling, rows, scales, begin, segment->end, column);
      if (destination.divide) tile.divide(segment->divisor);
      tiling.store(tile, segment->destination, column, destination);
    } while (tiling.advance(column));
  }
}

void sum(const char* const* rows, const float* scales, const Segment* segments, int count,
         RowFormat format, Destination destination) {
  for (int i = 0; i < kPrefetchDistance && segments[count - 1].end > 0; ++i) {
    prefetch_early_row(rows[i], format);
  }
  with_forward_tiling(format, [&](auto tiling) {
    sum_segments(tiling, rows, scales, segments, count, destination);
  });
  if (destination.bypass_cache) finish_streaming();
}

DE_INLINE void prefetch_touched(const RowConsumer& consumer, uint32_t row) {
  for (int i = 0; i < consumer.touched_count; ++i) {
    const RowConsumer::Rows& rows = consumer.touched[i];
    const uintptr_t begin = address(rows.data) + row * rows.stride, end = begin + rows.bytes;
    for (uintptr_t line = begin & -kCacheLine; line < end; line += kCacheLine) prefetch(line);
  }
}

template <class Tiling>
__attribute__((noinline)) void consume_segments(const Tiling tiling, const char* const* rows,
                                                const float* scales, const Segment* segments,
                                                int count, RowConsumer& consumer,
                                                SumBuffer buffer) {
  const int distance = consumer.prefetch_distance;
  for (int s = 0; s < distance && s < count; ++s) prefetch_touched(consumer, segments[s].row);
  for (int s = 0, begin = 0; s < count;) {
    const int first = s, end = count - s < buffer.rows ? count : s + buffer.rows;
    for (float* sums = buffer.sums; s < end; begin = segments[s++].end, sums += buffer.stride) {
      if (s + distance < count) prefetch_touched(consumer, segments[s + distance].row);
      int64_t column = 0;
      do {
        sum_tile(tiling, rows, scales, begin, segments[s].end, column)
            .template store_as<DType::kFloat32>(reinterpret_cast<char*>(sums), column, 0, false);
      } while (tiling.advance(column));
    }
    consumer.take(consumer, {segments + first, end - first, buffer.sums, buffer.stride});
  }
}

void sum_and_consume(const char* const* rows, const float* scales, const Segment* segments,
                     int count, RowFormat format, RowConsumer& consumer, SumBuffer buffer) {
  for (int i = 0; i < kPrefetchDistance; ++i) prefetch_early_row(rows[i], format);
  with_tiling(format, [&](auto tiling) {
    consume_segments(tiling, rows, scales, segments, count, consumer, buffer);
  });
}

template <DType kDType>
void scatter_rows(const Term* terms, int count, RowFormat format) {
  for (int i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) {
      prefetch_bytes(terms[i + kPrefetchDistance].row, format.width * kSize<kDType>);
    }
    const Term term = terms[i];
    for_columns<kDType>(format, [&](auto lanes, int64_t column) {
      constexpr int N = decltype(lanes)::kCount;
      const auto value = load<kDType, N>(term.row + column * kSize<kDType>);
      write(term.total + column, read<Floats<N>>(term.total + column) + term.scale * value);
    });
  }
}

void scatter(const Term* terms, int count, RowFormat format) {
  with_dtype(format.dtype, [&](auto dtype) { scatter_rows<dtype>(terms, count, format); });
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

template <int N>
DE_INLINE void keep_larger(Floats<N> value, int32_t position, float* best, int32_t* max_indices) {
  const auto held = read<Floats<N>>(best);
  const auto winner = read<Ints<N>>(max_indices);
  // The first NaN is the maximum.
  const auto wins = (winner == kNoMaxIndex) | ((held == held) & !(value <= held));
  write(best, wins ? value : held);
  write(max_indices, wins ? Ints<N>{} + position : winner);
}

template <DType kDType>
void keep_larger_in(const char* row, RowFormat format, int32_t position, float* best,
                    int32_t* max_indices) {
  for_columns<kDType>(format, [&](auto lanes, int64_t column) {
    constexpr int N = decltype(lanes)::kCount;
    keep_larger<N>(load<kDType, N>(row + column * format.column_stride), position, best + column,
                   max_indices + column);
  });
}

template <Encoding kEncoding>
void keep_larger_decoded(const char* row, int64_t width, int32_t position, float* best,
                         int32_t* max_indices) {
  const Factors factors = load_factors<kEncoding>(row + code_bytes(kEncoding, width));
  for_columns<DType::kFloat32>(float_columns(width), [&](auto lanes, int64_t column) {
    constexpr int N = decltype(lanes)::kCount;
    keep_larger<N>(decode<kEncoding, N>(row, column, factors), position, best + column,
                   max_indices + column);
  });
}

void update_max(const char* row, RowFormat format, int32_t position, float* best,
                int32_t* max_indices) {
  if (format.encoding != Encoding::kPlain) {
    return with_quantized(format.encoding, [&](auto encoding) {
      keep_larger_decoded<encoding>(row, format.width, position, best, max_indices);
    });
  }
  with_dtype(format.dtype,
             [&](auto dtype) { keep_larger_in<dtype>(row, format, position, best, max_indices); });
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

extern const RowKernels kRowKernels = {sum,  sum_and_consume, sum_bags,   scatter,
                                       dot,  update_max,      add_at_max, store_row,
                                       zero, updater,         norm};

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
