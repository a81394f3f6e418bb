// A counting sort by owner. Each feature is a task, once to count and once to write.
#include <numeric>
#include <utility>

#include "cpu/backend.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {
namespace {

// One feature's traffic to one owner.
struct alignas(64) Lane {
  int64_t ids;       // a count, and then the next place
  int64_t segments;  // likewise
  int64_t to_own_numbers;
  int32_t last_bag;

  bool starts_segment(int32_t bag, bool by_id) {
    return std::exchange(last_bag, bag) != bag || by_id;
  }
};

class Router {
 public:
  Router(const Routing& routing, const int32_t* offsets, Context& context)
      : routing_(routing),
        offsets_(offsets),
        owners_(context.workspace<uint32_t>(routing.bags.id_count)),
        lanes_(routing.features.size() * routing.ranks, Lane{0, 0, 0, -1}),
        first_by_position_(routing.features.size() + 1) {}

  template <class Id>
  void count(size_t f, const Id* ids) {
    const RoutedFeature feature = routing_.features[f];
    const uint32_t ranks = routing_.ranks;
    Lane* const lanes = &lanes_[f * ranks];
    for (int32_t bag = feature.first_bag, end = end_bag(f); bag < end; ++bag) {
      for (int32_t i = offsets_[bag]; i < offsets_[bag + 1]; ++i) {
        // Kept, so that another thread that changes the ids cannot make `write` overrun.
        const uint32_t owner = owners_[i] = feature.owner_of(ids[i], ranks);
        if (owner == ranks) continue;
        ++lanes[owner].ids;
        lanes[owner].segments += lanes[owner].starts_segment(bag, feature.by_id);
      }
    }
  }

  // Turns the counts into places.
  void place() {
    const Routes& routes = routing_.routes;
    const size_t features = routing_.features.size();
    int64_t ids = 0, segments = 0;
    for (size_t owner = 0; owner < routing_.ranks; ++owner) {
      for (size_t f = 0; f < features; ++f) {
        Lane& lane = lanes_[f * routing_.ranks + owner];
        const Lane counted = lane;
        routes.first_segments[owner * features + f] = segments;
        lane = {ids, segments, first_by_position_[f + 1] - segments, -1};
        first_by_position_[f + 1] += counted.segments;
        ids += counted.ids;
        segments += counted.segments;
      }
    }
    std::partial_sum(first_by_position_.begin(), first_by_position_.end(),
                     first_by_position_.begin());
    routes.first_segments[routing_.ranks * features] = segments;
    routes.segment_starts[segments] = ids;
    routes.segment_offsets[routing_.bags.count] = segments;
  }

  template <class Id>
  void write(size_t f, const Id* ids) {
    const RoutedFeature feature = routing_.features[f];
    const Routes routes = routing_.routes;
    const uint32_t ranks = routing_.ranks;
    Lane* const lanes = &lanes_[f * ranks];
    int64_t by_position = first_by_position_[f];
    for (int32_t bag = feature.first_bag, end = end_bag(f); bag < end; ++bag) {
      int64_t size = 0;
      routes.segment_offsets[bag] = by_position;
      for (int32_t i = offsets_[bag], last = offsets_[bag + 1]; i < last; ++i) {
        const uint32_t owner = owners_[i];
        if (owner == ranks) continue;
        Lane& lane = lanes[owner];
        if (lane.starts_segment(bag, feature.by_id)) {
          routes.segments[by_position] = lane.segments + lane.to_own_numbers;
          routes.positions[by_position++] = i;
          routes.segment_starts[lane.segments++] = lane.ids;
        }
        routes.ids[lane.ids++] = feature.within_shard(ids[i], owner);
        ++size;
      }
      routes.bag_sizes[bag] = size;
    }
  }

 private:
  int32_t end_bag(size_t f) const {
    const bool is_last = f + 1 == routing_.features.size();
    return is_last ? routing_.bags.count : routing_.features[f + 1].first_bag;
  }

  const Routing& routing_;
  const int32_t* const offsets_;
  uint32_t* const owners_;
  std::vector<Lane> lanes_;                 // by feature, then owner
  std::vector<int64_t> first_by_position_;  // each feature's first segment
};

}  // namespace

Fault CpuBackend::route_ids(const Routing& routing, Context& context) {
  const CheckedOffsets checked = check_offsets(routing.bags, context);
  if (checked.fault) return checked.fault;
  Router router(routing, checked.offsets, context);
  const int64_t tasks = routing.features.size();
  const int64_t cost = (int64_t{routing.bags.id_count} + routing.bags.count) * kStepCost;
  with_elements(routing.ids, [&](const auto* ids) {
    run_tasks(tasks, cost, context, [&](int64_t f) { router.count(f, ids); });
    router.place();
    run_tasks(tasks, cost, context, [&](int64_t f) { router.write(f, ids); });
  });
  return {};
}

}  // namespace dense_emb::cpu
