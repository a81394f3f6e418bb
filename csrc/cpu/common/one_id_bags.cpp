#include "cpu/common/one_id_bags.h"

#include <numeric>

#include "core/message.h"

namespace dense_emb::cpu {
namespace {

// An unpooled slice at offsets [0, 3], and a pooled one at [3, 5, 5]  ->  [0, 1, 2, 3, 5, 5]
IndexArray mixed_offsets(const Lookup& lookup, const int32_t* offsets, int64_t bags,
                         Context& context) {
  int32_t* const mixed = context.workspace<int32_t>(bags + 1);
  int32_t* next = mixed;
  for (const Slice& slice : lookup.slices) {
    const int32_t* const own = offsets + slice.first_bag;
    if (slice.mode == Mode::kUnpooled) {
      std::iota(next, next + (own[slice.bags] - own[0]), own[0]);
      next += own[slice.bags] - own[0];
    } else {
      next = std::copy_n(own, slice.bags, next);
    }
  }
  *next = offsets[lookup.bags.count];
  return {reinterpret_cast<const char*>(mixed), sizeof(int32_t), false};
}

}  // namespace

Lookup with_one_id_bags(const Lookup& lookup, const int32_t* offsets, Context& context) {
  Lookup result = lookup;
  result.slices.clear();
  int64_t bags = 0;
  bool is_mixed = false;
  for (Slice slice : lookup.slices) {
    is_mixed |= slice.mode != Mode::kUnpooled;
    if (slice.mode == Mode::kUnpooled) {
      const int32_t first_id = offsets[slice.first_bag];
      slice.bags = offsets[slice.first_bag + slice.bags] - first_id;
      if (slice.bags == 0) continue;
      slice.pooled += first_id * slice.pooled_stride;
      slice.packed_offset += first_id * slice.packed_stride;
      slice.mode = Mode::kSum;
    }
    slice.first_bag = static_cast<int32_t>(bags);
    bags += slice.bags;
    result.slices.push_back(slice);
  }
  require(bags <= kMaxIds, "a step takes at most 2^31 - 1 bags and unpooled ids together");
  const int32_t ids = lookup.bags.id_count;
  result.bags = is_mixed ? Bags{mixed_offsets(lookup, offsets, bags, context),
                                static_cast<int32_t>(bags), ids, lookup.bags.spare_ids}
                         : Bags::of_one_id(ids);
  return result;
}

}  // namespace dense_emb::cpu
