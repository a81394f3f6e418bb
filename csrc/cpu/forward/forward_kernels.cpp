// Compiled once for each instruction set, into the namespace DE_INSTRUCTION_SET.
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
      auto tile = sum_tile(tiling, rows, scales, begin, segment->end, column, kPrefetchDistance);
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

}  // namespace

extern const ForwardKernels kForward = {sum, sum_bags, update_max, store_row, zero};

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
