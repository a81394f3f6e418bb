// What CUDA and HIP spell alike, or alike but for the prefix that DE_API adds.
#pragma once

#define DE_DEVICE __device__ __forceinline__
#define DE_UNROLL _Pragma("unroll")
#define DE_NO_UNROLL _Pragma("unroll 1")

namespace dense_emb::gpu {

DE_DEVICE int thread_index() { return threadIdx.x % kBlockSize; }  // the bound simplifies the code
DE_DEVICE int block_index() { return blockIdx.x; }
DE_DEVICE void sync_block() { __syncthreads(); }
DE_DEVICE bool any_in_block(bool flag) { return __syncthreads_or(flag); }
DE_DEVICE void fence_for_device() { __threadfence(); }
DE_DEVICE void fence_for_host() { __threadfence_system(); }
DE_DEVICE int count_ones(uint32_t word) { return __popc(word); }
DE_DEVICE int leading_zeros(uint32_t word) { return __clz(word); }

template <class T>
DE_DEVICE T& shared() {
  __shared__ T storage;
  return storage;
}

DE_DEVICE int32_t atomic_add(int32_t* address, int32_t value) { return atomicAdd(address, value); }
DE_DEVICE uint64_t atomic_add(uint64_t* address, uint64_t value) {
  using Wide = unsigned long long;
  return atomicAdd(reinterpret_cast<Wide*>(address), static_cast<Wide>(value));
}
DE_DEVICE uint32_t atomic_max(uint32_t* address, uint32_t value) {
  return atomicMax(address, value);
}
DE_DEVICE uint32_t atomic_compare_exchange(uint32_t* address, uint32_t expected, uint32_t value) {
  return atomicCAS(address, expected, value);
}

// A kernel indexes arrays among its arguments, and must read them in place, not from a copy.
template <class Kernel>
__global__ void __launch_bounds__(kBlockSize, Kernel::kResidentBlocks)
    run_kernel(DE_GRID_CONSTANT const Kernel kernel) {
  DE_IN_PLACE(kernel)();
}

void check(DE_API(Error_t) status, const char* action);

template <class Kernel>
void launch_grid(const Kernel& kernel, int64_t blocks, void* stream) {
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  check(DE_API(LaunchKernel)(reinterpret_cast<const void*>(&run_kernel<Kernel>),
                             dim3(static_cast<unsigned>(blocks)), dim3(kBlockSize), arguments, 0,
                             static_cast<DE_API(Stream_t)>(stream)),
        "launching a kernel");
}

}  // namespace dense_emb::gpu
