// A stable radix sort in two stages, both parallel within one table. The ids are partitioned into
// buckets, which are ranges of one table's rows; then each bucket is sorted on its own.
#include "cpu/backward/sorted_ids.h"

#include <algorithm>
#include <utility>

#include "cpu/common/arrays.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kIdsPerBucket = 2048;
constexpr int64_t kMaxBucketsPerTable = 256;
constexpr int32_t kMaxIdsOnStack = 4 * kIdsPerBucket;
constexpr int kMaxDigitBits = 11;

// A table's row r falls in bucket `first + (r >> shift)`.
struct TableBuckets {
  int64_t first;
  int64_t count;
  int shift;
};

struct Bucket {
  int32_t begin = 0;
  int32_t end = 0;
  int shift = 0;
};

std::vector<TableBuckets> choose_buckets(const Lookup& lookup, const int32_t* offsets) {
  std::vector<int64_t> ids(lookup.tables.size());
  for (const Slice& slice : lookup.slices) {
    ids[slice.table] += offsets[slice.first_bag + slice.bags] - offsets[slice.first_bag];
  }
  std::vector<TableBuckets> buckets;
  int64_t first = 0;
  for (size_t t = 0; t < ids.size(); ++t) {
    const int64_t rows = std::max<int64_t>(lookup.tables[t].rows, 1);
    const int64_t wanted = std::clamp<int64_t>(ids[t] / kIdsPerBucket, 1, kMaxBucketsPerTable);
    const int shift = bits_to_hold(ceil_div(rows, wanted) - 1);
    buckets.push_back({first, ((rows - 1) >> shift) + 1, shift});
    first += buckets.back().count;
  }
  return buckets;
}

// Sorts by the low `bits` bits of the row. The counts of all passes are made together.
template <int kPasses>
void sort_by_digits(Entry* entries, Entry* scratch, int32_t count, int bits) {
  const int digit_bits = static_cast<int>(ceil_div(bits, kPasses));
  const uint32_t mask = (1u << digit_bits) - 1;
  int32_t cursors[kPasses][1 << kMaxDigitBits];
  for (int32_t* counts : cursors) std::fill_n(counts, mask + 1, 0);
  for (int32_t i = 0; i < count; ++i) {
    const uint32_t row = entries[i].row;
    for (int pass = 0; pass < kPasses; ++pass) ++cursors[pass][row >> pass * digit_bits & mask];
  }
  int32_t starts[kPasses] = {};
  for (uint32_t digit = 0; digit <= mask; ++digit) {
    for (int pass = 0; pass < kPasses; ++pass) {
      starts[pass] += std::exchange(cursors[pass][digit], starts[pass]);
    }
  }
  Entry* from = entries;
  Entry* to = scratch;
  for (int pass = 0; pass < kPasses; ++pass, std::swap(from, to)) {
    for (int32_t i = 0; i < count; ++i) {
      const Entry entry = from[i];
      to[cursors[pass][entry.row >> pass * digit_bits & mask]++] = entry;
    }
  }
  if (from != entries) std::copy_n(from, count, entries);
}

void sort_bucket(Entry* entries, Entry* scratch, int32_t count, int bits) {
  if (count < 2 || bits == 0) return;
  Entry on_stack[kMaxIdsOnStack];  // still in the cache from the last bucket, as `scratch` is not
  const auto sort = bits <= kMaxDigitBits       ? sort_by_digits<1>
                    : bits <= 2 * kMaxDigitBits ? sort_by_digits<2>
                                                : sort_by_digits<3>;
  sort(entries, count <= kMaxIdsOnStack ? on_stack : scratch, count, bits);
}

class Sorter {
 public:
  Sorter(const Lookup& lookup, const BagPlan& plan, Context& context)
      : lookup_(lookup),
        offsets_(plan.offsets),
        context_(context),
        table_buckets_(choose_buckets(lookup, plan.offsets)),
        rows_(context.workspace<uint32_t>(lookup.bags.id_count)),
        entries_(context.workspace<Entry>(lookup.bags.id_count)),
        bags_(context.workspace<BagSource>(lookup.bags.count)) {
    // Neighbouring tasks of one slice are joined, since each needs a counter for every bucket.
    for (const BagTask& task : plan.tasks) {
      if (table_of(task).rows == 0) continue;
      if (!tasks_.empty() && tasks_.back().slice == task.slice &&
          offsets_[task.first_bag] - offsets_[tasks_.back().first_bag] < 4 * kIdsPerBucket) {
        tasks_.back().end_bag = task.end_bag;
      } else {
        tasks_.push_back(task);
        first_cursor_.push_back(cursors_.size());
        cursors_.resize(cursors_.size() + buckets_of(task).count);
      }
    }
  }

  SortedIds sort() {
    const int64_t cost = kStepCost * (int64_t{lookup_.bags.id_count} + lookup_.bags.count);
    run_tasks(tasks_.size(), cost, context_, [&](int64_t task) { count(task); });
    const std::vector<Bucket> buckets = place_buckets();
    const bool needs_positions = lookup_.sample_weights || lookup_.max_indices;
    run_tasks(tasks_.size(), cost, context_, [&](int64_t task) {
      needs_positions ? partition<true>(task) : partition<false>(task);
    });
    Entry* scratch = context_.workspace<Entry>(lookup_.bags.id_count);
    run_tasks(buckets.size(), cost, context_, [&](int64_t number) {
      const auto [begin, end, shift] = buckets[number];
      sort_bucket(entries_ + begin, scratch + begin, end - begin, shift);
    });

    std::vector<int64_t> table_begin;
    for (const TableBuckets& table : table_buckets_) {
      table_begin.push_back(buckets[table.first].begin);
    }
    table_begin.push_back(buckets.back().end);
    return {entries_, table_begin, bags_,
            needs_positions ? reinterpret_cast<int32_t*>(rows_) : nullptr};
  }

 private:
  const Table& table_of(const BagTask& task) const {
    return lookup_.tables[lookup_.slices[task.slice].table];
  }
  const TableBuckets& buckets_of(const BagTask& task) const {
    return table_buckets_[lookup_.slices[task.slice].table];
  }

  // Finds each id's row and each bag's scale, and counts the task's ids in each bucket.
  void count(int64_t number) {
    const BagTask task = tasks_[number];
    const Slice slice = lookup_.slices[task.slice];
    const Table table = table_of(task);
    const TableBuckets buckets = buckets_of(task);
    const IndexArray ids = lookup_.ids;
    int32_t counts[kMaxBucketsPerTable] = {};
    bool any_absent = false;
    for (int32_t i = offsets_[task.first_bag], end = offsets_[task.end_bag]; i < end; ++i) {
      const uint32_t row = rows_[i] = table.row_of(read(ids, i), slice.padding);
      if (row < table.rows) {
        ++counts[uint64_t{row} >> buckets.shift];
      } else {
        any_absent = true;
      }
    }
    std::copy_n(counts, buckets.count, &cursors_[first_cursor_[number]]);

    for (int32_t bag = task.first_bag; bag < task.end_bag; ++bag) {
      int64_t length = 1;
      if (slice.mode == Mode::kMean) {
        length = offsets_[bag + 1] - offsets_[bag];
        if (any_absent)
          length -= std::count(rows_ + offsets_[bag], rows_ + offsets_[bag + 1], kAbsent);
      }
      bags_[bag] = {task.slice, 1 / static_cast<float>(std::max<int64_t>(length, 1))};
    }
  }

  // Lays the buckets end to end, and turns each task's counts into its places in them.
  std::vector<Bucket> place_buckets() {
    std::vector<Bucket> buckets;
    for (const TableBuckets& table : table_buckets_) {
      buckets.resize(buckets.size() + table.count, {0, 0, table.shift});
    }
    const auto for_cursors = [&](const auto& body) {
      for (size_t task = 0; task < tasks_.size(); ++task) {
        const TableBuckets& table = buckets_of(tasks_[task]);
        for (int64_t b = 0; b < table.count; ++b) {
          body(cursors_[first_cursor_[task] + b], buckets[table.first + b]);
        }
      }
    };
    for_cursors([](int32_t count, Bucket& bucket) { bucket.end += count; });
    int32_t start = 0;
    for (Bucket& bucket : buckets) {
      bucket.begin = start;
      start += std::exchange(bucket.end, start);
    }
    for_cursors([](int32_t& cursor, Bucket& bucket) {
      const int32_t count = std::exchange(cursor, bucket.end);
      bucket.end += count;
    });
    return buckets;
  }

  // With kNeedsPositions, each id's bag takes the place of its row in `rows_`.
  template <bool kNeedsPositions>
  void partition(int64_t number) {
    const BagTask task = tasks_[number];
    const TableBuckets buckets = buckets_of(task);
    int32_t cursors[kMaxBucketsPerTable];
    std::copy_n(&cursors_[first_cursor_[number]], buckets.count, cursors);
    uint32_t* const rows = rows_;
    Entry* const entries = entries_;
    for (int32_t bag = task.first_bag, i = offsets_[bag]; bag < task.end_bag; ++bag) {
      for (const int32_t end = offsets_[bag + 1]; i < end; ++i) {
        const uint32_t row = rows[i];
        if (row >= kElsewhere) continue;
        entries[cursors[uint64_t{row} >> buckets.shift]++] = {row, kNeedsPositions ? i : bag};
        if (kNeedsPositions) rows[i] = bag;
      }
    }
  }

  const Lookup& lookup_;
  const int32_t* const offsets_;
  Context& context_;
  const std::vector<TableBuckets> table_buckets_;
  uint32_t* const rows_;  // by position
  Entry* const entries_;
  BagSource* const bags_;
  std::vector<BagTask> tasks_;
  std::vector<size_t> first_cursor_;  // by task
  std::vector<int32_t> cursors_;      // by task, then by bucket of its table
};

}  // namespace

SortedIds sort_ids(const Lookup& lookup, const BagPlan& plan, Context& context) {
  return Sorter(lookup, plan, context).sort();
}

}  // namespace dense_emb::cpu
