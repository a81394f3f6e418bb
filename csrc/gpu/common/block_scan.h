#pragma once

#include "gpu/platform/platform.h"

namespace dense_emb::gpu {

struct Scanned {
  uint32_t exclusive;
  uint32_t inclusive;
  uint32_t total;
};

struct WarpTotals {
  uint32_t values[kBlockSize / kMinWarpWidth];
};

// Scans one value for each thread of the block. 0 must be the identity of `combine`.
template <class Combine>
DE_DEVICE Scanned block_scan(uint32_t own, const Combine& combine) {
  uint32_t value = own;
  const int lane = thread_index() % warp_width(), warp = thread_index() / warp_width();
  for (int distance = 1; distance < warp_width(); distance *= 2) {
    const uint32_t earlier = shuffle(value, lane < distance ? lane : lane - distance);
    if (lane >= distance) value = combine(earlier, value);
  }
  uint32_t before = shuffle(value, lane > 0 ? lane - 1 : 0);
  if (lane == 0) before = 0;
  WarpTotals& totals = shared<WarpTotals>();
  if (lane == warp_width() - 1) totals.values[warp] = value;
  sync_block();
  uint32_t total = 0;
  for (int other = 0; other < kBlockSize / warp_width(); ++other) {
    if (other == warp) before = combine(total, before);
    total = combine(total, totals.values[other]);
  }
  sync_block();  // the next scan reuses the totals
  return {before, combine(before, own), total};
}

DE_DEVICE Scanned block_sum(uint32_t value) {
  return block_scan(value, [](uint32_t a, uint32_t b) { return a + b; });
}

namespace {  // each file that launches it has its own copy

// One block, which turns each count into the sum of those before it.
struct SumCounts {
  uint32_t* counts;
  int32_t size;

  DE_DEVICE void operator()(int64_t) const {
    uint32_t before = 0;
    for (int32_t first = 0; first < size; first += kBlockSize) {
      const int32_t i = first + thread_index();
      const uint32_t count = i < size ? load(counts + i) : 0;
      const Scanned sums = block_sum(count);
      if (i < size) store(counts + i, before + sums.exclusive);
      before += sums.total;
    }
  }
};

}  // namespace
}  // namespace dense_emb::gpu
