// Tiles over quantized rows, for the same loops as tiling.h. A bag is
// sum(weight * scale * code) + sum(weight * bias), so a column costs one multiply-add.
#pragma once

#include "cpu/common/tiling.h"
#include "cpu/forward/quantized_rows.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {

// The columns are cut as those of a float32 row would be. An odd 4-bit width is padded by one
// column, so that every vector starts on a byte.
template <Encoding kEncoding, int N, int kVectors, bool kRegular = false>
class QuantizedTiling {
  using Columns = Tiling<DType::kFloat32, N, kVectors, kRegular>;
  using Row = Codes<kEncoding, N>;

 public:
  using Regular = QuantizedTiling<kEncoding, N, kVectors, true>;
  static constexpr bool kIsWide = Columns::kIsWide;
  static constexpr bool kPrefetchesIds = true;

  struct Sums {
    Tile<N, kVectors> codes;
    float bias = 0;
    float divisor = 1;

    DE_INLINE void divide(float by) { divisor = by; }
  };

  static DE_INLINE RowFormat padded(const RowFormat& format) {
    const bool pad = kEncoding == Encoding::kRowwise4 && format.width > 1;
    return float_columns(format.width + (pad ? format.width % 2 : 0));
  }

  DE_INLINE explicit QuantizedTiling(const RowFormat& format)
      : columns_(padded(format)),
        width_(format.width),
        code_bytes_(code_bytes(kEncoding, format.width)) {}

  DE_INLINE bool is_regular(const char* /*first_row*/, int64_t /*row_stride*/, DType stored) const {
    return width_ % kWidth == 0 && stored == DType::kFloat32;
  }

  DE_INLINE Sums new_tile() const { return {columns_.new_tile()}; }

  // `column` is one at which a vector starts.
  static DE_INLINE int64_t bytes_before(int64_t column) {
    return kEncoding == Encoding::kRowwise4 ? column >> 1 : column;
  }

  DE_INLINE bool advance(int64_t& column) const { return columns_.advance(column); }

  DE_INLINE void add(Sums& sums, const char* columns, int64_t column, float weight) const {
    const Factors factors = load_factors<kEncoding>(columns + to_factors(column));
    const float scale = weight * factors[0];
    sums.bias += weight * factors[1];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      sums.codes.totals[v] += scale * Row::load(columns + bytes_before(sums.codes.column_of(v)));
    }
  }

  DE_INLINE void prefetch_input(uintptr_t columns, int64_t column) const {
#pragma GCC unroll 16
    for (int offset = 0; offset < kCodeBytes; offset += kCacheLine) {
      prefetch_to_l2(columns + offset);
    }
    prefetch_to_l2(columns + to_factors(column) + factor_bytes(kEncoding) - 1);
  }

  DE_INLINE void prefetch_output(const char* row, int64_t column) const {
    columns_.prefetch_output(row, column);
  }

  DE_INLINE void store(const Sums& sums, char* row, int64_t column,
                       const Destination& destination) const {
    auto tile = columns_.new_tile();
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      tile.totals[v] = Row::in_order(sums.codes.totals[v]) + sums.bias;
    }
    if (destination.divide) tile.divide(sums.divisor);
    if constexpr (kEncoding == Encoding::kRowwise4 && !kRegular && N > 1) {
      if (DE_UNLIKELY(width_ % 2 != 0)) {
        float values[kWidth];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) write(values + tile.column_of(v), tile.totals[v]);
        const int64_t count = width_ - column < kWidth ? width_ - column : kWidth;
        char* const first = row + column * size_of(destination.dtype);
        return store_row(values, count, first, destination.dtype);
      }
    }
    columns_.store(tile, row, column, destination);
  }

 private:
  static constexpr int64_t kWidth = kVectors * N;
  static constexpr int64_t kCodeBytes = code_bytes(kEncoding, kWidth);

  // From the tile at `column` to the scale.
  DE_INLINE int64_t to_factors(int64_t column) const {
    if (kRegular && N > 1 && !kIsWide) return kCodeBytes;  // the only tile
    return code_bytes_ - bytes_before(column);
  }

  Columns columns_;
  int64_t width_;
  int64_t code_bytes_;
};

template <Encoding kEncoding, int N, int kVectors>
DE_INLINE auto quantized_like(Tiling<DType::kFloat32, N, kVectors>, const RowFormat& format) {
  return QuantizedTiling<kEncoding, N, kVectors>(format);
}

// `with_tiling`, for the forward, whose rows may have any encoding.
template <class Body>
DE_INLINE void with_forward_tiling(const RowFormat& format, const Body& body) {
  if (format.encoding == Encoding::kPlain) return with_tiling(format, body);
  with_quantized(format.encoding, [&](auto encoding) {
    constexpr Encoding kEncoding = encoding;
    with_tiling_of<DType::kFloat32>(
        QuantizedTiling<kEncoding, 1, 1>::padded(format),
        [&](auto columns) { body(quantized_like<kEncoding>(columns, format)); });
  });
}

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
