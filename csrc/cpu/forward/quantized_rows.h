// Decodes quantized rows in registers. Every load stays inside its row.
#pragma once

#include <array>

#include "cpu/common/vector.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {

using Factors = std::array<float, 2>;  // the scale, then the bias

// `factors` is the end of a row's codes.
template <Encoding kEncoding>
DE_INLINE Factors load_factors(const char* factors) {
  if constexpr (kEncoding == Encoding::kRowwise8) {
    // One load of both would go through an integer register.
    return {read<float>(factors), read<float>(factors + sizeof(float))};
  } else {
    const auto halves = bit_cast<Shorts<4>>(uint64_t{read<uint32_t>(factors)});
    const Floats<4> both = from_float16(Lanes<4>(), halves);
    return {both[0], both[1]};
  }
}

// The codes of N adjacent columns, as floats. `load` may leave them in any order of lanes, which a
// sum need not mind until it ends, and `in_order` undoes that.
template <Encoding kEncoding, int N>
struct Codes;

template <int N>
struct Codes<Encoding::kRowwise8, N> {
  static DE_INLINE Floats<N> load(const char* bytes) {
    if constexpr (N == 1) {
      return read<uint8_t>(bytes);
    } else {
      return __builtin_convertvector(widen_bytes(Lanes<N>(), bytes), Floats<N>);
    }
  }
  static DE_INLINE Floats<N> in_order(Floats<N> values) { return values; }
};

// The first column is an even one.
template <int N>
struct Codes<Encoding::kRowwise4, N> {
  static DE_INLINE Floats<N> load(const char* bytes) {
    if constexpr (N == 1) {
      return read<uint8_t>(bytes) & 15;
    } else if constexpr (N == 8) {
      const Bits<N> codes = (Bits<N>{} + read<uint32_t>(bytes)) >> 4 * lane_numbers<N>() & 15;
      return __builtin_convertvector(bit_cast<Ints<N>>(codes), Floats<N>);
    } else {
      // SSE2 cannot shift each lane by its own count, so the codes are masked where they lie.
      constexpr int32_t kMasks[] = {0xf, 0xf0, 0xf00, 0xf000};
      constexpr float kShifts[] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f};
      const int32_t word = read<std::conditional_t<N == 2, uint8_t, uint16_t>>(bytes);
      return __builtin_convertvector(read<Ints<N>>(kMasks) & word, Floats<N>) *
             read<Floats<N>>(kShifts);
    }
  }
  static DE_INLINE Floats<N> in_order(Floats<N> values) { return values; }
};

#if defined(__AVX512F__)
// Even lanes take the first eight codes and odd lanes the others, so that one broadcast serves all.
template <>
struct Codes<Encoding::kRowwise4, 16> {
  static DE_INLINE Floats<16> load(const char* bytes) {
    const auto words = bit_cast<Bits<16>>(_mm512_set1_epi64(read<int64_t>(bytes)));
    const Floats<16> values = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return permute(values, words >> lane_numbers<16>() / 2 * 4);
  }
  static DE_INLINE Floats<16> in_order(Floats<16> values) {
    return permute(values, Bits<16>{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15});
  }

 private:
  // Looks only at the low four bits of each of `lanes`.
  static DE_INLINE Floats<16> permute(Floats<16> values, Bits<16> lanes) {
    return _mm512_maskz_permutexvar_ps(kAllLanes, bit_cast<__m512i>(lanes), values);
  }
};
#endif

// Columns [column, column + N) of a row. Only a single column may be an odd one.
template <Encoding kEncoding, int N>
DE_INLINE Floats<N> decode(const char* row, int64_t column, Factors factors) {
  using Row = Codes<kEncoding, N>;
  if constexpr (kEncoding == Encoding::kRowwise4 && N == 1) {
    if (column % 2 != 0) return factors[0] * (read<uint8_t>(row + column / 2) >> 4) + factors[1];
  }
  return factors[0] * Row::in_order(Row::load(row + code_bytes(kEncoding, column))) + factors[1];
}

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
