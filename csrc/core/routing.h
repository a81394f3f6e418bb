// Sorts a batch's ids by the rank that owns their rows. _ops/route_ids.py has an example.
#pragma once

#include "core/lookup.h"

namespace dense_emb {

struct alignas(8) RoutedFeature {
  int32_t first_bag;
  uint32_t id_limit;
  uint32_t padding;     // kAbsent: none
  uint32_t shard_rows;  // at least 1
  bool by_id;           // each id is a segment; otherwise a bag's ids on one rank are

  // `ranks` for padding and bad ids, which go nowhere.
  constexpr uint32_t owner_of(int64_t id, uint32_t ranks) const {
    const bool is_absent = static_cast<uint64_t>(id) >= id_limit || id == padding;
    return is_absent ? ranks : static_cast<uint32_t>(id) / shard_rows;
  }
  constexpr int64_t within_shard(int64_t id, uint32_t owner) const {
    return id - int64_t{owner} * shard_rows;
  }
};

// Each array has room for the most that the batch can give, and only a part may be written.
struct Routes {
  // By owner, then feature, then position.
  int64_t* ids;             // each within its shard
  int64_t* segment_starts;  // in `ids`, with a closing entry
  int64_t* first_segments;  // of each owner and feature, with a closing entry

  // By position.
  int64_t* segments;         // a feature numbers its own by owner, then position
  int64_t* positions;        // of each segment's first id
  int64_t* segment_offsets;  // of each bag, with a closing entry
  int64_t* bag_sizes;        // the ids that went somewhere
};

struct Routing {
  IndexArray ids;  // packed
  Bags bags;
  std::vector<RoutedFeature> features;
  uint32_t ranks;
  Routes routes;
};

}  // namespace dense_emb
