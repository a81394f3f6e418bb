#include "cpu/backward/row_tasks.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/backward/in_blocks.h"

namespace dense_emb::cpu {
namespace {

// Of all threads together. Beyond this they have fewer slots or, for huge rows, are fewer.
constexpr int64_t kMostBufferBytes = 16 << 20;
constexpr int64_t kMostSlotBytes = 256 << 10;  // of one thread

constexpr int64_t kMostPieceBytes = 8 << 20;  // of all crowded buckets together

static_assert(GroupingArrays::kSpareEntries >= IdBuckets::kSpareEntries);

// Both of these list the groups, and turn each slot's number of ids into the place of its first.
// Here the cursors will have reached the ends once the payloads are placed.
RowGroups order_by_row(const GroupingArrays arrays, int32_t slots) {
  for (int32_t slot = 0, start = 0; slot < slots; ++slot) {
    start += std::exchange(arrays.cursors[slot], start);
  }
  return {arrays.rows, arrays.cursors, arrays.grouped_payloads, slots, 0};
}

// The rows with one id need no sum, and no branch that cannot be predicted, once they are apart:
//
//   rows      2 4 7 9   becomes   rows      4 9 | 2 7
//   cursors   2 1 3 1             ends      1 2 | 4 7
//                                 cursors   2 0 4 1
RowGroups order_singles_first(const GroupingArrays arrays, int32_t slots) {
  const int32_t singles = std::count(arrays.cursors, arrays.cursors + slots, 1);
  int32_t single = 0, other = singles, start = singles;
  const auto place = [&](uint32_t size) {
    const int32_t is_single = -(size == 1);
    const int32_t group = other ^ ((other ^ single) & is_single);
    single -= is_single;
    other += 1 + is_single;
    return group;
  };
  in_blocks(
      slots, [&](int64_t slot) { return place(arrays.cursors[slot]); },
      [&](int64_t slot, int32_t group) {
        const int32_t size = arrays.cursors[slot], is_single = -(size == 1);
        const int32_t begin = start ^ ((start ^ group) & is_single);
        arrays.id_rows[group] = arrays.rows[slot];
        arrays.ends[group] = begin + size;
        arrays.cursors[slot] = begin;
        start += size & ~is_single;
      });
  return {arrays.id_rows, arrays.ends, arrays.grouped_payloads, slots, singles};
}

bool is_long(const RowGroups& groups, int32_t group) {
  return groups.ends[group] - groups.begin_of(group) > kPieceRows;
}

// Where the piece that starts at term `begin` is kept. Among kPieceRows neighbouring terms, at most
// one row's first piece starts, and one later piece.
float* sums_of_piece(const RowGroups& groups, int32_t group, int64_t begin, int64_t width) {
  return groups.piece_sums + (begin / kPieceRows * 2 + (begin == groups.begin_of(group))) * width;
}

}  // namespace

RowTasks::RowTasks(const Lookup& lookup, const int32_t* offsets, Use use, Context& context)
    : lookup_(lookup),
      use_(use),
      context_(context),
      ids_(lookup, offsets, use, context),
      claims_(buckets().size()) {
  int64_t cost = 0, slot_floats = 0;
  first_tasks_.reserve(buckets().size() + 1);
  first_tasks_.push_back(0);
  for (const Bucket& bucket : buckets()) {
    const Table& table = lookup.tables[bucket.table];
    cost += bucket.id_count * cost_of_an_id(lookup_, bucket.table);
    if (use == Use::kDense) cost += (bucket.end_row - bucket.first_row) * table.row_stride;
    const int64_t tasks = std::max<int64_t>(ceil_div(bucket.id_count, ids_per_task(bucket)), 1);
    first_tasks_.push_back(first_tasks_.back() + tasks);
    // A long row needs room for its total and for one piece.
    const int64_t rows = std::max(rows_at_once(table.width), 2);
    buffer_floats_ = std::max(buffer_floats_, rows * buffer_stride(table.width));
    if (table.width <= kWidestInSlots) {
      slot_floats = std::max(slot_floats, bucket.id_count * slot_stride(table.width));
    }
  }
  if (buckets().empty()) return;
  choose_leaders(cost);
  const int64_t most_slot_floats =
      std::min(kMostSlotBytes, kMostBufferBytes / threads_) / sizeof(float);
  buffer_floats_ = std::max(buffer_floats_, buffer_stride(std::min(slot_floats, most_slot_floats)));
  allocate_scratch();
}

int64_t RowTasks::ids_per_task(const Bucket& bucket) const {
  return ceil_div(kTaskCost, cost_of_an_id(lookup_, bucket.table));
}

// A bucket is crowded if it has more than half a thread's share of the tasks, as the first one has
// where ids are numbered by their frequency.
void RowTasks::choose_leaders(int64_t cost) {
  const int64_t count = buckets().size(), tasks = first_tasks_.back();
  const int64_t most_buffers = kMostBufferBytes / (buffer_floats_ * sizeof(float));
  threads_ = std::min({threads_for(tasks, cost), int64_t{context_.thread_count()},
                       std::max<int64_t>(most_buffers, 1)});
  const auto is_crowded = [&](int64_t bucket) {
    return threads_ > 1 && parts_of(bucket) > 2 && 2 * parts_of(bucket) * threads_ > tasks;
  };
  leaders_.resize(count);
  std::iota(leaders_.begin(), leaders_.end(), 0);
  const auto others = std::partition(leaders_.begin(), leaders_.end(), is_crowded);
  const auto end = others + std::min<int64_t>(threads_, leaders_.end() - others);
  std::partial_sort(others, end, leaders_.end(), [&](int64_t a, int64_t b) {
    return buckets()[a].id_count > buckets()[b].id_count;
  });
  crowded_.resize(others - leaders_.begin());
  leaders_.erase(end, leaders_.end());
}

void RowTasks::allocate_scratch() {
  int64_t entries = 0;
  first_entries_.reserve(leaders_.size());
  for (const int64_t bucket : leaders_) {
    first_entries_.push_back(entries);
    entries += int64_t{buckets()[bucket].id_count} + GroupingArrays::kSpareEntries;
  }
  arrays_ = {context_.workspace<uint32_t>(entries), context_.workspace<int32_t>(entries),
             context_.workspace<uint64_t>(entries), context_.workspace<uint32_t>(entries),
             context_.workspace<uint32_t>(entries), context_.workspace<int32_t>(entries),
             context_.workspace<int32_t>(entries),  nullptr};
  piece_sums_.resize(crowded_.size());
  for (int64_t leader = 0, room = kMostPieceBytes / sizeof(float);
       leader < static_cast<int64_t>(crowded_.size()); ++leader) {
    const Bucket& bucket = buckets()[leaders_[leader]];
    const int64_t floats =
        2 * ceil_div(bucket.id_count, kPieceRows) * lookup_.tables[bucket.table].width;
    if (floats > room || ids_.table(bucket.table).uses_max) continue;
    piece_sums_[leader] = context_.workspace<float>(floats);
    room -= floats;
  }
  // Aligned, since a load cannot take its value from a store that crossed a cache line.
  char* const bytes =
      context_.workspace<char>(threads_ * buffer_floats_ * sizeof(float) + kCacheLine);
  buffers_ = reinterpret_cast<float*>(bytes + -reinterpret_cast<uintptr_t>(bytes) % kCacheLine);
}

// The grouped payloads take the place of the bitmap, once that has served. So an id takes 32 bytes
// here, and at most 12 in IdBuckets.
GroupingArrays RowTasks::arrays_of(int64_t leader) const {
  const int64_t first = first_entries_[leader];
  return {arrays_.id_rows + first, arrays_.payloads + first,
          arrays_.bitmap + first,  arrays_.slots + first,
          arrays_.rows + first,    arrays_.cursors + first,
          arrays_.ends + first,    reinterpret_cast<int32_t*>(arrays_.bitmap + first)};
}

// `body` gets the leader whose arrays it may use.
void RowTasks::for_buckets(FunctionRef<void(int64_t bucket, int64_t leader)> body) {
  if (buckets().empty()) return;
  claims_.reset();
  for (const int64_t bucket : leaders_) claims_.claim(bucket);
  std::atomic<int64_t> next = 0;
  const auto work = [&](int64_t thread) {
    for (int64_t leader; (leader = next++) < static_cast<int64_t>(leaders_.size());) {
      body(leaders_[leader], leader);
      if (leader < static_cast<int64_t>(crowded_.size())) continue;
      claims_.claim_all(thread, threads_, [&](int64_t bucket) { body(bucket, leader); });
    }
  };
  context_.run_on_threads(threads_, std::ref(work));
}

std::vector<int32_t> RowTasks::count_rows() {
  std::vector<int32_t> counts(buckets().size());
  for_buckets([&](int64_t number, int64_t leader) {
    const Bucket& bucket = buckets()[number];
    counts[number] = 1;
    if (bucket.end_row - bucket.first_row == 1) return;
    const GroupingArrays arrays = arrays_of(leader);
    const int32_t ids = ids_.read(bucket, arrays.id_rows, arrays.payloads);
    counts[number] = row_kernels().assign_slots(arrays, ids, bucket.first_row, bucket.end_row);
  });
  return counts;
}

// A long row is summed in pieces, which slots cannot do. Slots also give the rows in another order,
// which a norm would show.
bool RowTasks::fits_in_slots(int32_t table, const int32_t* uses, int32_t slots) const {
  const int64_t width = lookup_.tables[table].width;
  if (width > kWidestInSlots || ids_.table(table).uses_max || use_ == Use::kNorms) return false;
  int any_long = 0;
  for (int32_t slot = 0; slot < slots; ++slot) any_long |= uses[slot] > kPieceRows;
  return !any_long && slots * slot_stride(width) <= buffer_floats_;
}

void RowTasks::sum_in_slots(int32_t table, const GroupingArrays& arrays, int32_t ids, int32_t slots,
                            float* sums) const {
  RowWindow window;
  window.format = format_of_terms(table);
  std::fill_n(sums, slots * slot_stride(window.format.width), 0.0f);
  for (int32_t begin = 0, count; begin < ids; begin += count) {
    count = std::min(ids - begin, kPieceRows);
    list_terms(table, arrays.payloads + begin, count, ids - begin, window);
    row_kernels().add_to_slots(window, arrays.slots + begin, count, sums,
                               slot_stride(window.format.width));
  }
}

// With a `buffer`, narrow rows are summed at once, in the order of the ids.
RowGroups RowTasks::group(const Bucket& bucket, const GroupingArrays arrays, float* buffer) const {
  const auto with_spare_rows = [&](const RowGroups& groups) {
    std::fill_n(groups.rows + groups.count, GroupingArrays::kSpareEntries,
                groups.count > 0 ? groups.rows[groups.count - 1] : bucket.first_row);
    return groups;
  };
  const int32_t ids = ids_.read(bucket, arrays.id_rows, arrays.payloads);
  // The rows of a dense gradient come in order, and once each.
  uint32_t* const end = arrays.id_rows + ids;
  if (std::adjacent_find(arrays.id_rows, end, std::greater_equal<>()) == end) {
    std::iota(arrays.ends, arrays.ends + ids, 1);
    return with_spare_rows({arrays.id_rows, arrays.ends, arrays.payloads, ids, ids});
  }

  const int64_t rows = bucket.end_row - bucket.first_row;
  if (rows == 1) {
    arrays.ends[0] = ids;
    return with_spare_rows({arrays.id_rows, arrays.ends, arrays.payloads, 1, 0});
  }

  const int32_t slots = row_kernels().assign_slots(arrays, ids, bucket.first_row, bucket.end_row);
  const auto slot_of = [&](int64_t i) { return arrays.slots[i]; };
  std::fill_n(arrays.cursors, slots, 0);
  in_blocks(ids, slot_of, [&](int64_t, uint32_t slot) { ++arrays.cursors[slot]; });
  if (buffer && fits_in_slots(bucket.table, arrays.cursors, slots)) {
    sum_in_slots(bucket.table, arrays, ids, slots, buffer);
    std::iota(arrays.ends, arrays.ends + slots, 1);
    return with_spare_rows({arrays.rows, arrays.ends, nullptr, slots, slots, buffer});
  }

  // Where most rows are in use, one sweep over them is quicker than two.
  const bool by_row = use_ == Use::kDense || use_ == Use::kSparse || slots > rows / 2;
  const RowGroups groups = (by_row ? order_by_row : order_singles_first)(arrays, slots);
  in_blocks(
      ids, slot_of, [&](uint32_t slot) { return arrays.cursors[slot]++; },
      [&](int64_t i, uint32_t place) { arrays.grouped_payloads[place] = arrays.payloads[i]; });
  return with_spare_rows(groups);
}

// A group belongs to the part in which its last id lies.
RowTask RowTasks::make_task(int64_t number, const RowGroups& groups, int64_t part,
                            float* buffer) const {
  const Bucket& bucket = buckets()[number];
  const auto groups_before = [&](int64_t some_part) -> int32_t {
    const int32_t* const end = groups.ends + groups.count;
    return std::upper_bound(groups.ends, end, some_part * ids_per_task(bucket)) - groups.ends;
  };
  const auto row_after = [&](int32_t count) {
    return count > 0 ? groups.rows[count - 1] + 1 : bucket.first_row;
  };
  const int64_t task = first_tasks_[number] + part;
  const bool is_last = task + 1 == first_tasks_[number + 1];
  const int32_t first = part == 0 ? 0 : groups_before(part);
  const int32_t end = is_last ? groups.count : groups_before(part + 1);
  return {task,  number, bucket.table,     groups,
          first, end,    row_after(first), is_last ? bucket.end_row : row_after(end),
          buffer};
}

void RowTasks::for_crowded_tasks(FunctionRef<void(const RowTask& task)> body) {
  std::atomic<int64_t> next = 0;
  const auto work = [&](int64_t thread) {
    int64_t task = next++, skipped = 0;
    for (size_t leader = 0; leader < crowded_.size(); ++leader) {
      const int64_t bucket = leaders_[leader];
      for (; task - skipped < parts_of(bucket); task = next++) {
        body(make_task(bucket, crowded_[leader], task - skipped,
                       buffers_ + thread * buffer_floats_));
      }
      skipped += parts_of(bucket);
    }
  };
  context_.run_on_threads(threads_, std::ref(work));
}

void RowTasks::run(FunctionRef<void(const RowTask& task)> body) {
  const int64_t crowded = crowded_.size();
  std::atomic<bool> has_pieces = false;
  for_buckets([&](int64_t bucket, int64_t leader) {
    if (leader < crowded) {
      RowGroups& groups = crowded_[leader] = group(buckets()[bucket], arrays_of(leader), nullptr);
      int32_t other = groups.singles;
      while (other < groups.count && !is_long(groups, other)) ++other;
      if (other < groups.count && (groups.piece_sums = piece_sums_[leader])) has_pieces = true;
      return;
    }
    float* const buffer = buffers_ + (leader - crowded) * buffer_floats_;
    const RowGroups groups = group(buckets()[bucket], arrays_of(leader), buffer);
    for (int64_t part = 0; part < parts_of(bucket); ++part) {
      body(make_task(bucket, groups, part, buffer));
    }
  });
  if (has_pieces) for_crowded_tasks([&](const RowTask& task) { sum_pieces(task); });
  if (crowded > 0) for_crowded_tasks(body);
}

RowFormat RowTasks::format_of_terms(int32_t table) const {
  return {lookup_.tables[table].width, size_of(lookup_.pooled_dtype), lookup_.pooled_dtype};
}

// Lists the terms of `count` payloads. To be prefetched, more of the `left` follow them.
void RowTasks::list_terms(int32_t table, const int32_t* payloads, int32_t count, int32_t left,
                          RowWindow& window) const {
  const int32_t wanted = count + kPrefetchDistance, listed = std::min(wanted, left);
  if (const Slice* plain = ids_.table(table).plain_slice) {
    const Slice slice = *plain;
    for (int32_t i = 0; i < listed; ++i) window.terms[i] = slice.pooled_row(payloads[i]);
    std::fill_n(window.scales, count, 1.0f);
  } else {
    const Terms terms = ids_.terms();
    for (int32_t i = 0; i < listed; ++i) {
      const int32_t bag = terms.bag(payloads[i]);
      window.terms[i] = terms.slice(bag).pooled_row(bag);
      window.scales[i] = terms.scale(payloads[i], bag);
    }
  }
  std::fill(window.terms + listed, window.terms + wanted, window.terms[listed - 1]);
}

// With terms [begin, end) of the task's bucket.
void RowTasks::fill_window(const RowTask& task, int32_t begin, int32_t end,
                           RowWindow& window) const {
  const RowGroups& groups = task.groups;
  window.first_term = begin;
  if (!groups.slot_sums) {
    const int32_t left = groups.ends[groups.count - 1] - begin;
    return list_terms(task.table, groups.payloads + begin, end - begin, left, window);
  }
  const int64_t stride = slot_stride(window.format.width) * sizeof(float);
  const char* sums = reinterpret_cast<const char*>(groups.slot_sums) + begin * stride;
  for (int32_t i = 0; i < end - begin; ++i, sums += stride) window.terms[i] = sums;
  std::fill_n(window.terms + (end - begin), kPrefetchDistance, sums - stride);
  std::fill_n(window.scales, end - begin, 1.0f);
}

void RowTasks::sum_piece(const RowTask& task, int32_t group, int32_t begin, RowWindow& window,
                         float* sums) const {
  const int32_t count = std::min(task.groups.ends[group] - begin, kPieceRows);
  fill_window(task, begin, begin + count, window);
  const Segment segment = {reinterpret_cast<char*>(sums), 0, count, 1};
  row_kernels().sum(window.terms, window.scales, &segment, 1, window.format,
                    {DType::kFloat32, false, false});
}

// Sums the pieces that start among this task's share of the terms, whichever task has their row.
void RowTasks::sum_pieces(const RowTask& task) const {
  const RowGroups& groups = task.groups;
  if (!groups.piece_sums) return;
  RowWindow window;
  window.format = format_of_terms(task.table);
  const int64_t share = ids_per_task(buckets()[task.bucket]);
  const int64_t first = (task.number - first_task(task.bucket)) * share;
  for (int32_t group = task.first_group; group < std::min(task.end_group + 1, groups.count);
       ++group) {
    if (!is_long(groups, group)) continue;
    int64_t begin = groups.begin_of(group);
    if (begin < first) begin += ceil_div(first - begin, kPieceRows) * kPieceRows;
    for (; begin < std::min<int64_t>(first + share, groups.ends[group]); begin += kPieceRows) {
      sum_piece(task, group, begin, window,
                sums_of_piece(groups, group, begin, window.format.width));
    }
  }
}

void RowTasks::sum_long_row(const RowTask& task, int32_t group, RowWindow& window) const {
  const RowGroups& groups = task.groups;
  const int64_t width = window.format.width;
  float* const total = task.buffer;
  std::fill_n(total, width, 0.0f);
  for (int64_t begin = groups.begin_of(group); begin < groups.ends[group]; begin += kPieceRows) {
    float* const piece = groups.piece_sums ? sums_of_piece(groups, group, begin, width)
                                           : task.buffer + buffer_stride(width);
    if (!groups.piece_sums) sum_piece(task, group, begin, window, piece);
    for (int64_t column = 0; column < width; ++column) total[column] += piece[column];
  }
}

void RowTasks::sum_row_with_max(const RowTask& task, int32_t group, RowFormat format) const {
  const RowKernels& kernels = column_kernels(format.width);
  const Terms terms = ids_.terms();
  std::fill_n(task.buffer, format.width, 0.0f);
  for (int32_t i = task.groups.begin_of(group); i < task.groups.ends[group]; ++i) {
    const int32_t position = task.groups.payloads[i], bag = terms.bag(position);
    const Slice& slice = terms.slice(bag);
    const bool is_max = slice.mode == Mode::kMax;
    kernels.add_at_max(slice.pooled_row(bag), format, terms.scale(position, bag), position,
                       is_max ? lookup_.max_indices + slice.packed_row(bag) : nullptr, task.buffer);
  }
}

void RowTasks::sum_rows(const RowTask& task, FunctionRef<void(const RowWindow& window)> sum_window,
                        FunctionRef<void(const uint32_t* row)> take_row) const {
  const RowGroups& groups = task.groups;
  const IdBuckets::TableIds& table = ids_.table(task.table);
  RowWindow window;
  window.format = format_of_terms(task.table);
  if (groups.slot_sums) window.format = {window.format.width, sizeof(float), DType::kFloat32};
  const bool is_unscaled = groups.slot_sums || table.plain_slice;
  const int32_t ready = is_unscaled && window.format.dtype == DType::kFloat32 ? groups.singles : 0;
  for (int32_t first = task.first_group, end; first < task.end_group; first = end) {
    const int32_t begin = groups.begin_of(first);
    const int32_t last = first < ready ? std::min(ready, task.end_group) : task.end_group;
    end = std::upper_bound(groups.ends + first, groups.ends + last, int64_t{begin} + kPieceRows) -
          groups.ends;
    if (end > first && !table.uses_max) {
      fill_window(task, begin, groups.ends[end - 1], window);
      window.rows = groups.rows + first;
      window.ends = groups.ends + first;
      window.row_count = end - first;
      window.terms_are_sums = first < ready;
      sum_window(window);
      continue;
    }
    end = first + 1;
    if (table.uses_max) {
      sum_row_with_max(task, first, window.format);
    } else {
      sum_long_row(task, first, window);
    }
    take_row(groups.rows + first);
  }
}

}  // namespace dense_emb::cpu
