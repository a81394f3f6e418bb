// The simulator's side of platform.h. Each GPU thread is a fiber, and one runs at a time.
#pragma once

#include <functional>
#include <typeinfo>

#include "core/number_formats.h"
#include "core/simulator.h"

#define DE_DEVICE inline
#define DE_UNROLL
#define DE_NO_UNROLL

namespace dense_emb::gpu {
namespace sim {

// What the running fiber sees.
struct State {
  SimulatorSettings settings;
  int thread = 0;
  int block = 0;
  bool watching_accesses = false;
};
extern State state;

struct Launch {
  const std::type_info& kernel;
  int64_t blocks;
  int threads;
  int64_t argument_bytes;
};

// Throws std::logic_error if the launch or its kernel breaks a rule.
void run(const Launch& launch, const std::function<void()>& kernel);

[[noreturn]] void fail_thread(const char* rule);
bool vote_in_block(bool flag, int line);
bool vote_in_lanes(Lanes lanes, bool flag, int line);
uint32_t exchange_in_lanes(Lanes lanes, uint32_t value, int lane, int line);
void* shared_memory(const std::type_info& type, int64_t bytes);

enum class Access { kLoad, kRowLoad, kStore };
void watch(const void* address, int bytes, Access access);

template <class T>
constexpr Access kLoadOf = Access::kLoad;
template <int kBytes>
constexpr Access kLoadOf<Vector<kBytes>> = Access::kRowLoad;

template <class T>
void check_access(const T* address, Access access) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0) fail_thread("a misaligned access");
  if (state.watching_accesses) watch(address, sizeof(T), access);
}

}  // namespace sim

constexpr int kBoundOfLoneBlock = 1;

inline int thread_index() { return sim::state.thread; }
inline int block_index() { return sim::state.block; }
inline int warp_width() { return sim::state.settings.warp_width; }
inline void fence_for_device() {}
inline void fence_for_host() {}
inline void prefetch(const void*) {}
inline int count_ones(uint32_t word) { return __builtin_popcount(word); }
inline int leading_zeros(uint32_t word) { return word == 0 ? 32 : __builtin_clz(word); }

// The line tells one barrier or shuffle from another.
inline void sync_block(int line = __builtin_LINE()) { sim::vote_in_block(false, line); }
inline bool any_in_block(bool flag, int line = __builtin_LINE()) {
  return sim::vote_in_block(flag, line);
}
inline bool any_in(Lanes lanes, bool flag, int line = __builtin_LINE()) {
  return sim::vote_in_lanes(lanes, flag, line);
}
inline uint32_t shuffle_in(Lanes lanes, uint32_t value, int lane, int line = __builtin_LINE()) {
  return sim::exchange_in_lanes(lanes, value, lane, line);
}
inline uint32_t shuffle_down_in(Lanes lanes, uint32_t value, int distance,
                                int line = __builtin_LINE()) {
  constexpr uint32_t kUndefined = UINT32_MAX;
  if (distance >= lanes.count) return kUndefined;
  const int own = thread_index() % warp_width();
  const bool exists = own + distance < lanes.first + lanes.count;
  const uint32_t later = shuffle_in(lanes, value, exists ? own + distance : own, line);
  return exists ? later : kUndefined;
}
inline bool any_in_warp(bool flag, int line = __builtin_LINE()) {
  return any_in({0, warp_width()}, flag, line);
}
inline void sync_warp(int line = __builtin_LINE()) { any_in_warp(false, line); }
inline uint32_t shuffle(uint32_t value, int lane, int line = __builtin_LINE()) {
  return shuffle_in({0, warp_width()}, value, lane, line);
}

template <class T>
T& shared() {
  return *static_cast<T*>(sim::shared_memory(typeid(T), sizeof(T)));
}

template <class T>
T load(const T* address) {
  sim::check_access(address, sim::kLoadOf<T>);
  return *address;
}

template <class T>
void store(T* address, const T& value) {
  sim::check_access(address, sim::Access::kStore);
  *address = value;
}

template <int kBytes>
void store_streaming(Vector<kBytes>* address, const Vector<kBytes>& value) {
  store(address, value);
}

template <class T, class Update>
T update_atomically(T* address, Update update) {
  sim::check_access(address, sim::Access::kStore);
  const T old = *address;
  *address = update(old);
  return old;
}

template <class T>
T atomic_add(T* address, T value) {
  static_assert(std::is_integral_v<T>, "a float atomic would make results depend on timing");
  return update_atomically(address, [&](T old) { return old + value; });
}
inline uint32_t atomic_max(uint32_t* address, uint32_t value) {
  return update_atomically(address, [&](uint32_t old) { return old > value ? old : value; });
}
inline uint32_t atomic_compare_exchange(uint32_t* address, uint32_t expected, uint32_t value) {
  return update_atomically(address, [&](uint32_t old) { return old == expected ? value : old; });
}

// As wrong as hardware may be: one step off.
inline float rough_reciprocal(float value) {
  return bit_cast<float>(bit_cast<uint32_t>(1 / value) + 1);
}
inline uint32_t low_bits(uint32_t word, uint32_t count) { return word & ~(~uint64_t{0} << count); }
inline uint32_t not_hoisted(uint32_t word) { return word; }
inline void hold_loads_in_place() {}
inline float byte_to_float(uint32_t word, int byte) { return word >> 8 * byte & 0xff; }
inline float from_float16(uint16_t bits) { return widen_float16<float>(uint32_t{bits}); }
inline uint16_t to_float16(float value) { return round_to_float16<uint32_t>(value); }
inline uint16_t to_bfloat16(float value) { return round_to_bfloat16(bit_cast<uint32_t>(value)); }

template <class Kernel>
void launch_grid(const Kernel& kernel, int64_t blocks, void* /*stream*/) {
  static_assert(std::is_trivially_copyable_v<Kernel>);
  sim::run({typeid(Kernel), blocks, kBlockSize, sizeof(Kernel)}, std::cref(kernel));
}

}  // namespace dense_emb::gpu
