// Cuts rows into tiles: runs of columns whose totals stay in registers while rows are added.
//
// Instructions count even in loops that wait for memory: the fewer there are for each row, the more
// rows the processor has in flight.
#pragma once

#include "cpu/common/row_kernels.h"
#include "cpu/common/vector.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {

constexpr int kMaxTileVectors = 8;

template <DType kDType>
constexpr int64_t kSize = size_of(kDType);

template <DType kDType>
DE_INLINE bool has_adjacent_columns(const RowFormat& format) {
  return format.column_stride == kSize<kDType>;
}

DE_INLINE RowFormat float_columns(int64_t width) {
  return {width, kSize<DType::kFloat32>, DType::kFloat32};
}

DE_INLINE uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Takes an integer, since the address may be invalid: ids are prefetched before they are checked.
DE_INLINE void prefetch(uintptr_t line) {
  __builtin_prefetch(reinterpret_cast<const char*>(line));
  asm volatile("");  // or GCC drops the calls of a lambda that only prefetches
}

// The second-level cache can wait for more lines at once than the first.
DE_INLINE void prefetch_to_l2(uintptr_t line) {
  __builtin_prefetch(reinterpret_cast<const char*>(line), 0, 2);
}

DE_INLINE void prefetch_bytes(const char* begin, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(begin + offset);
}

// The loops prefetch only the later rows. Of the first ones, this fetches what the L1 cache holds.
DE_INLINE void prefetch_early_row(const char* row, const RowFormat& format) {
  constexpr int64_t kMostBytes = (16 << 10) / kPrefetchDistance;
  const int64_t bytes = row_bytes(format);
  prefetch_bytes(row, bytes < kMostBytes ? bytes : kMostBytes);
}

// Calls `body(lanes, column)` so as to cover each column once, with the widest vectors that fit.
// Before that it calls `prefetch_at(column)`, for one column in each cache line of floats.
template <DType kDType, class Body, class Prefetch>
DE_INLINE void for_columns(const RowFormat& format, const Body& body, const Prefetch& prefetch_at) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  int64_t column = 0;
  if (has_adjacent_columns<kDType>(format)) {
    for (; column + kLineFloats <= format.width; column += kLineFloats) {
      prefetch_at(column);
#pragma GCC unroll 2
      for (int lane = 0; lane < kLineFloats; lane += kNativeLanes) {
        body(Lanes<kNativeLanes>(), column + lane);
      }
    }
    if (column == format.width) return;
    prefetch_at(column);
    prefetch_at(format.width - 1);
    if constexpr (kNativeLanes >= 8) {
      if (column + 8 <= format.width) body(Lanes<8>(), column), column += 8;
    }
    for (; column + 4 <= format.width; column += 4) body(Lanes<4>(), column);
  } else {
    prefetch_at(0);
  }
  for (; column < format.width; ++column) body(Lanes<1>(), column);
}

template <DType kDType, class Body>
DE_INLINE void for_columns(const RowFormat& format, const Body& body) {
  for_columns<kDType>(format, body, [](int64_t) {});
}

template <DType kDType>
void store_row_as(const float* values, int64_t width, char* destination) {
  for_columns<kDType>({width, kSize<kDType>, kDType}, [&](auto lanes, int64_t column) {
    constexpr int N = decltype(lanes)::kCount;
    write(destination + column * kSize<kDType>,
          rounded<kDType, N>(read<Floats<N>>(values + column)));
  });
}

inline void store_row(const float* values, int64_t width, char* destination, DType dtype) {
  with_dtype(dtype, [&](auto constant) { store_row_as<constant>(values, width, destination); });
}

// A sum of vectors of any length.
struct LaneSums {
  Floats<kNativeLanes> body = {};
  float tail = 0;

  template <int N>
  DE_INLINE void add(Lanes<N>, Floats<N> values) {
    if constexpr (N == kNativeLanes) {
      body += values;
    } else {
      tail += sum_lanes<N>(values);
    }
  }

  DE_INLINE float total() const { return sum_lanes<kNativeLanes>(body) + tail; }
};

// Adds up `term(lanes, column)` over a row.
template <DType kDType, class Term>
DE_INLINE float sum_columns(const RowFormat& format, const Term& term) {
  LaneSums sums;
  for_columns<kDType>(format,
                      [&](auto lanes, int64_t column) { sums.add(lanes, term(lanes, column)); });
  return sums.total();
}

// kVectors vectors of N columns each. The last starts at `last_column`: in a row narrower than the
// tile it steps back over its neighbour, so no width needs a scalar tail.
template <int N, int kVectors>
struct Tile {
  int64_t last_column;
  Floats<N> totals[kVectors] = {};

  DE_INLINE int64_t column_of(int v) const {
    return v > 0 && v == kVectors - 1 ? last_column : v * N;
  }

  template <DType kDType>
  DE_INLINE void add(const char* columns, float scale) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      totals[v] += scale * load<kDType, N>(columns + column_of(v) * kSize<kDType>);
    }
  }

  DE_INLINE void start_from(const char* sums) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v)
      totals[v] = read<Floats<N>>(sums + column_of(v) * sizeof(float));
  }

  DE_INLINE void divide(float divisor) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) totals[v] /= divisor;
  }

  template <DType kDType>
  DE_INLINE void store_as(char* row, int64_t column, int64_t width, bool bypass_cache) const {
    char* const columns = row + column * kSize<kDType>;
    decltype(rounded<kDType, N>(totals[0])) values[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) values[v] = rounded<kDType, N>(totals[v]);
    // Non-temporal stores pay only for whole cache lines.
    const uintptr_t bounds = address(row) | width * kSize<kDType>;
    if (N == kNativeLanes && bypass_cache && bounds % kCacheLine == 0) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) stream(columns + column_of(v) * kSize<kDType>, values[v]);
    } else {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) write(columns + column_of(v) * kSize<kDType>, values[v]);
    }
  }

  __attribute__((noinline)) void store(DType dtype, char* row, int64_t column, int64_t width,
                                       bool bypass_cache) const {
    with_dtype(dtype, [&](auto stored) { store_as<stored>(row, column, width, bypass_cache); });
  }
};

// Equal tiles over rows of kRowDType. The last steps back over its neighbour, if the width needs
// it. kRegular drops the work that `is_regular` shows to be needless.
template <DType kRowDType, int N, int kVectors, bool kRegular = false>
class Tiling {
 public:
  using Regular = Tiling<kRowDType, N, kVectors, true>;
  static constexpr DType kDType = kRowDType;
  static constexpr bool kIsWide = kVectors > kMaxTileVectors / 2;
  static constexpr bool kPrefetchesIds = kIsWide;  // narrow rows cannot spare the instruction

  DE_INLINE explicit Tiling(const RowFormat& format)
      : width_(format.width),
        column_stride_(format.column_stride),
        last_vector_((width_ < kWidth ? width_ : kWidth) - N) {}

  // Whether tiles fit the rows exactly, touch no more cache lines than they must, and are stored in
  // their own dtype.
  DE_INLINE bool is_regular(const char* first_row, int64_t row_stride, DType stored) const {
    constexpr int64_t kAlignment = kBytes < kCacheLine ? kBytes : kCacheLine;
    if (kBytes % kAlignment != 0 || kCacheLine % kAlignment != 0) return false;
    const bool aligned = (address(first_row) | row_stride) % kAlignment == 0;
    return aligned && width_ % kWidth == 0 && stored == kDType;
  }

  DE_INLINE Tile<N, kVectors> new_tile() const { return {kRegular ? kWidth - N : last_vector_}; }

  DE_INLINE int64_t bytes_before(int64_t column) const {
    return column * (N == 1 ? column_stride_ : kSize<kDType>);
  }

  // Moves `column` to the next tile, if there is one.
  DE_INLINE bool advance(int64_t& column) const {
    if (N > 1 && !kIsWide) return false;  // such a row has only one
    if (kRegular) return (column += kWidth) < width_;
    const int64_t last = width_ - kWidth;
    if (column >= last) return false;
    column = column + kWidth < last ? column + kWidth : last;
    return true;
  }

  DE_INLINE void prefetch_tile(uintptr_t columns) const {
#pragma GCC unroll 16
    for (int offset = 0; offset < kBytes; offset += kCacheLine) {
      prefetch(columns + offset);
    }
    if (N > 1 && !kRegular) prefetch(columns + (last_vector_ + N - 1) * kSize<kDType>);
  }

  // For a row whose tile at `column` starts at `columns`. Only quantized rows need both.
  DE_INLINE void prefetch_input(uintptr_t columns, int64_t /*column*/) const {
    prefetch_tile(columns);
  }
  DE_INLINE void add(Tile<N, kVectors>& tile, const char* columns, int64_t /*column*/,
                     float scale) const {
    tile.template add<kDType>(columns, scale);
  }

  // Assumes that the output has the rows' dtype, as it usually has.
  DE_INLINE void prefetch_output(const char* row, int64_t column) const {
    prefetch_tile(address(row) + column * kSize<kDType>);
  }

  // Only the store of the rows' own dtype is inlined, which keeps the many loops small.
  DE_INLINE void store(const Tile<N, kVectors>& tile, char* row, int64_t column,
                       const Destination& destination) const {
    if (kRegular || DE_LIKELY(destination.dtype == kDType)) {
      return tile.template store_as<kDType>(row, column, width_, destination.bypass_cache);
    }
    auto copy = new_tile();  // taking the totals' address would spill them
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) copy.totals[v] = tile.totals[v];
    copy.store(destination.dtype, row, column, width_, destination.bypass_cache);
  }

 private:
  static constexpr int64_t kWidth = kVectors * N;
  static constexpr int64_t kBytes = kWidth * kSize<kDType>;

  int64_t width_;
  int64_t column_stride_;
  int64_t last_vector_;
};

// Sums one tile of the rows in [begin, end) of a list.
template <class Tiling>
DE_INLINE auto sum_tile(const Tiling& tiling, const char* const* rows, const float* scales,
                        int begin, int end, int64_t column, int distance) {
  auto tile = tiling.new_tile();
  const int64_t skipped = tiling.bytes_before(column);
  for (int i = begin; i < end; ++i) {
    tiling.prefetch_input(address(rows[i + distance]) + skipped, column);
    tiling.add(tile, rows[i] + skipped, column, scales[i]);
  }
  return tile;
}

// Calls `body` with a tiling: the widest vector that the row fills, and the fewest tiles. Single
// columns serve only width 1 and tables with a column stride.
template <DType kDType, int N = kNativeLanes, int kMost = kMaxTileVectors, int kVectors = kMost,
          class Body>
DE_INLINE void with_tiling_of(const RowFormat& format, const Body& body) {
  if constexpr (N > 1) {
    if (format.width < N || !has_adjacent_columns<kDType>(format)) {
      return with_tiling_of<kDType, N / 2, N == 2 ? 1 : 2>(format, body);
    }
  }
  if constexpr (kVectors > 1) {
    const int64_t vectors = (format.width + N - 1) / N;
    const int64_t tiles = (vectors + kMost - 1) / kMost;
    if (tiles * (kVectors - 1) >= vectors)
      return with_tiling_of<kDType, N, kMost, kVectors - 1>(format, body);
  }
  body(Tiling<kDType, N, kVectors>(format));
}

template <class Body>
DE_INLINE void with_tiling(const RowFormat& format, const Body& body) {
  with_dtype(format.dtype, [&](auto dtype) { with_tiling_of<dtype>(format, body); });
}

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
