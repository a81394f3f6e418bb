// All that differs among CUDA, HIP and the simulator.
// docs/contributing/gpu-platform.md lists what it assumes.
//
// For kernels, cuda.h, hip.h and sim.h each define:
//   DE_DEVICE, DE_UNROLL, DE_NO_UNROLL
//   thread_index(), block_index(), warp_width()
//   sync_block(), any_in_block(flag)       barriers, reached by every thread of the block
//   sync_warp()                            the same for a warp
//   any_in_warp(flag), shuffle(value, lane)  reached by every lane of the warp
//   any_in(lanes, flag), shuffle_in(lanes, value, lane)  reached by those lanes alone
//   shuffle_down_in(lanes, value, distance)  likewise; undefined where it passes their last
//   shared<T>()                            the block's uninitialised T
//   load, store, prefetch                  global memory
//   store_streaming                        a Vector that nothing will read soon
//   atomic_add, atomic_max, atomic_compare_exchange, fence_for_device(), fence_for_host()
//   from_float16(bits), to_float16(value), to_bfloat16(value), rough_reciprocal(value)
//   byte_to_float(word, which byte)
//   leading_zeros(word), count_ones(word), low_bits(word, count up to 32)
//   not_hoisted(word)                      the same word; work on it stays inside its loop
//   hold_loads_in_place()                  asks the compiler to move nothing across it
// and for launchers, launch_grid(kernel, blocks, stream) and kBoundOfLoneBlock: the resident blocks
// to ask for in a launch of one.
#pragma once

#include <cstdint>

#include "core/backend.h"

// For a large lambda, which AMD's compiler would otherwise call, with its captures in memory.
#define DE_INLINE __attribute__((always_inline))

namespace dense_emb::gpu {

constexpr int kBlockSize = 256;
constexpr int64_t kMaxGrid = (1 << 30) / kBlockSize;  // HIP refuses a launch of 2^32 threads
constexpr int kMinWarpWidth = 32;
constexpr int kMaxArgumentBytes = 4096;
constexpr int kHiddenArgumentBytes = 256;  // that HIP appends

// What one load or store moves of a row.
template <int kBytes>
struct alignas(kBytes) Vector {
  using Part = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;

  std::conditional_t<(kBytes < 4), Part, uint32_t> words[(kBytes + 3) / 4];
};

// Adjacent lanes of a warp.
struct Lanes {
  int first;
  int count;
};

// Makes `device` current for this thread's runtime. torch's guard restores the previous one.
void use_device(int device);
// 0, or a number that no other graph capture of this process has.
uint64_t capture_id(void* stream);
inline bool is_capturing(void* stream) { return capture_id(stream) != 0; }
int64_t max_grid_size();
void fill_zero(void* address, int64_t bytes, void* stream);

// These two make the host wait.
void wait_for_device();
void copy_to_host(void* host, const void* device, int64_t bytes, void* stream);

// Zeroed host memory that the current device can reach. It lives as long as the process.
struct MappedMemory {
  char* host;
  char* device;
};

// These two may be called during graph capture. The word is the current device's, and starts as 0.
MappedMemory allocate_mapped(int64_t bytes);
uint32_t* fault_claim_word();

struct Pairs {
  uint32_t* keys;
  uint32_t* payloads;
};

// A stable sort by the keys' low `bits` bits, which must be all that they have. The result is in
// `pairs`, which may have been swapped with `spare`.
void sort_pairs(Pairs& pairs, Pairs& spare, int32_t count, int bits, Context& context);

}  // namespace dense_emb::gpu

#if defined(DE_SIMULATOR)
#include "gpu/platform/sim.h"
#elif defined(__HIP__)
#include "gpu/platform/hip.h"
#else
#include "gpu/platform/cuda.h"
#endif
