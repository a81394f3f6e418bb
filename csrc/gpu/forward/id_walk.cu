// A forward without pooling is one over bags of one id. Only the device knows which ids each slice
// has, so two small kernels first rewrite the slices there.
//
//   offsets             0 2 | 3 3 5        two slices, of two bags each
//   first bag, bags     0, 3  3, 2         afterwards
#include "gpu/forward/pool.h"

namespace dense_emb::gpu {
namespace {

// A thread for each slice. Bad offsets give it nonsense, which CheckOffsets replaces.
struct CutSlices {
  Descriptors<SliceJob> jobs;
  Bags bags;
  SliceJob* cut;

  DE_DEVICE void operator()(int64_t block) const {
    if (global_thread(block) >= jobs.count) return;
    const auto number = static_cast<int32_t>(global_thread(block));
    const auto start = [](const SliceJob& job) { return job.slice.first_bag; };
    const uint32_t begin = read_offset(bags, jobs.get(number, start));
    const uint32_t end =
        read_offset(bags, number + 1 < jobs.count ? jobs.get(number + 1, start) : bags.count);
    char* const pooled = jobs.get(number, [&](const SliceJob& job) {
      return job.slice.pooled + smaller<uint32_t>(begin, bags.id_count) * job.slice.pooled_stride;
    });
    // Changed in place, since AMD's compiler would keep a changed copy in memory.
    jobs.get(number, [&](const SliceJob& job) { store(cut + number, job); });
    store(&cut[number].slice.first_bag, static_cast<int32_t>(begin));
    store(&cut[number].slice.bags, static_cast<int32_t>(end - begin));
    store(&cut[number].slice.pooled, pooled);
  }
};

// A thread for each bag. After a bad one, no id is known to be any feature's. So the first slice
// takes them all, and has no rows. Threads that meet here write the same values.
struct CheckOffsets {
  Bags bags;
  FaultRecorder faults;
  SliceJob* cut;
  int32_t slices;
  char* output;

  DE_DEVICE void operator()(int64_t block) const {
    if (global_thread(block) >= bags.count) return;
    const auto bag = static_cast<int32_t>(global_thread(block));
    if (read_bag(bags, bag).is_good) return;
    report_bad_bag(bags, bag, faults);
    store(&cut->slice.pooled, output);
    store(&cut->table.rows, 0u);
    for (int32_t number = 0; number < slices; ++number) {
      store(&cut[number].slice.first_bag, 0);
      store(&cut[number].slice.bags, number == 0 ? bags.id_count : 0);
    }
  }
};

}  // namespace

BagWalk plan_id_walk(const Lookup& lookup, FaultRecorder faults, Context& context) {
  // The grid is sized for equal slices. Its blocks are shared anew on the device, by work.
  const auto slices = static_cast<int32_t>(lookup.slices.size());
  Lookup equal = lookup;
  equal.bags = Bags::of_one_id(std::max(lookup.bags.id_count, 1));
  for (Slice& slice : equal.slices) slice.bags = ceil_div(equal.bags.count, slices);
  BagWalk walk = plan_bag_walk(equal, faults, context);
  walk.work_scale /= slices;  // one slice may have all the ids

  SliceJob* const cut = context.workspace<SliceJob>(slices);
  launch(CutSlices{walk.jobs, lookup.bags, cut}, blocks_for(slices), context);
  launch(CheckOffsets{lookup.bags, faults, cut, slices, lookup.slices[0].pooled},
         blocks_for(lookup.bags.count), context);
  walk.jobs.uploaded = cut;
  return walk;
}

}  // namespace dense_emb::gpu
