// One stable sort by owner. Segments are then numbered twice: in that order, and by position.
#include "gpu/common/block_scan.h"
#include "gpu/common/descriptors.h"
#include "gpu/routing/route_ids.h"

namespace dense_emb::gpu {
namespace {

using Features = Descriptors<RoutedFeature>;

DE_DEVICE int32_t feature_of(const Features& features, int32_t bag) {
  return features.find(bag, [](const RoutedFeature& feature) { return feature.first_bag; });
}

// A thread for each id, which finds its bag and its owner. The search gives rising bags whatever
// the offsets are, so bad ones cannot lead a later kernel out of bounds.
struct FindOwners {
  IndexArray ids;
  Bags bags;
  Features features;
  uint32_t ranks;
  Pairs owners;  // with positions
  int32_t* bag_of_id;
  int64_t* bag_sizes;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    if (i >= bags.id_count) return;
    const int32_t bag =
        partition_point(0, bags.count, [&](int32_t b) { return read_offset(bags, b + 1) <= i; });
    uint32_t owner = ranks;
    if (bag < bags.count) owner = features[feature_of(features, bag)].owner_of(read(ids, i), ranks);
    store(owners.keys + i, owner);
    store(owners.payloads + i, static_cast<uint32_t>(i));
    store(bag_of_id + i, bag);
    if (owner < ranks) atomic_add(reinterpret_cast<uint64_t*>(bag_sizes + bag), uint64_t{1});
  }
};

// The ids after the sort, and for each how many segments have started up to it.
struct Sorted {
  Pairs owners;
  const int32_t* bag_of_id;
  int32_t count;
  uint32_t ranks;
  uint32_t* started;
  uint32_t* started_by_position;

  DE_DEVICE uint32_t owner(int64_t i) const { return load(owners.keys + i); }
  DE_DEVICE uint32_t position(int64_t i) const { return load(owners.payloads + i); }
  DE_DEVICE int32_t bag(int64_t i) const { return load(bag_of_id + position(i)); }
};

DE_DEVICE uint32_t before(const uint32_t* sums, int64_t i) {
  return i > 0 ? load(sums + i - 1) : 0;
}

// A thread for each sorted id, which writes 1 in both orders if it starts a segment.
struct MarkSegments {
  Sorted sorted;
  Features features;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    if (i >= sorted.count) return;
    const uint32_t owner = sorted.owner(i);
    const int32_t bag = sorted.bag(i);
    const bool is_first = i == 0 || sorted.owner(i - 1) != owner || sorted.bag(i - 1) != bag;
    const uint32_t starts =
        owner < sorted.ranks && (is_first || features[feature_of(features, bag)].by_id);
    store(sorted.started + i, starts);
    store(sorted.started_by_position + sorted.position(i), starts);
  }
};

// A thread for each value. Without `add_up`, a block writes its total. With it, the block reads the
// sum of the blocks before it, and turns each value into the sum up to it.
struct ScanBlocks {
  uint32_t* values;
  int32_t count;
  uint32_t* totals;
  bool add_up;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    const Scanned sums = block_sum(i < count ? load(values + i) : 0);
    if (add_up && i < count) store(values + i, load(totals + block) + sums.inclusive);
    if (!add_up && thread_index() == 0) store(totals + block, sums.total);
  }
};

// A thread for each owner and feature, and one that closes the arrays.
struct FindFirstSegments {
  Sorted sorted;
  Features features;
  Routes routes;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t lane = global_thread(block), lanes = int64_t{sorted.ranks} * features.count;
    if (lane > lanes) return;
    const auto owner = static_cast<uint32_t>(lane / features.count);
    const int32_t first_bag = features[lane % features.count].first_bag;
    const int32_t first = partition_point(0, sorted.count, [&](int32_t i) {
      return sorted.owner(i) < owner || (sorted.owner(i) == owner && sorted.bag(i) < first_bag);
    });
    const int64_t segment = before(sorted.started, first);
    store(routes.first_segments + lane, segment);
    if (lane == lanes) store(routes.segment_starts + segment, int64_t{first});
  }
};

// A thread for each sorted id. The first of each segment also describes it.
struct WriteSegments {
  Sorted sorted;
  IndexArray ids;
  Features features;
  Routes routes;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    if (i >= sorted.count || sorted.owner(i) == sorted.ranks) return;
    const uint32_t owner = sorted.owner(i), position = sorted.position(i);
    const int32_t f = feature_of(features, sorted.bag(i));
    store(routes.ids + i, features[f].within_shard(read(ids, position), owner));
    const uint32_t segment = before(sorted.started, i);
    if (segment == load(sorted.started + i)) return;
    const int64_t* first = routes.first_segments + f;
    int64_t number = segment;
    for (uint32_t earlier = 0; earlier < owner; ++earlier, first += features.count) {
      number += load(first + 1) - load(first);
    }
    const uint32_t place = before(sorted.started_by_position, position);
    store(routes.segment_starts + segment, i);
    store(routes.segments + place, number - load(first));
    store(routes.positions + place, int64_t{position});
  }
};

// A thread for each offset.
struct WriteSegmentOffsets {
  Bags bags;
  const uint32_t* started_by_position;
  int64_t* segment_offsets;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t entry = global_thread(block);
    if (entry > bags.count) return;
    const int64_t offset = smaller<int64_t>(read_offset(bags, entry), bags.id_count);
    store(segment_offsets + entry, int64_t{before(started_by_position, offset)});
  }
};

}  // namespace

void launch_route_ids(const Routing& routing, Context& context) {
  const Routes& routes = routing.routes;
  const int32_t count = routing.bags.id_count;
  const auto blocks = static_cast<int32_t>(blocks_for(count));
  const auto words = [&] { return context.workspace<uint32_t>(count); };
  const Features features = std::get<0>(send_descriptors(context, routing.features));
  Pairs owners = {words(), words()}, spare = {words(), words()};
  int32_t* const bag_of_id = context.workspace<int32_t>(count);
  uint32_t* const totals = context.workspace<uint32_t>(blocks);

  if (routing.bags.count > 0) {
    fill_zero(routes.bag_sizes, routing.bags.count * sizeof(int64_t), context.stream);
  }
  launch(FindOwners{routing.ids, routing.bags, features, routing.ranks, owners, bag_of_id,
                    routes.bag_sizes},
         blocks, context);
  if (count > 0) sort_pairs(owners, spare, count, bits_to_hold(routing.ranks), context);
  const Sorted sorted = {owners, bag_of_id, count, routing.ranks, spare.keys, spare.payloads};
  launch(MarkSegments{sorted, features}, blocks, context);
  for (uint32_t* marks : {sorted.started, sorted.started_by_position}) {
    launch(ScanBlocks{marks, count, totals, false}, blocks, context);
    launch_one_block(SumCounts{totals, blocks}, context);
    launch(ScanBlocks{marks, count, totals, true}, blocks, context);
  }
  launch(FindFirstSegments{sorted, features, routes},
         blocks_for(int64_t{routing.ranks} * features.count + 1), context);
  launch(WriteSegments{sorted, routing.ids, features, routes}, blocks, context);
  launch(WriteSegmentOffsets{routing.bags, sorted.started_by_position, routes.segment_offsets},
         blocks_for(int64_t{routing.bags.count} + 1), context);
}

}  // namespace dense_emb::gpu
