#include "cpu/backward/id_buckets.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/backward/in_blocks.h"
#include "cpu/common/arrays.h"

namespace dense_emb::cpu {
namespace {

// A table with more than two buckets' worth of ids, or of work, is split.
constexpr int64_t kIdsPerBucket = 8192;
constexpr int64_t kMostBucketCost = 8 * kTaskCost;
constexpr int64_t kBucketsPerThread = 4;

// A row's sum does not depend on the buckets, but a norm does, so its buckets ignore the threads.
constexpr int64_t kThreadsOfNorms = 16;

constexpr int64_t kMaxBucketsPerTable = 256;
constexpr int32_t kIdsPerChunk = 8192;

// Writes the row that each id names, and returns whether all of them are in `table`.
template <class Id>
bool find_rows(const Id* ids, int32_t count, const Table table, uint32_t padding, uint32_t* rows) {
  // Nothing compares 64 bits, so that every instruction set vectorises this.
  uint32_t outside = 0;
  for (int32_t i = 0; i < count; ++i) {
    const uint64_t id = ids[i];
    const uint32_t low = static_cast<uint32_t>(id), row = rows[i] = low - table.first_row;
    outside |= static_cast<uint32_t>(id >> 32) | (row >= table.rows) | (low == padding);
  }
  return outside == 0;
}

// Writes the bag of each position in [begin, end), which bags [first_bag, end_bag) hold.
void find_bags(const int32_t* offsets, int32_t first_bag, int32_t end_bag, int32_t begin,
               int32_t end, int32_t* bags) {
  if (have_one_id_each(offsets, first_bag, end_bag))
    return std::iota(bags, bags + (end - begin), first_bag);
  // Each bag writes past its end, which the next one mends, so that short bags need no branch.
  for (int32_t bag = first_bag, start = 0; bag < end_bag; ++bag) {
    const int32_t stop = std::min(offsets[bag + 1], end) - begin;
    int64_t i = start;
    do {
      std::fill_n(bags + i, IdBuckets::kSpareEntries, bag);
    } while ((i += IdBuckets::kSpareEntries) < stop);
    start = stop;
  }
}

}  // namespace

IdBuckets::IdBuckets(const Lookup& lookup, const int32_t* offsets, Use use, Context& context)
    : lookup_(lookup), offsets_(offsets), tables_(lookup.tables.size()) {
  describe_tables();
  terms_ = {lookup.slices.data(), lookup.sample_weights, nullptr, nullptr};
  if (std::any_of(tables_.begin(), tables_.end(),
                  [](const TableIds& table) { return table.id_count > 0 && !table.plain_slice; })) {
    terms_.bags = context.workspace<Terms::BagSource>(lookup.bags.count);
  }
  if (lookup.sample_weights || lookup.max_indices) {
    terms_.bag_of_position = context.workspace<int32_t>(lookup.bags.id_count);
  }
  cut_tables(use, context);
  run_tasks(chunks_.size(), chunks_.size() * kIdsPerChunk * kStepCost, context,
            [&](int64_t number) { partition(chunks_[number]); });
  list_buckets(use);
}

int32_t IdBuckets::begin_of(int32_t slice) const {
  return offsets_[lookup_.slices[slices_by_table_[slice]].first_bag];
}

int32_t IdBuckets::end_of(int32_t slice) const {
  const Slice& found = lookup_.slices[slices_by_table_[slice]];
  return offsets_[found.first_bag + found.bags];
}

void IdBuckets::describe_tables() {
  const bool has_positions = lookup_.sample_weights || lookup_.max_indices;
  for (const Slice& slice : lookup_.slices) {
    if (lookup_.tables[slice.table].rows == 0) continue;
    TableIds& table = tables_[slice.table];
    table.uses_max |= slice.mode == Mode::kMax;
    const bool is_plain = ++table.end_slice == 1 && slice.mode == Mode::kSum && !has_positions;
    table.plain_slice = is_plain ? &slice : nullptr;
    table.id_count += offsets_[slice.first_bag + slice.bags] - offsets_[slice.first_bag];
  }
  int32_t slices = 0;
  for (TableIds& table : tables_) {
    table.first_slice = slices;
    slices += std::exchange(table.end_slice, slices);
  }
  slices_by_table_.resize(slices);
  for (size_t s = 0; s < lookup_.slices.size(); ++s) {
    const int32_t table = lookup_.slices[s].table;
    if (lookup_.tables[table].rows > 0) slices_by_table_[tables_[table].end_slice++] = s;
  }
}

void IdBuckets::cut_tables(Use use, Context& context) {
  const auto cost_of = [&](int32_t t) {
    const int64_t zeroed =
        use == Use::kDense ? lookup_.tables[t].rows * lookup_.tables[t].row_stride : 0;
    return tables_[t].id_count * cost_of_an_id(lookup_, t) + zeroed;
  };
  int64_t cost = 0;
  for (size_t t = 0; t < tables_.size(); ++t) cost += cost_of(t);
  const int64_t threads = use == Use::kNorms ? kThreadsOfNorms : context.thread_count();
  const int64_t bucket_cost =
      std::clamp(cost / (kBucketsPerThread * threads), kTaskCost, kMostBucketCost);

  int32_t entries = 0;
  int64_t starts = 0;
  for (int32_t t = 0; t < static_cast<int32_t>(tables_.size()); ++t) {
    TableIds& table = tables_[t];
    const int64_t rows = lookup_.tables[t].rows;
    if (rows == 0) continue;
    const int64_t worth =
        std::max(ceil_div(table.id_count, kIdsPerBucket), ceil_div(cost_of(t), bucket_cost));
    const int64_t wanted = worth > 2 ? std::min(worth, kMaxBucketsPerTable) : 1;
    table.shift = bits_to_hold(ceil_div(rows, wanted) - 1);
    table.bucket_count = ((rows - 1) >> table.shift) + 1;
    // A sparse gradient's ids are read twice, so from a copy that no other thread can change.
    if (table.bucket_count == 1 && use != Use::kSparse) continue;

    table.first_chunk = chunks_.size();
    int32_t slice = table.first_slice;
    for (int64_t first = 0, skipped = 0; first < table.id_count; first += kIdsPerChunk) {
      while (first - skipped >= end_of(slice) - begin_of(slice)) {
        skipped += end_of(slice) - begin_of(slice);
        ++slice;
      }
      const int32_t position = begin_of(slice) + (first - skipped);
      const int32_t count = std::min<int64_t>(table.id_count - first, kIdsPerChunk);
      chunks_.push_back({t, slice, position, count, entries, starts});
      entries += count;
      starts += table.bucket_count + 1;
    }
    table.end_chunk = chunks_.size();
  }
  if (chunks_.empty()) return;
  entries_ = context.workspace<Entry>(entries);
  starts_ = context.workspace<uint16_t>(starts);
}

// A stable counting sort by bucket. With a shift of 2, so four rows to a bucket:
//
//   rows      9 2 5 1 9
//   entries   2 1 5 9 9
//   starts    0   2 3   5
void IdBuckets::partition(const Chunk& chunk) {
  uint32_t rows[kIdsPerChunk];
  int32_t payloads[kIdsPerChunk + kSpareEntries];
  const int32_t count = read_chunk(chunk, rows, payloads);
  const int shift = tables_[chunk.table].shift;
  const int32_t buckets = tables_[chunk.table].bucket_count;
  Entry* const entries = entries_ + chunk.first_entry;
  uint16_t* const starts = starts_ + chunk.first_start;
  starts[buckets] = count;

  if (buckets == 1 || std::is_sorted(rows, rows + count)) {
    for (int32_t i = 0; i < count; ++i) entries[i] = {rows[i], payloads[i]};
    for (int32_t b = 0; b < buckets; ++b) {
      starts[b] = std::lower_bound(rows, rows + count, static_cast<uint64_t>(b) << shift) - rows;
    }
    return;
  }
  int32_t cursors[kMaxBucketsPerTable] = {};
  const auto bucket_of = [&](int64_t i) { return rows[i] >> shift; };
  in_blocks(count, bucket_of, [&](int64_t, uint32_t bucket) { ++cursors[bucket]; });
  for (int32_t b = 0, start = 0; b < buckets; ++b) {
    starts[b] = start;
    start += std::exchange(cursors[b], start);
  }
  in_blocks(
      count, bucket_of, [&](uint32_t bucket) { return cursors[bucket]++; },
      [&](int64_t i, uint32_t place) { entries[place] = {rows[i], payloads[i]}; });
}

void IdBuckets::list_buckets(Use use) {
  buckets_.reserve(tables_.size());
  for (int32_t t = 0; t < static_cast<int32_t>(tables_.size()); ++t) {
    const TableIds& table = tables_[t];
    int32_t counts[kMaxBucketsPerTable];
    std::fill_n(counts, table.bucket_count,
                table.first_chunk < table.end_chunk ? 0 : table.id_count);
    for (int32_t c = table.first_chunk; c < table.end_chunk; ++c) {
      const uint16_t* starts = starts_ + chunks_[c].first_start;
      for (int32_t b = 0; b < table.bucket_count; ++b) counts[b] += starts[b + 1] - starts[b];
    }
    for (int64_t b = 0; b < table.bucket_count; ++b) {
      if (counts[b] == 0 && use != Use::kDense) continue;
      const int64_t end_row = std::min<int64_t>((b + 1) << table.shift, lookup_.tables[t].rows);
      buckets_.push_back(
          {t, static_cast<uint32_t>(b << table.shift), static_cast<uint32_t>(end_row), counts[b]});
    }
  }
}

int32_t IdBuckets::read(const Bucket& bucket, uint32_t* rows, int32_t* payloads) const {
  if (bucket.id_count == 0) return 0;
  const TableIds& table = tables_[bucket.table];
  if (table.first_chunk == table.end_chunk) {
    const Chunk all = {bucket.table, table.first_slice, begin_of(table.first_slice),
                       table.id_count};
    return read_chunk(all, rows, payloads);
  }
  const int64_t number = uint64_t{bucket.first_row} >> table.shift;
  int32_t count = 0;
  for (int32_t c = table.first_chunk; c < table.end_chunk; ++c) {
    const uint16_t* starts = starts_ + chunks_[c].first_start + number;
    const Entry* entries = entries_ + chunks_[c].first_entry + starts[0];
    const int32_t size = starts[1] - starts[0];
    for (int32_t i = 0; i < size; ++i) {
      rows[count + i] = entries[i].row;
      payloads[count + i] = entries[i].payload;
    }
    count += size;
  }
  return count;
}

int32_t IdBuckets::read_chunk(const Chunk& chunk, uint32_t* rows, int32_t* payloads) const {
  int32_t count = 0;
  for (int32_t slice = chunk.slice, left = chunk.id_count; left > 0; ++slice) {
    const int32_t begin = slice == chunk.slice ? chunk.position : begin_of(slice);
    const int32_t size = std::min(left, end_of(slice) - begin);
    if (size == 0) continue;
    count +=
        read_slice(slices_by_table_[slice], begin, begin + size, rows + count, payloads + count);
    left -= size;
  }
  return count;
}

// Takes positions [begin, end), and leaves out the ids that name no row here. It also tells
// `terms_` of the bags that start there. With padding id 0:
//
//   ids        7 0 | 3 | | 0 7
//   rows       7     3       7
//   payloads   0     1       3
int32_t IdBuckets::read_slice(int32_t number, int32_t begin, int32_t end, uint32_t* rows,
                              int32_t* payloads) const {
  const Slice slice = lookup_.slices[number];
  const Table table = lookup_.tables[slice.table];
  const int32_t* const offsets = offsets_;
  const int32_t count = end - begin;
  const auto row_at = [&, ids = lookup_.ids](int32_t position) {
    return table.row_of(cpu::read(ids, position), slice.padding);
  };
  const bool all_here = with_elements(lookup_.ids, [&](auto* ids) {
    return find_rows(ids + begin, count, table, slice.padding, rows);
  });

  const int32_t* const last = offsets + slice.first_bag + slice.bags;
  const int32_t first_bag = std::upper_bound(offsets + slice.first_bag, last, begin) - offsets - 1;
  const int32_t end_bag = std::lower_bound(offsets + first_bag, last, end) - offsets;
  find_bags(offsets, first_bag, end_bag, begin, end, payloads);

  if (!tables_[slice.table].plain_slice) {
    for (int32_t bag = first_bag + (offsets[first_bag] < begin); bag < end_bag; ++bag) {
      int32_t length = slice.mode == Mode::kMean ? offsets[bag + 1] - offsets[bag] : 1;
      if (slice.mode == Mode::kMean && (!all_here || offsets[bag + 1] > end)) {
        for (int32_t i = offsets[bag]; i < offsets[bag + 1]; ++i) length -= row_at(i) == kAbsent;
      }
      terms_.bags[bag] = {number, 1 / static_cast<float>(std::max(length, 1))};
    }
  }
  if (terms_.bag_of_position) {
    std::copy_n(payloads, count, terms_.bag_of_position + begin);
    std::iota(payloads, payloads + count, begin);
  }
  if (all_here) return count;

  int32_t kept = 0;
  for (int32_t i = 0; i < count; ++i) {
    const uint32_t row = rows[kept] = row_at(begin + i);
    payloads[kept] = payloads[i];
    kept += row < table.rows;
  }
  return kept;
}

}  // namespace dense_emb::cpu
