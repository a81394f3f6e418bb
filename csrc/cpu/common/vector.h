// Vectors of floats, for the instruction set that the including file is compiled for.
#pragma once

#include <utility>

#include "core/lookup.h"
#include "core/number_formats.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define DE_INLINE __attribute__((always_inline)) inline
#define DE_LIKELY(condition) __builtin_expect(condition, true)
#define DE_UNLIKELY(condition) __builtin_expect(condition, false)

namespace dense_emb::cpu::DE_INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kNativeLanes = 16;
#elif defined(__AVX2__)
constexpr int kNativeLanes = 8;
#else
constexpr int kNativeLanes = 4;
#endif

template <int N>
struct Lanes {
  static constexpr int kCount = N;
  typedef float Float __attribute__((vector_size(4 * N)));
  typedef int32_t Int __attribute__((vector_size(4 * N)));
  typedef uint32_t Bits __attribute__((vector_size(4 * N)));
  typedef uint16_t Short __attribute__((vector_size(2 * N)));
};

template <>
struct Lanes<1> {
  static constexpr int kCount = 1;
  using Float = float;
  using Int = int32_t;
  using Bits = uint32_t;
  using Short = uint16_t;
};

template <int N>
using Floats = typename Lanes<N>::Float;
template <int N>
using Ints = typename Lanes<N>::Int;
template <int N>
using Bits = typename Lanes<N>::Bits;
template <int N>
using Shorts = typename Lanes<N>::Short;

template <class T>
DE_INLINE T read(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
DE_INLINE void write(void* address, T value) {
  __builtin_memcpy(address, &value, sizeof(T));
}

// Element-wise conversions. The overloads below replace them where the processor has an
// instruction.
template <int N>
DE_INLINE Bits<N> zero_extend(Lanes<N>, Shorts<N> shorts) {
  if constexpr (N == 1) {
    return shorts;
  } else {
    return __builtin_convertvector(shorts, Bits<N>);
  }
}

template <int N>
DE_INLINE Shorts<N> low_halves(Lanes<N>, Bits<N> bits) {
  if constexpr (N == 1) {
    return static_cast<uint16_t>(bits);
  } else {
    return __builtin_convertvector(bits, Shorts<N>);
  }
}

template <int N>
DE_INLINE Ints<N> widen_bytes(Lanes<N>, const char* bytes) {
  Ints<N> values;
  for (int lane = 0; lane < N; ++lane) values[lane] = read<uint8_t>(bytes + lane);
  return values;
}

template <int N>
DE_INLINE Floats<N> from_float16(Lanes<N> lanes, Shorts<N> halves) {
  return widen_float16<Floats<N>>(zero_extend(lanes, halves));
}

template <int N>
DE_INLINE Shorts<N> to_float16(Lanes<N> lanes, Floats<N> values) {
  return low_halves(lanes, round_to_float16<Bits<N>>(values));
}

#if defined(__x86_64__)
DE_INLINE Ints<4> widen_bytes(Lanes<4>, const char* bytes) {
  const __m128i four = _mm_cvtsi32_si128(read<int32_t>(bytes)), zero = {};
  return bit_cast<Ints<4>>(_mm_unpacklo_epi16(_mm_unpacklo_epi8(four, zero), zero));
}
#endif

#if defined(__AVX2__)
DE_INLINE Ints<8> widen_bytes(Lanes<8>, const char* bytes) {
  return bit_cast<Ints<8>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(bytes))));
}
DE_INLINE Floats<4> from_float16(Lanes<4>, Shorts<4> halves) {
  return _mm_cvtph_ps(_mm_cvtsi64_si128(bit_cast<int64_t>(halves)));
}
DE_INLINE Bits<8> zero_extend(Lanes<8>, Shorts<8> shorts) {
  return bit_cast<Bits<8>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(shorts)));
}
DE_INLINE Floats<8> from_float16(Lanes<8>, Shorts<8> halves) {
  return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
}
DE_INLINE Shorts<8> to_float16(Lanes<8>, Floats<8> values) {
  return bit_cast<Shorts<8>>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#endif

#if defined(__AVX512F__)
// The masked forms, since GCC 12 warns of an uninitialised value inside the plain ones.
constexpr __mmask16 kAllLanes = 0xffff;
DE_INLINE Ints<16> widen_bytes(Lanes<16>, const char* bytes) {
  return bit_cast<Ints<16>>(_mm512_maskz_cvtepu8_epi32(kAllLanes, read<__m128i>(bytes)));
}
DE_INLINE Bits<16> zero_extend(Lanes<16>, Shorts<16> shorts) {
  return bit_cast<Bits<16>>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(shorts)));
}
DE_INLINE Floats<16> from_float16(Lanes<16>, Shorts<16> halves) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(halves));
}
DE_INLINE Shorts<16> to_float16(Lanes<16>, Floats<16> values) {
  return bit_cast<Shorts<16>>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}
#endif

#if defined(__aarch64__)
DE_INLINE Ints<4> widen_bytes(Lanes<4>, const char* bytes) {
  const uint8x8_t four = vcreate_u8(read<uint32_t>(bytes));
  return bit_cast<Ints<4>>(vmovl_u16(vget_low_u16(vmovl_u8(four))));
}
DE_INLINE Floats<4> from_float16(Lanes<4>, Shorts<4> halves) {
  return bit_cast<Floats<4>>(vcvt_f32_f16(bit_cast<float16x4_t>(halves)));
}
DE_INLINE Shorts<4> to_float16(Lanes<4>, Floats<4> values) {
  return bit_cast<Shorts<4>>(vcvt_f16_f32(bit_cast<float32x4_t>(values)));
}
#endif

template <DType kDType, int N>
DE_INLINE Floats<N> load(const char* address) {
  if constexpr (kDType == DType::kFloat32) {
    return read<Floats<N>>(address);
  } else if constexpr (kDType == DType::kFloat16) {
    return from_float16(Lanes<N>(), read<Shorts<N>>(address));
  } else {
    return bit_cast<Floats<N>>(zero_extend(Lanes<N>(), read<Shorts<N>>(address)) << 16);
  }
}

// `values` as they lie in memory.
template <DType kDType, int N>
DE_INLINE auto rounded(Floats<N> values) {
  if constexpr (kDType == DType::kFloat32) {
    return values;
  } else if constexpr (kDType == DType::kFloat16) {
    return to_float16(Lanes<N>(), values);
  } else {
    return low_halves(Lanes<N>(), round_to_bfloat16(bit_cast<Bits<N>>(values)));
  }
}

// Built lane by lane. Reading it through a pointer would keep the whole vector in memory, even in
// the loop that computes it.
template <class Half, int kFirst, class Vector, int... kLanes>
DE_INLINE Half lanes_from(Vector values, std::integer_sequence<int, kLanes...>) {
  return Half{values[kFirst + kLanes]...};
}

// Combines all lanes of a vector of `Of<N>` in pairs.
template <template <int> class Of, int N, class Combine>
DE_INLINE Of<1> reduce_lanes(Of<N> values, const Combine& combine) {
  if constexpr (N == 1) {
    return values;
  } else {
    constexpr auto kHalf = std::make_integer_sequence<int, N / 2>();
    return reduce_lanes<Of, N / 2>(combine(lanes_from<Of<N / 2>, 0>(values, kHalf),
                                           lanes_from<Of<N / 2>, N / 2>(values, kHalf)),
                                   combine);
  }
}

template <int N>
DE_INLINE float sum_lanes(Floats<N> values) {
  return reduce_lanes<Floats, N>(values, [](auto low, auto high) { return low + high; });
}

// The compiler's own would check each value, to set errno.
struct SquareRoot {
  template <class Float>
  DE_INLINE Float operator()(Float values) const {
    constexpr int N = sizeof(Float) / sizeof(float);
    if constexpr (N == 1) {
      return (*this)(Floats<4>{values})[0];
#if defined(__AVX512F__)
    } else if constexpr (N == 16) {
      return _mm512_maskz_sqrt_ps(kAllLanes, values);
#endif
#if defined(__AVX2__)
    } else if constexpr (N == 8) {
      return _mm256_sqrt_ps(values);
#endif
    } else {
#if defined(__x86_64__)
      return _mm_sqrt_ps(values);
#elif defined(__aarch64__)
      return bit_cast<Float>(vsqrtq_f32(bit_cast<float32x4_t>(values)));
#else
      for (int lane = 0; lane < N; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
      return values;
#endif
    }
  }
};

template <int N>
DE_INLINE Bits<N> lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Bits<N>>(kNumbers);
}

// A non-temporal store at an aligned address, so that the line is not read first.
template <class Vector>
DE_INLINE void stream(char* address, Vector values) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Vector) == 64) {
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(address), bit_cast<__m512i>(values));
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(Vector) == 32) {
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(address), bit_cast<__m256i>(values));
  }
#endif
#if defined(__x86_64__)
  if constexpr (sizeof(Vector) == 16) {
    return _mm_stream_si128(reinterpret_cast<__m128i*>(address), bit_cast<__m128i>(values));
  }
#endif
  write(address, values);
}

// Orders non-temporal stores before whatever this thread does next.
DE_INLINE void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
