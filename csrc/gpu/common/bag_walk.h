// How the forward and the sample-weight gradient hand bags to groups, and check offsets and ids.
//
// A block serves one slice. Each of its warps works alone, through consecutive bags, and each group
// of the warp takes a few of those at a time.
#pragma once

#include "gpu/common/block_scan.h"
#include "gpu/common/descriptors.h"
#include "gpu/common/fault_record.h"
#include "gpu/common/long_bags.h"
#include "gpu/common/row_vectors.h"

namespace dense_emb::gpu {

struct SliceJob {
  Slice slice;
  Table table;
  int32_t vector_columns;
  uint32_t vectors;      // in a row
  uint32_t first_block;  // as the host would share the blocks, not knowing the bags' lengths
};

// What a block works on. It lies in shared memory, and so takes no registers in the inner loops.
struct BlockJob : SliceJob {
  Groups groups;
  uint32_t block;  // among the slice's
  uint32_t blocks;
};

// The next rows that a group reads.
struct RowWindow {
  Window<const char*> rows;
  Window<float> weights;
};

// A byte for each of a window's rows.
struct RowFlags {
  static constexpr uint32_t kCounted = 1;     // MEAN counts the row, even if another shard has it
  static constexpr uint32_t kHeld = 2;        // the row is in this table
  static constexpr uint32_t kLastWindow = 4;  // of those staged for the group; in the first byte

  uint32_t bytes;

  DE_DEVICE bool is_held(int i) const { return bytes & kHeld << 8 * i; }
  DE_DEVICE bool holds_any() const { return bytes & kHeld * 0x01010101u; }
  DE_DEVICE int counted() const { return count_ones(bytes & kCounted * 0x01010101u); }

  DE_DEVICE RowFlags of_first(uint32_t rows) const {
    return {low_bits(bytes, 8 * smaller<uint32_t>(rows, kInFlight))};
  }
};

// Each thread stages one window, so a group has as many windows as threads.
struct StagedRows {
  RowWindow windows[kBlockSize];
  RowFlags flags[kBlockSize];
};

// What a warp has yet to do. A step is one bag for each of its groups, in one column tile.
struct alignas(16) WarpCursor {
  uint32_t tile;
  uint32_t step;  // within the tile
  uint32_t steps_left;
  uint32_t most_at_once;
};

struct StagedBags {
  Range ranges[kBlockSize];
  WarpCursor cursors[kBlockSize / kMinWarpWidth];
};

// A group's consecutive bags, in one column tile. Each range starts where the one before it ends. A
// bad or long bag comes alone, with an empty range.
struct GroupBags {
  uint32_t tile;
  int32_t first;
  int count;
  const Range* ranges;
};

// Precondition: the table holds one of the rows. The others are staged as row 0, and loading that
// costs less than a branch for each.
template <class Loaded>
DE_DEVICE void load_rows(const Table& table, const Window<const char*>& rows, uint32_t vector,
                         Loaded (&loaded)[kInFlight]) {
  vector = not_hoisted(vector);
  DE_UNROLL
  for (int i = 0; i < kInFlight; ++i) loaded[i] = Loaded::read(table, rows[i], vector);
}

// Every bad offset is the first one, or else spoils the bag that it ends.
DE_DEVICE void report_bad_bag(const Bags& bags, int32_t number, const FaultRecorder& faults) {
  const int64_t begin = read_offset(bags, number), end = read_offset(bags, number + 1);
  const bool starts_late = number == 0 && begin != 0;
  const Fault fault =
      check_offset(bags, starts_late ? 0 : number + 1, begin, starts_late ? begin : end);
  if (fault) faults.record(fault);
}

struct BagWalk {
  // A longer bag still goes to one group, so more blocks would not help its slice.
  static constexpr int kMostWorkPerBag = 64;

  Descriptors<SliceJob> jobs;
  uint32_t blocks;
  float work_scale;  // keeps the work of kBlockSize slices within 32 bits
  Bags bags;
  IndexArray ids;
  LongBags long_bags;
  FaultRecorder faults;

  // Only the device can see how many ids each slice has. So each set of kBlockSize slices shares
  // its blocks anew, by work. A thread takes a slice, which gets one block and a part of the rest.
  DE_DEVICE const BlockJob& job_of_block(uint32_t block) const {
    const auto first_block_of = [&](int32_t i) {
      return i < jobs.count ? jobs.get(
                                  i, [](const SliceJob& job) { return job.first_block; })
                            : blocks;
    };
    const int32_t sets = (jobs.count - 1) / kBlockSize + 1;
    const int32_t first =
        kBlockSize *
        (partition_point(1, sets,
                         [&](int32_t set) { return first_block_of(set * kBlockSize) <= block; }) -
         1);
    const int count = smaller(jobs.count - first, kBlockSize), own = thread_index();
    const uint32_t spare = first_block_of(first + count) - first_block_of(first) - count;
    block -= first_block_of(first);

    Scanned sums = {0, 0, 1};
    if (spare > 0 && count > 1) sums = block_sum(own < count ? work_of(jobs[first + own]) : 0);
    BlockJob& job = shared<BlockJob>();
    if (own < count) {
      const float blocks_per_work = spare * rough_reciprocal(sums.total);
      const auto spare_for = [&](uint32_t sum) {
        return smaller<uint32_t>(sum * blocks_per_work, spare);
      };
      const uint32_t begin = own + spare_for(sums.exclusive);
      const uint32_t end = own + 1 + (own + 1 == count ? spare : spare_for(sums.inclusive));
      if (begin <= block && block < end) job = block_job(first + own, block - begin, end - begin);
    }
    sync_block();
    return job;
  }

  DE_DEVICE const BlockJob& job_of_bag(int32_t bag) const {
    BlockJob& job = shared<BlockJob>();
    sync_block();  // other warps may still be reading the last job
    if (thread_index() == 0) {
      job = block_job(jobs.find(bag, [](const SliceJob& each) { return each.slice.first_bag; }), 0,
                      1);
    }
    sync_block();
    return job;
  }

  // Calls `visit(GroupBags)` with whole warps, until the block has done its part of the first
  // `tiles` column tiles. A group can take as many bags at once as it has threads.
  template <class Visit>
  DE_DEVICE void for_bags(const BlockJob& job, uint32_t tiles, uint32_t most_at_once,
                          const Visit& visit) const {
    start_warp(job, tiles, most_at_once);
    for (GroupBags own; take_bags(job, own);) visit(own);
  }

  // Gives each of the slice's warps an equal number of steps.
  DE_DEVICE void start_warp(const BlockJob& job, uint32_t tiles, uint32_t most_at_once) const {
    if (thread_index() % warp_width() != 0) return;
    const uint32_t warps_per_block = kBlockSize / warp_width(), own = thread_index() / warp_width();
    const uint32_t warps = job.blocks * warps_per_block, warp = job.block * warps_per_block + own;
    const uint32_t steps_per_tile = job.groups.warps_for(job.slice.bags);
    const uint64_t steps = uint64_t{steps_per_tile} * tiles;
    const uint32_t each = steps / warps, extra = steps - uint64_t{each} * warps;
    const uint64_t first = uint64_t{each} * warp + smaller(warp, extra);
    const uint32_t tile = tiles == 1 || first == 0 ? 0 : first / steps_per_tile;
    shared<StagedBags>().cursors[own] = {
        tile, static_cast<uint32_t>(first - uint64_t{tile} * steps_per_tile), each + (warp < extra),
        most_at_once};
  }

  // Takes the warp's next steps, if it has any left. A thread reads the offsets of one bag.
  DE_DEVICE bool take_bags(const BlockJob& job, GroupBags& own) const {
    sync_warp();
    const uint32_t thread = not_hoisted(thread_index());
    StagedBags& staged = shared<StagedBags>();
    WarpCursor cursor = staged.cursors[thread / warp_width()];
    if (cursor.steps_left == 0) return false;
    const Groups groups = job.groups;
    const uint32_t size = job.slice.bags, steps_per_tile = groups.warps_for(size);
    for (;; cursor.most_at_once = 1) {
      const uint32_t steps =
          smaller(smaller(cursor.steps_left, steps_per_tile - cursor.step), cursor.most_at_once);
      const uint32_t group_in_warp = thread % warp_width() >> groups.size_bits;
      const uint32_t skipped =
          smaller(cursor.step * groups.per_warp() + group_in_warp * steps, size);
      own = {cursor.tile, static_cast<int32_t>(job.slice.first_bag + skipped),
             static_cast<int>(smaller(size - skipped, steps)),
             staged.ranges + groups.first_thread()};
      CheckedBag bag = {{0, 0}, true};
      if (groups.rank() < own.count) bag = read_bag(bags, own.first + groups.rank());
      const bool is_unusual = !bag.is_good || bag.range.size() > long_bags.threshold;
      if (any_in_warp(is_unusual) && steps > 1) continue;
      if (is_unusual && cursor.tile == 0) set_aside(own.first, bag);

      cursor.steps_left -= steps;
      cursor.step += steps;
      if (cursor.step == steps_per_tile) cursor.step = 0, ++cursor.tile;
      sync_warp();
      staged.ranges[thread] = is_unusual ? Range{0, 0} : bag.range;
      if (thread % warp_width() == 0) staged.cursors[thread / warp_width()] = cursor;
      sync_warp();
      return true;
    }
  }

  // Checks the first ids of a group's `range`, each in one thread, and stages their rows. Rows past
  // the end of the range are absent. The whole warp must call it.
  DE_DEVICE void stage_rows(const BlockJob& job, Range range, const float* sample_weights) const {
    const uint32_t first = range.begin + job.groups.rank() * kInFlight;
    const int count = range.end - first;
    const Window<int64_t> found = read_ids(ids, first, [&](int i) { return i < count; });
    Window<float> weights;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      weights[i] = sample_weights && i < count ? load(sample_weights + first + i) : 1;
    }

    sync_warp();  // other lanes may still be reading the last rows
    StagedRows& staged = shared<StagedRows>();
    staged.windows[thread_index()].weights = weights;
    const Table table = job.table;
    const uint32_t padding = job.slice.padding;
    const bool is_last = count <= kInFlight || job.groups.rank() + 1 == job.groups.size();
    RowFlags flags = {is_last ? RowFlags::kLastWindow : 0};
    Window<const char*> rows;
    int first_rejected = kInFlight;
    DE_UNROLL
    for (int i = kInFlight - 1; i >= 0; --i) {
      const uint32_t row = table.row_of(found[i], padding);
      rows[i] = table.row(row < kElsewhere ? row : 0);
      if (row != kAbsent) flags.bytes |= RowFlags::kCounted << 8 * i;
      if (row < kElsewhere) flags.bytes |= RowFlags::kHeld << 8 * i;
      if (table.is_beyond(found[i])) first_rejected = i;
    }
    staged.windows[thread_index()].rows = rows;
    staged.flags[thread_index()] = flags;
    if (first_rejected < smaller(count, kInFlight)) {
      const uint32_t position = first + first_rejected;
      // Any other id that `find_rows` gives is in the table, so none hides behind such a one.
      if (const int64_t id = read(ids, position); table.rejects(id, padding)) {
        faults.record({Fault::kBadId, job.slice.feature, position, id, table.id_limit});
      }
    }
    sync_warp();
  }

  DE_DEVICE BlockJob block_job(int32_t slice, uint32_t block, uint32_t of_blocks) const {
    const SliceJob job = jobs[slice];
    return {job, Groups::for_row(job.vectors), block, of_blocks};
  }

  DE_DEVICE uint32_t work_of(const SliceJob& job) const {
    const float count = job.slice.bags;
    const float begin = static_cast<uint32_t>(read_offset(bags, job.slice.first_bag));
    const float end =
        static_cast<uint32_t>(read_offset(bags, job.slice.first_bag + job.slice.bags));
    const float rows = smaller(count + fabsf(end - begin), count * kMostWorkPerBag);
    return 1 + static_cast<uint32_t>(rows * job.vectors * work_scale);
  }

  // Lists a long bag, or reports a bad one.
  DE_DEVICE void set_aside(int32_t number, const CheckedBag& bag) const {
    if (bag.is_good) return long_bags.add(number, bag.range);
    report_bad_bag(bags, number, faults);
  }
};

// Needs at least one slice.
BagWalk plan_bag_walk(const Lookup& lookup, FaultRecorder faults, Context& context);

int32_t widest_in_use(const Lookup& lookup);

}  // namespace dense_emb::gpu
