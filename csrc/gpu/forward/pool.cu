// The forward: one kernel checks the offsets and pools the short bags, and another the long ones.
#include "gpu/forward/pool.h"

namespace dense_emb::gpu {
namespace {

// Threads take bags as bag_walk.h describes, and a thread holds V columns. A group reads its bags'
// ids as one run, so that it has rows in flight however short the bags are.
template <DType kDType, bool kAnySliceUsesMax, Encoding kEncoding>
struct PoolBags {
  static constexpr bool kUsesMax = kAnySliceUsesMax;

  PoolArguments arguments;

  DE_DEVICE void operator()(int64_t block) const {
    const BlockJob& job = arguments.walk.job_of_block(block);
    arguments.walk.for_bags(job, job.groups.tiles(), job.groups.size(), [&](const GroupBags& bags) {
      with_reducer<kDType, kEncoding>(*this, job, bags);
    });
  }

  template <int V, class Reducer>
  DE_DEVICE void pool(const BlockJob& job, const GroupBags& bags) const {
    const uint32_t vector = job.groups.vector_in(bags.tile);
    const Range* range = bags.ranges;
    int32_t bag = bags.first;
    int count = bags.count;
    const auto find_end = [&] { return range[count > 0 ? count - 1 : 0].end; };
    const Range run = {range->begin, find_end()};
    Reducer reducer = {};
    const auto end_bag = [&] {
      arguments.template store_bag<kUsesMax, V>(job.slice, bag++, vector, reducer);
      reducer = {};
      return --count > 0 ? (++range)->size() : kEndless;
    };
    arguments.template reduce_rows<RowVector<kDType, kEncoding, V>>(
        job, vector, run, reducer, count > 0 ? range->size() : kEndless, end_bag, find_end);
  }
};

// One thread. Without bags, the offsets still have an entry.
struct CheckOnlyOffset {
  Bags bags;
  FaultRecorder faults;

  DE_DEVICE void operator()(int64_t) const {
    if (thread_index() != 0) return;
    if (const Fault fault = check_offset(bags, 0, 0, read_offset(bags, 0))) faults.record(fault);
  }
};

}  // namespace

void launch_pool(const Lookup& lookup, FaultRecorder faults, Context& context) {
  if (lookup.slices.empty()) return launch_one_block(CheckOnlyOffset{lookup.bags, faults}, context);
  const auto plan_walk = lookup.has_unpooled_slices() ? plan_id_walk : plan_bag_walk;
  const PoolArguments arguments = {plan_walk(lookup, faults, context), lookup.sample_weights,
                                   lookup.max_indices, lookup.pooled_dtype};
  with_table_format(lookup, [&](auto dtype, auto uses_max, auto encoding) {
    using Kernel =
        PoolBags<decltype(dtype)::value, decltype(uses_max)::value, decltype(encoding)::value>;
    launch(Kernel{arguments}, arguments.walk.blocks, context);
  });
  if (arguments.walk.long_bags.capacity > 0) launch_pool_long_bags(lookup, arguments, context);
}

}  // namespace dense_emb::gpu
