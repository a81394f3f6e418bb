// A dynamic table's hash table from raw ids to rows. _ops/vocabulary.py describes its tensor, which
// state dicts store, so every bit of the layout and the hashes must stay as it is.
#pragma once

#include "core/lookup.h"

namespace dense_emb {

// SplitMix64's finalizer.
constexpr uint64_t mix_id(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// An entry is `stamp << 32 | row + 1`, or 0 in an empty slot. The stamp is the clock's value when
// the id was last marked.
struct Slot {
  int64_t id;
  int64_t entry;
};

constexpr bool is_occupied(int64_t entry) { return static_cast<uint32_t>(entry) != 0; }
constexpr int64_t with_stamp(int64_t entry, uint64_t stamp) {
  return stamp << 32 | static_cast<uint32_t>(entry);
}
// kNoRow for an empty slot.
constexpr int64_t row_in(int64_t entry) {
  return is_occupied(entry) ? static_cast<uint32_t>(entry) - 1 : kNoRow;
}

// Open addressing with linear probing. A search starts at a bucket, which is one cache line, and
// passes each slot at most once, so that it ends even in a damaged table.
struct Vocabulary {
  static constexpr int kBucketSlots = 4;
  static constexpr int64_t kLateClock = 1 << 30;  // stamps have 31 bits

  struct Header {
    uint64_t seed;
    uint64_t clock;
    int64_t others[6];
  };

  Header* header;  // null for a table that is not dynamic
  Slot* slots;
  int64_t slot_count;

  // The seed is also a factor, so that no set of ids collides under more than a few seeds.
  constexpr int64_t first_slot(int64_t id, uint64_t seed) const {
    const uint64_t hash = mix_id(id ^ seed) * (seed | 1) >> 32;
    return (hash * (static_cast<uint64_t>(slot_count) / kBucketSlots) >> 32) * kBucketSlots;
  }
  constexpr int64_t after(int64_t slot) const { return slot + 1 < slot_count ? slot + 1 : 0; }
};

// What `find_ids` writes for each id of a dynamic table, and for the other ids.
enum class Finding : int32_t {
  kRows,     // its row or kNoRow; the id itself
  kEntries,  // its entry or 0; -1
  kMark,     // as kEntries. It also advances the clocks, and stamps the ids that it finds
  kUnmark,   // nothing. It reads what kMark wrote, and takes back what that did
};

// What kMark met. Each is 0 or 1.
struct MarkStatus {
  int64_t has_new_ids;
  int64_t has_bad_offsets;  // then nothing was changed
  int64_t has_late_clock;
};

struct IdSearch {
  // From this bag to the next run's, the ids belong to one table.
  struct alignas(8) Run {
    Vocabulary vocabulary;
    int32_t first_bag;
  };

  IndexArray ids;  // packed
  Bags bags;
  std::vector<Run> runs;  // the last one holds the spare ids
  std::vector<Vocabulary> vocabularies;
  Finding finding;
  int64_t* results;
  MarkStatus* status;  // for kMark
};

// Gives distinct ids their entries, as if one after the other. Pairs that are empty are passed
// over.
struct IdInsertion {
  Vocabulary vocabulary;
  const Slot* pairs;
  int32_t count;
};

// A new row's values. Each is the sum of two quantiles of a normal distribution, chosen by a hash.
// That takes one addition and one product, which every device rounds alike.
struct RowDrawing {
  static constexpr int kQuantiles = 4096;

  const int64_t* ids;
  int64_t count;
  int32_t width;
  uint64_t seed;
  const float* quantiles;  // of N(0, 1/2)
  float deviation;
  float* rows;

  constexpr uint64_t key_of(int64_t id) const { return mix_id(mix_id(id ^ ~seed) + seed); }
  // For an even column and the next: four choices, 16 bits apart.
  static constexpr uint64_t choices(uint64_t key, int64_t pair) {
    return mix_id(key + (pair + 1) * 0x9e3779b97f4a7c15);
  }
  static constexpr int choice(uint64_t choices, int which) {
    return (choices >> 16 * which) % kQuantiles;
  }
};

}  // namespace dense_emb
