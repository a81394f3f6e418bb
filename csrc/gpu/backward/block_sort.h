// A stable radix sort by one block, in shared memory, for lists that are too short for the
// vendor's.
#pragma once

#include "gpu/common/block_scan.h"
#include "gpu/common/vectors.h"

namespace dense_emb::gpu {

// A thread takes consecutive pairs, and has a counter of its own for each digit. Scanned digit
// after digit, the counters say where each thread's pairs go. With two threads and three digits:
//
//   digits          2 0 2 | 1 0
//   counters        0: 1 1   1: 0 1   2: 2 0
//   scanned         0: 0 1   1: 2 2   2: 3 5
//   new places      3 0 4 | 2 1
class BlockSort {
 public:
  static constexpr int kMostPairs = 4096;

  // By the keys' low `bits` bits, which must be all that they have. The whole block must call it.
  DE_DEVICE static void sort(const Pairs& pairs, int count, int bits) {
    Pair* const sorted = shared<Storage>().pairs;
    for (int i = thread_index(); i < count; i += kBlockSize) {
      sorted[i] = {load(pairs.keys + i), load(pairs.payloads + i)};
    }
    sync_block();
    DE_NO_UNROLL
    for (int shift = 0; shift < bits; shift += kDigitBits) sort_by_digit(count, shift);
    for (int i = thread_index(); i < count; i += kBlockSize) {
      store(pairs.keys + i, sorted[i].key);
      store(pairs.payloads + i, sorted[i].payload);
    }
  }

 private:
  static constexpr int kDigitBits = 4;
  static constexpr int kDigits = 1 << kDigitBits;
  // An odd share puts the lanes of a warp in different banks.
  static constexpr int kLargestShare = (kMostPairs / kBlockSize) | 1;

  struct alignas(8) Pair {
    uint32_t key;
    uint32_t payload;
  };

  // kDigits adjacent counters, two in a word. No sum is large enough to carry into its neighbour.
  struct alignas(16) CounterWords {
    uint32_t words[kDigits / 2];
  };

  struct Storage {
    Pair pairs[kMostPairs];
    union {
      uint16_t counters[kDigits][kBlockSize];
      CounterWords to_scan[kBlockSize];
    };
  };

  // A loop that is surely unrolled, so that what it indexes stays in registers.
  template <int kIndex = 0, class Body>
  DE_DEVICE static void for_first(int count, const Body& body) {
    if constexpr (kIndex < kLargestShare) {
      if (kIndex >= count) return;
      body(kIndex);
      for_first<kIndex + 1>(count, body);
    }
  }

  DE_DEVICE static void sort_by_digit(int count, int shift) {
    Storage& storage = shared<Storage>();
    const int share = ((count - 1) / kBlockSize + 1) | 1, first = thread_index() * share;
    const int size = not_hoisted(smaller(share, count - first));
    const auto counter_of = [&](const Pair& pair) -> uint16_t& {
      return storage.counters[pair.key >> shift & (kDigits - 1)][thread_index()];
    };
    DE_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) storage.counters[digit][thread_index()] = 0;
    Pair own[kLargestShare];
    for_first(size, [&](int i) { ++counter_of(own[i] = storage.pairs[first + i]); });
    sync_block();
    scan(storage.to_scan[thread_index()]);
    sync_block();
    shift = not_hoisted(shift);  // or each pair's counter would keep a register
    for_first(size, [&](int i) { storage.pairs[counter_of(own[i])++] = own[i]; });
    sync_block();
  }

  // Replaces each counter by the sum of all those before it, in the whole block.
  DE_DEVICE static void scan(CounterWords& stored) {
    CounterWords counters = stored;
    uint32_t sums = 0;
    DE_UNROLL
    for (const uint32_t word : counters.words) sums += word;
    uint32_t before = block_sum((sums & 0xffff) + (sums >> 16)).exclusive;
    DE_UNROLL
    for (uint32_t& word : counters.words) {
      const uint32_t middle = before + (word & 0xffff), after = middle + (word >> 16);
      word = before | middle << 16;
      before = after;
    }
    stored = counters;
  }
};

}  // namespace dense_emb::gpu
