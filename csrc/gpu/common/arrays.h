// Reads ids and offsets, whose type is known only at run time, and searches sorted arrays.
#pragma once

#include "gpu/common/vectors.h"

namespace dense_emb::gpu {

// Positions [begin, end) of the ids. Unsigned, so that a position past the last cannot overflow.
struct alignas(8) Range {
  uint32_t begin;
  uint32_t end;

  DE_DEVICE uint32_t size() const { return end - begin; }
};

DE_DEVICE int64_t read(const IndexArray& array, uint32_t i) {
  const char* address = array.data + i * array.stride;
  if (array.is_64_bit) return load(reinterpret_cast<const int64_t*>(address));
  return load(reinterpret_cast<const int32_t*>(address));
}

// As for 2-D and unpooled ids: there are no offsets, and every bag has `implied_length` ids.
constexpr bool lengths_are_implied(const Bags& bags) { return bags.is_implied(0); }

DE_DEVICE int64_t read_offset(const Bags& bags, uint32_t entry) {
  return bags.is_implied(entry) ? bags.implied_offset(entry) : read(bags.offsets, entry);
}

// Reads the id at `first + i` where `is_wanted(i)`, with all loads in flight at once. The others
// are -1, which names no row.
template <class IsWanted>
DE_DEVICE Window<int64_t> read_ids(const IndexArray& ids, uint32_t first,
                                   const IsWanted& is_wanted) {
  Window<int64_t> found;
  const auto read_all = [&](const auto* elements) {
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) found[i] = is_wanted(i) ? load(elements + first + i) : -1;
  };
  if (ids.is_64_bit) {
    read_all(reinterpret_cast<const int64_t*>(ids.data));
  } else {
    read_all(reinterpret_cast<const int32_t*>(ids.data));
  }
  return found;
}

struct CheckedBag {
  Range range;  // empty, unless the bag is good
  bool is_good;
};

// A bag is also bad if the offset before or after its own two points inside it, since it may then
// hold another feature's ids.
DE_DEVICE CheckedBag read_bag(const Bags& bags, uint32_t bag) {
  const bool is_first = bag == 0, is_last = bag + 1 == static_cast<uint32_t>(bags.count);
  const int64_t before = read_offset(bags, is_first ? bag : bag - 1);
  const int64_t begin = read_offset(bags, bag);
  const int64_t end = read_offset(bags, bag + 1);
  const int64_t after = read_offset(bags, is_last ? bag + 1 : bag + 2);
  const bool starts_well = is_first ? begin == 0 : begin >= 0;
  const bool ends_well = is_last && !bags.spare_ids ? end == bags.id_count : end <= bags.id_count;
  const bool is_invaded = (begin < before && before <= end) || (begin <= after && after < end);
  if (!starts_well || !ends_well || end < begin || is_invaded) return {{0, 0}, false};
  return {{static_cast<uint32_t>(begin), static_cast<uint32_t>(end)}, true};
}

// The first i in [begin, end) for which `is_before(i)` is false, or `end`.
template <class IsBefore>
DE_DEVICE int32_t partition_point(int32_t begin, int32_t end, const IsBefore& is_before) {
  while (begin < end) {
    const int32_t middle = begin + (end - begin) / 2;
    if (is_before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

}  // namespace dense_emb::gpu
