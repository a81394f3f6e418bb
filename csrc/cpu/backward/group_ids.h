// Groups a bucket's ids by row, without comparing any two of them.
#pragma once

#include "cpu/backward/in_blocks.h"
#include "cpu/common/row_kernels.h"
#include "cpu/common/vector.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {
namespace {

// Marks each id's `key` in a bitmap. A key's rank is the number of marks below its own, and goes to
// `take`. Returns the number of marks.
template <class Key, class Take>
DE_INLINE int32_t rank_keys(int32_t count, int64_t words, const GroupingArrays& arrays,
                            const Key& key, const Take& take) {
  uint64_t* const bitmap = arrays.bitmap;
  int32_t* const marks_before = arrays.cursors;
  __builtin_memset(bitmap, 0, words * sizeof(uint64_t));
  in_blocks(count, key,
            [=](int64_t, uint32_t mine) { bitmap[mine / 64] |= uint64_t{1} << mine % 64; });
  int32_t marks = 0;
#pragma GCC unroll 4
  for (int64_t word = 0; word < words; ++word) {
    marks_before[word] = marks;
    marks += __builtin_popcountll(bitmap[word]);
  }
  const auto rank_of = [=](uint32_t mine) -> uint32_t {
    const uint64_t below = bitmap[mine / 64] & ((uint64_t{1} << mine % 64) - 1);
    return marks_before[mine / 64] + __builtin_popcountll(below);
  };
  in_blocks(count, key, rank_of, take);
  return marks;
}

// An id's slot is the rank of its row among the rows in use:
//
//   id_rows   7 2 7 7 4
//   slots     2 0 2 2 1
//   rows      2 4 7
//
// A bitmap never has many more words than there are ids. Where the rows are too many for that,
// their high bits are ranked first, and that rank takes those bits' place.
__attribute__((flatten)) int32_t assign_slots(const GroupingArrays& arrays, int32_t count,
                                              uint32_t first_row, uint32_t end_row) {
  const uint32_t* const id_rows = arrays.id_rows;
  uint32_t* const slots = arrays.slots;
  uint32_t* const rows = arrays.rows;
  const uint64_t most_keys = 64 * (uint64_t{GroupingArrays::kSpareEntries} + count);
  const uint32_t* keys = id_rows;
  uint32_t first_key = first_row;
  uint64_t key_count = end_row - first_row;
  int shift = 0;
  while ((key_count - 1) >> shift >= most_keys) shift += 6;
  // A rank and six more bits need at most a word for each id.
  for (; shift > 0; shift -= 6) {
    const uint64_t ranks = rank_keys(
        count, ((key_count - 1) >> shift) / 64 + 1, arrays,
        [=](int64_t i) { return (keys[i] - first_key) >> shift; },
        [=](int64_t i, uint32_t rank) {
          slots[i] = rank << shift | ((keys[i] - first_key) & ((1u << shift) - 1));
        });
    keys = slots;
    first_key = 0;
    key_count = ranks << shift;
  }
  return rank_keys(
      count, (key_count - 1) / 64 + 1, arrays, [=](int64_t i) { return keys[i] - first_key; },
      [=](int64_t i, uint32_t rank) { rows[slots[i] = rank] = id_rows[i]; });
}

}  // namespace
}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
