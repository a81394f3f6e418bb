// A group is the lanes of one warp that share a row: a vector of it each.
#pragma once

#include "gpu/common/vectors.h"

namespace dense_emb::gpu {

// Cuts a block into groups. A row of more vectors than a warp has lanes takes several column tiles.
struct Groups {
  uint32_t vectors;  // in a row
  int size_bits;

  DE_DEVICE static Groups for_row(uint32_t vectors) {
    return {vectors, 32 - leading_zeros(smaller<uint32_t>(vectors, warp_width()) - 1)};
  }

  DE_DEVICE int size() const { return 1 << size_bits; }
  DE_DEVICE int per_warp() const { return warp_width() >> size_bits; }
  DE_DEVICE int per_block() const { return kBlockSize >> size_bits; }
  DE_DEVICE uint32_t warps_for(uint32_t groups) const {
    return ceil_div(int64_t{groups} << size_bits, warp_width());
  }
  DE_DEVICE uint32_t tiles() const { return (vectors + size() - 1) >> size_bits; }

  // This thread's group in the block, and its place in the group.
  DE_DEVICE int own() const { return thread_index() >> size_bits; }
  DE_DEVICE int rank() const { return thread_index() & (size() - 1); }
  DE_DEVICE int first_thread() const { return thread_index() - rank(); }

  // The vector that this thread takes in a tile. The last tile may pass the end of the row.
  DE_DEVICE uint32_t vector_in(uint32_t tile) const { return (tile << size_bits) + rank(); }

  // Those of this thread's group that hold columns in a tile.
  DE_DEVICE Lanes lanes_in(uint32_t tile) const {
    return {first_thread() % warp_width(),
            static_cast<int>(smaller<uint32_t>(vectors - (tile << size_bits), size()))};
  }

  // These give each thread its group's sums. The whole warp must call them.
  template <class T, int N>
  DE_DEVICE void sum_each(T (&values)[N]) const {
    const int lane = thread_index() % warp_width();
    DE_NO_UNROLL
    for (int distance = size() / 2; distance > 0; distance /= 2) {
      DE_UNROLL
      for (T& value : values)
        value += same_bits<T>(shuffle(same_bits<uint32_t>(value), lane ^ distance));
    }
  }

  template <class T>
  DE_DEVICE T sum(T value) const {
    T values[1] = {value};
    sum_each(values);
    return values[0];
  }
};

// Worked out anew at each use, since the loops that finish rows have no register to keep it in.
DE_DEVICE int own_lane() { return not_hoisted(thread_index()) % warp_width(); }

DE_DEVICE bool is_first_of(Lanes lanes) { return own_lane() == lanes.first; }

DE_DEVICE float shuffle_float(Lanes lanes, float value, int lane) {
  return same_bits<float>(shuffle_in(lanes, same_bits<uint32_t>(value), lane));
}

// Those lanes alone call it, and the first of them gets the result. It has no branch, after each of
// which NVIDIA's cards would check the lanes anew.
template <class Combine>
DE_DEVICE float combine_lanes(Lanes lanes, float value, const Combine& combine) {
  const int lanes_after = lanes.first + lanes.count - 1 - own_lane();
  DE_UNROLL
  for (int distance = 1; distance < warp_width(); distance *= 2) {
    const uint32_t later = shuffle_down_in(lanes, same_bits<uint32_t>(value), distance);
    if (distance <= lanes_after) value = combine(value, same_bits<float>(later));
  }
  return value;
}

// Merges the reducers of the first `count` groups, pairwise, into group 0's, by way of `scratch` in
// shared memory. The whole block must call it.
template <class Reducer, class Scratch>
DE_DEVICE void merge_groups(const Groups& groups, int count, Reducer& reducer, Scratch& scratch) {
  static_assert(sizeof(Scratch) >= kBlockSize / 2 * sizeof(Reducer));
  auto* const slots = reinterpret_cast<Reducer*>(&scratch);
  for (int kept; count > 1; count = kept) {
    kept = (count + 1) / 2;
    if (groups.own() >= kept && groups.own() < count) {
      slots[thread_index() - kept * groups.size()] = reducer;
    }
    sync_block();
    if (groups.own() + kept < count) reducer.merge(slots[thread_index()]);
    sync_block();
  }
}

}  // namespace dense_emb::gpu
