#include "gpu/common/bag_walk.h"

namespace dense_emb::gpu {
namespace {

// A group takes enough bags to read and write about this many rows, unless that leaves too few
// threads to fill a GPU.
constexpr int64_t kRowsPerGroup = 48;
constexpr int64_t kMinThreads = 1 << 18;
constexpr int64_t kMaxThreads = 1 << 30;

constexpr uint32_t kLongestShortBag = 256;

// A small call of short bags is not worth a second kernel, even if one of its bags is long.
constexpr int64_t kMostIdsInSmallCall = 4096;
constexpr int64_t kMostMeanLengthInSmallCall = 64;

int64_t threads_for(const SliceJob& job) {
  const int64_t vectors = job.vectors;
  const int64_t group_size = int64_t{1}
                             << bits_to_hold(std::min<int64_t>(vectors, kMinWarpWidth) - 1);
  return job.slice.bags * ceil_div(vectors, group_size) * group_size;
}

LongBags allocate_long_bags(const Lookup& lookup, Context& context) {
  // The threshold grows with the width, to bound the bytes of partial results for each id.
  const uint32_t threshold = std::max<uint32_t>(kLongestShortBag, widest_in_use(lookup) / 2);
  const int64_t ids = lookup.bags.id_count;
  const bool is_small =
      ids <= std::min(kMostIdsInSmallCall, kMostMeanLengthInSmallCall * lookup.bags.count);
  const int64_t longest = lengths_are_implied(lookup.bags) ? lookup.bags.implied_length : ids;
  if (longest <= threshold || is_small) return {UINT32_MAX, 0, nullptr, nullptr};
  // A bag may end in a short piece.
  const auto capacity =
      static_cast<int32_t>(ids / threshold + ids / threshold / LongBags::kThresholdsPerPiece + 1);
  uint64_t* count = context.workspace<uint64_t>(1);
  fill_zero(count, sizeof(*count), context.stream);
  return {threshold, capacity, context.workspace<LongBags::Piece>(capacity), count};
}

}  // namespace

int32_t widest_in_use(const Lookup& lookup) {
  int32_t widest = 0;
  for (const Slice& slice : lookup.slices) {
    widest = std::max(widest, lookup.tables[slice.table].width);
  }
  return widest;
}

BagWalk plan_bag_walk(const Lookup& lookup, FaultRecorder faults, Context& context) {
  std::vector<SliceJob> jobs;
  jobs.reserve(lookup.slices.size());
  int64_t threads = 0, most_threads = 0;  // at one bag a group
  for (const Slice& slice : lookup.slices) {
    const Table& table = lookup.tables[slice.table];
    const int most = most_columns(lookup.max_indices != nullptr);
    const int columns = std::min(row_vector_columns(lookup, table), most);
    jobs.push_back({slice, table, columns, static_cast<uint32_t>(table.width / columns), 0});
    threads += threads_for(jobs.back());
    most_threads = std::max(most_threads, threads_for(jobs.back()));
  }

  const Bags& bags = lookup.bags;
  const int64_t for_enough_rows =
      ceil_div(kRowsPerGroup * bags.count, int64_t{bags.id_count} + bags.count);
  const int64_t bags_per_group =
      std::max(std::min(for_enough_rows, threads / kMinThreads), ceil_div(threads, kMaxThreads));
  uint32_t blocks = 0;
  for (SliceJob& job : jobs) {
    job.first_block = blocks;
    blocks += blocks_for(ceil_div(threads_for(job), bags_per_group));
  }
  const float work_scale = float{INT32_MAX / kBlockSize} / BagWalk::kMostWorkPerBag / most_threads;
  return {std::get<0>(send_descriptors(context, jobs)), blocks, work_scale, bags, lookup.ids,
          allocate_long_bags(lookup, context),          faults};
}

}  // namespace dense_emb::gpu
