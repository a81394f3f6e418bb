// A long bag would keep one group busy while the chip idles. So it is cut into pieces, each for a
// whole block of a later kernel, and listed here in no particular order.
#pragma once

#include "gpu/common/arrays.h"
#include "gpu/common/groups.h"

namespace dense_emb::gpu {

struct LongBags {
  static constexpr uint32_t kThresholdsPerPiece = 4;
  // The host cannot know how many pieces there are, so at most this many blocks loop over them.
  static constexpr int64_t kMaxBlocks = 2048;

  struct Piece {
    int32_t bag;      // negative: unused
    int32_t index;    // within the bag
    int32_t count;    // of the bag's pieces, which stand together
    int32_t counter;  // starts as 0. In a bag's first piece, it serves all of them
    Range range;

    // The part of the piece that this thread's group takes.
    DE_DEVICE Range share(const Groups& groups) const {
      const uint32_t size = range.size(), each = (size - 1) / groups.per_block() + 1;
      return {range.begin + smaller(groups.own() * each, size),
              range.begin + smaller((groups.own() + 1) * each, size)};
    }
  };

  uint32_t threshold;  // a bag with more ids is long
  int32_t capacity;    // 0: no bag is long
  Piece* pieces;
  uint64_t* count;  // may pass the capacity, if bad offsets make bags overlap

  constexpr int32_t blocks() const { return smaller<int64_t>(capacity, kMaxBlocks); }

  DE_DEVICE void add(int32_t bag, Range range) const {
    const uint32_t length = smaller<uint64_t>(uint64_t{threshold} * kThresholdsPerPiece, kMaxIds);
    const int32_t wanted = (range.size() - 1) / length + 1;
    const int64_t first = atomic_add(count, static_cast<uint64_t>(wanted));
    const int32_t listed_bag = first + wanted <= capacity ? bag : -1;
    for (int32_t i = 0; i < wanted && first + i < capacity; ++i, range.begin += length) {
      const Range own = {range.begin, smaller(range.begin + length, range.end)};
      store(pieces + first + i, {listed_bag, i, wanted, 0, own});
    }
  }

  // Calls `body(number)` for each piece that falls to `block`.
  template <class Body>
  DE_DEVICE void for_pieces(int32_t block, const Body& body) const {
    for (int32_t number = block; number < capacity && static_cast<uint64_t>(number) < load(count);
         number += blocks()) {
      if (load(&pieces[number].bag) >= 0) body(number);
    }
  }

  DE_DEVICE Piece piece(int32_t number) const {
    const Piece& listed = pieces[number];  // other blocks may be changing its counter
    return {load(&listed.bag), load(&listed.index), load(&listed.count), 0, load(&listed.range)};
  }

  DE_DEVICE int32_t* counter_of(int32_t number) const {
    return &pieces[number - load(&pieces[number].index)].counter;
  }
};

}  // namespace dense_emb::gpu
