// A kernel is a struct of its arguments, whose `operator()(block)` does one block's work.
#pragma once

#include <algorithm>

#include "gpu/platform/platform.h"

namespace dense_emb::gpu {

// kResidentBlocks bounds the registers: 4 blocks a multiprocessor on CUDA, or waves a SIMD on HIP,
// are half occupancy.
template <class Kernel, int kBlocks = 4>
struct Grid {
  static constexpr int kResidentBlocks = kBlocks;

  Kernel kernel;
  int64_t first_block;

  DE_DEVICE void operator()() const {
    static_assert(sizeof(Grid) + kHiddenArgumentBytes <= kMaxArgumentBytes);
    kernel(first_block + block_index());
  }
};

// Any number of blocks, none included. More than one grid holds take several launches.
template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, Context& context) {
  const int64_t most = max_grid_size();
  for (Grid<Kernel> grid = {kernel, 0}; grid.first_block < blocks; grid.first_block += most) {
    launch_grid(grid, std::min(blocks - grid.first_block, most), context.stream);
  }
}

template <class Kernel>
void launch_one_block(const Kernel& kernel, Context& context) {
  launch_grid(Grid<Kernel, kBoundOfLoneBlock>{kernel, 0}, 1, context.stream);
}

constexpr int64_t blocks_for(int64_t threads) { return ceil_div(threads, kBlockSize); }

DE_DEVICE int64_t global_thread(int64_t block) { return block * kBlockSize + thread_index(); }

inline bool uses_mean(const Lookup& lookup) {
  return std::any_of(lookup.slices.begin(), lookup.slices.end(),
                     [](const Slice& slice) { return slice.mode == Mode::kMean; });
}

}  // namespace dense_emb::gpu
