// V adjacent columns of a table's row, kept as they were loaded and decoded as they are used.
#pragma once

#include "gpu/common/vectors.h"

namespace dense_emb::gpu {

constexpr int code_bits(Encoding encoding) { return encoding == Encoding::kRowwise4 ? 4 : 8; }

// A vector of quantized columns. Its row is aligned to the bytes of its codes, and no further.
template <DType kDType, Encoding kEncoding, int V>
struct RowVector {
  static constexpr int kBits = code_bits(kEncoding);
  static constexpr int kCodeBytes = code_bytes(kEncoding, V);
  static constexpr int kFactorBytes = kBits;  // two float32, or two float16

  Vector<kCodeBytes> codes;
  Vector<kFactorBytes> factors;  // the scale and the bias

  DE_DEVICE static RowVector read(const Table& table, const char* row, uint32_t vector) {
    constexpr bool kHalfByte = V * kBits < 8;
    const auto* pieces = reinterpret_cast<const Vector<kCodeBytes>*>(row);
    RowVector result = {load(pieces + (kHalfByte ? vector / 2 : vector)), {}};
    if (kHalfByte) result.codes.words[0] >>= vector % 2 * kBits;
    pieces += static_cast<uint32_t>(code_bytes(kEncoding, table.width)) / kCodeBytes;
    if constexpr (kCodeBytes == kFactorBytes) {
      result.factors = load(pieces);
    } else {
      DE_UNROLL
      for (int byte = 0; byte < kFactorBytes; byte += kCodeBytes) {
        result.factors.words[byte / 4] |= uint32_t{load(pieces++).words[0]} << byte % 4 * 8;
      }
    }
    return result;
  }

  DE_DEVICE float operator[](int v) const {
    constexpr DType kFactors = kBits == 8 ? DType::kFloat32 : DType::kFloat16;
    const uint32_t word = not_hoisted(codes.words[v * kBits / 32]);
    const float code = kBits == 8 ? byte_to_float(word, v % 4)
                                  : byte_to_float(word >> v % 2 * 4 & 0x0f0f0f0f, v / 2);
    return fmaf(element<kFactors>(factors, 0), code, element<kFactors>(factors, 1));
  }
};

// Only where V is 1 may the columns lie apart.
template <DType kDType, int V>
struct RowVector<kDType, Encoding::kPlain, V> {
  VectorOf<kDType, V> values;

  DE_DEVICE static RowVector read(const Table& table, const char* row, uint32_t vector) {
    return {load_vector<kDType, V>(row +
                                   vector * (V == 1 ? table.column_stride : V * size_of(kDType)))};
  }

  DE_DEVICE float operator[](int v) const { return element<kDType>(values, v); }
};

template <DType kDType, int V>
using PlainVector = RowVector<kDType, Encoding::kPlain, V>;

template <DType kDType, Encoding kEncoding>
constexpr int kFullRowVector =
    kEncoding == Encoding::kPlain ? kFullVector<kDType> : kMaxVectorColumns;

// The most columns that a thread can load at once, from every row of a lookup's table.
inline int row_vector_columns(const Lookup& lookup, const Table& table) {
  const auto address = reinterpret_cast<uintptr_t>(table.data);
  if (lookup.encoding == Encoding::kPlain) {
    const int item_size = size_of(lookup.table_dtype);
    if (table.column_stride != item_size) return 1;
    return vector_columns(address, table.row_stride, table.width, item_size);
  }
  const uint64_t codes_per_byte = 8 / code_bits(lookup.encoding);
  const uint64_t columns =
      (address | table.row_stride) * codes_per_byte | table.width | kMaxVectorColumns;
  return static_cast<int>(columns & -columns);
}

}  // namespace dense_emb::gpu
