#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define DE_API(name) cuda##name
#define DE_GRID_CONSTANT __grid_constant__
#define DE_IN_PLACE(argument) argument
#include "gpu/platform/hardware.h"

namespace dense_emb::gpu {

constexpr int kBoundOfLoneBlock = 4;

DE_DEVICE constexpr int warp_width() { return 32; }

DE_DEVICE void sync_warp() { __syncwarp(); }
DE_DEVICE bool any_in_warp(bool flag) { return __any_sync(0xffffffffu, flag); }

DE_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

DE_DEVICE uint32_t mask_of(Lanes lanes) { return 0xffffffffu >> (32 - lanes.count) << lanes.first; }
DE_DEVICE bool any_in(Lanes lanes, bool flag) { return __any_sync(mask_of(lanes), flag); }
DE_DEVICE uint32_t shuffle_in(Lanes lanes, uint32_t value, int lane) {
  return __shfl_sync(mask_of(lanes), value, lane);
}
DE_DEVICE uint32_t shuffle_down_in(Lanes lanes, uint32_t value, int distance) {
  return __shfl_down_sync(mask_of(lanes), value, distance);
}

// A pointer read from a descriptor could be to any memory, which would cost a generic access.
template <class T>
DE_DEVICE T* in_global_memory(T* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

template <class T>
DE_DEVICE T load(const T* address) {
  return *in_global_memory(address);
}

template <class T>
DE_DEVICE void store(T* address, const T& value) {
  *in_global_memory(address) = value;
}

template <int kBytes>
DE_DEVICE void store_streaming(Vector<kBytes>* address, const Vector<kBytes>& value) {
  const auto& words = value.words;
  if constexpr (kBytes == 16) {
    __stcs(reinterpret_cast<uint4*>(address), {words[0], words[1], words[2], words[3]});
  } else if constexpr (kBytes == 8) {
    __stcs(reinterpret_cast<uint2*>(address), {words[0], words[1]});
  } else {
    __stcs(address->words, words[0]);
  }
}

DE_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

DE_DEVICE uint32_t not_hoisted(uint32_t word) {
  asm volatile("" : "+r"(word));
  return word;
}

DE_DEVICE void hold_loads_in_place() {}  // nvcc does so unasked

DE_DEVICE uint32_t low_bits(uint32_t word, uint32_t count) {
  asm("szext.clamp.u32 %0, %0, %1;" : "+r"(word) : "r"(count));
  return word;
}

// Under the exponent of 2^23 the byte is a float already. A conversion has an eighth of the rate.
DE_DEVICE float byte_to_float(uint32_t word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - 0x1p23f;
}

DE_DEVICE float rough_reciprocal(float value) { return __fdividef(1, value); }
DE_DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
DE_DEVICE uint16_t to_float16(float value) { return __half_as_ushort(__float2half_rn(value)); }
DE_DEVICE uint16_t to_bfloat16(float value) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

}  // namespace dense_emb::gpu
