#pragma once

#include <hip/hip_runtime.h>

#include "core/number_formats.h"

#define DE_API(name) hip##name
#define DE_GRID_CONSTANT
#define DE_IN_PLACE(argument) (*(decltype(&argument))__builtin_amdgcn_kernarg_segment_ptr())
#include "gpu/platform/hardware.h"

namespace dense_emb::gpu {

constexpr int kBoundOfLoneBlock = 1;  // the sort's shared memory leaves room for no more

// For device code only: one library serves cards of both widths.
DE_DEVICE constexpr int warp_width() {
#if defined(__GFX8__) || defined(__GFX9__)
  return 64;
#else
  return 32;
#endif
}

// A wave's lanes run in step, so this only stops the compiler from moving accesses across it.
DE_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DE_DEVICE bool any_in_warp(bool flag) { return __any(flag); }

DE_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane << 2, value);
}

DE_DEVICE bool any_in(Lanes lanes, bool flag) {
  return __ballot(flag) >> lanes.first << (64 - lanes.count) != 0;
}
DE_DEVICE uint32_t shuffle_in(Lanes, uint32_t value, int lane) { return shuffle(value, lane); }
DE_DEVICE uint32_t shuffle_down_in(Lanes, uint32_t value, int distance) {
  return shuffle(value, thread_index() % warp_width() + distance);
}

// A pointer read from a descriptor could be to any memory, which would cost a flat access.
template <class T>
DE_DEVICE T* in_global_memory(T* address) {
  return (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<uintptr_t>(address);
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
  store(address, value);
}

DE_DEVICE void prefetch(const void*) {}  // these cards have no such instruction

DE_DEVICE uint32_t low_bits(uint32_t word, uint32_t count) {
  return word & ~(~uint64_t{0} << count);
}
DE_DEVICE uint32_t not_hoisted(uint32_t word) { return word; }
DE_DEVICE void hold_loads_in_place() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_sched_barrier(0);
}
DE_DEVICE float byte_to_float(uint32_t word, int byte) { return word >> 8 * byte & 0xff; }
DE_DEVICE float rough_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
DE_DEVICE float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
DE_DEVICE uint16_t to_float16(float value) {
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}
DE_DEVICE uint16_t to_bfloat16(float value) {
  return round_to_bfloat16(__builtin_bit_cast(uint32_t, value));
}

}  // namespace dense_emb::gpu
