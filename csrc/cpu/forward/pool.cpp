// The forward. A task is a range of one slice's bags.
#include <algorithm>
#include <mutex>

#include "cpu/backend.h"
#include "cpu/common/arrays.h"
#include "cpu/common/one_id_bags.h"
#include "cpu/common/tasks.h"
#include "cpu/forward/long_bags.h"
#include "cpu/forward/row_summer.h"

namespace dense_emb::cpu {
namespace {

float divisor_for(Mode mode, int32_t count) {
  return mode == Mode::kMean ? static_cast<float>(std::max(count, 1)) : 1;
}

RowFormat format_of(const Lookup& lookup, const Table& table) {
  return {table.width, table.column_stride, lookup.table_dtype, lookup.encoding};
}

Destination destination_of(const Lookup& lookup, const Slice& slice) {
  const Slice& last = lookup.slices.back();
  const int64_t elements = last.packed_row(last.first_bag + last.bags);
  return {lookup.pooled_dtype, slice.mode == Mode::kMean,
          elements * size_of(lookup.pooled_dtype) > kBypassCacheBytes};
}

// A task that reads each row this often has the table in its cache, and prefetches only slow it.
constexpr int64_t kReadsOfCachedRow = 8;

// Narrow rows take little time each, so they are prefetched further ahead.
int32_t prefetch_distance(int64_t row_bytes) {
  return static_cast<int32_t>(std::clamp<int64_t>((6 << 10) / row_bytes, 20, 64));
}

// The general loop: long bags, other shards' ids and bad ids. Same bits as the fast kernel.
Fault sum_any_bags(const Lookup& lookup, const int32_t* offsets, const BagTask& task) {
  const Slice slice = lookup.slices[task.slice];
  const Table table = lookup.tables[slice.table];
  const IndexArray ids = lookup.ids;
  const float* weights = lookup.sample_weights;
  RowSummer summer(format_of(lookup, table), destination_of(lookup, slice));
  for (int32_t bag = task.first_bag; bag < task.end_bag; ++bag) {
    const int32_t begin = offsets[bag], end = offsets[bag + 1];
    int32_t count = end - begin;
    for (int32_t position = begin; position < end; ++position) {
      const int64_t id = read(ids, position);
      const uint32_t row = table.row_of(id, slice.padding);
      if (row < table.rows) {
        summer.add(table.row(row), sample_weight(weights, position));
      } else if (table.rejects(id, slice.padding)) {
        return {Fault::kBadId, slice.feature, position, id, table.id_limit};
      } else if (row == kAbsent) {
        --count;
      }
    }
    summer.finish(slice.pooled_row(bag), divisor_for(slice.mode, count));
  }
  summer.flush();
  return {};
}

// Runs the fast kernel, and `sum_any_bags` for each bag that it stops at.
Fault sum_unsharded_bags(const Lookup& lookup, const int32_t* offsets, const BagTask& task,
                         int32_t distance) {
  const Slice& slice = lookup.slices[task.slice];
  const Table& table = lookup.tables[slice.table];
  const bool one_id_each =
      lookup.bags.implied_length == 1 || have_one_id_each(offsets, task.first_bag, task.end_bag);
  for (int32_t bag = task.first_bag; bag < task.end_bag; ++bag) {
    bag += row_kernels().sum_bags(
        {table.data, table.row_stride, table.rows, slice.padding, lookup.ids, lookup.sample_weights,
         offsets + bag, task.end_bag - bag, one_id_each, distance, slice.pooled_row(bag),
         slice.pooled_stride, destination_of(lookup, slice)},
        format_of(lookup, table));
    if (bag == task.end_bag) break;
    if (const Fault fault = sum_any_bags(lookup, offsets, {task.slice, bag, bag + 1})) return fault;
  }
  return {};
}

Fault sum_bags(const Lookup& lookup, const int32_t* offsets, const BagTask& task) {
  const Table& table = lookup.tables[lookup.slices[task.slice].table];
  if (table.rows == 0 || table.rows != table.id_limit) return sum_any_bags(lookup, offsets, task);
  if (offsets[task.end_bag] - offsets[task.first_bag] >= kReadsOfCachedRow * table.rows) {
    return sum_unsharded_bags(lookup, offsets, task, 0);
  }
  const int32_t distance = prefetch_distance(row_bytes(format_of(lookup, table)));
  // The last bags of a call have too few ids after them to look that far ahead.
  int32_t split = task.end_bag;
  while (split > task.first_bag && offsets[split] > offsets[lookup.bags.count] - distance) --split;
  const Fault fault =
      sum_unsharded_bags(lookup, offsets, {task.slice, task.first_bag, split}, distance);
  return fault ? fault : sum_unsharded_bags(lookup, offsets, {task.slice, split, task.end_bag}, 0);
}

Fault sum_piece(const Lookup& lookup, const LongBags::Piece& piece) {
  const Slice& slice = lookup.slices[piece.slice];
  const Table& table = lookup.tables[slice.table];
  const RowFormat format = format_of(lookup, table);
  const int32_t distance =
      std::min(prefetch_distance(row_bytes(format)), lookup.bags.id_count - piece.offsets[1]);
  const BagRun run = {table.data,
                      table.row_stride,
                      table.rows,
                      kAbsent,
                      lookup.ids,
                      lookup.sample_weights,
                      piece.offsets,
                      1,
                      false,
                      distance,
                      reinterpret_cast<char*>(piece.sums),
                      0,
                      {DType::kFloat32, false, false}};
  if (row_kernels().sum_bags(run, format) == 1) return {};
  int32_t position = piece.offsets[0];
  while (position < piece.offsets[1] - 1 && !table.is_beyond(read(lookup.ids, position)))
    ++position;
  return {Fault::kBadId, slice.feature, position, read(lookup.ids, position), table.id_limit};
}

void clear_max_indices(const Lookup& lookup, const BagTask& task) {
  const Slice& slice = lookup.slices[task.slice];
  for (int32_t bag = task.first_bag; bag < task.end_bag; ++bag) {
    std::fill_n(lookup.max_indices + slice.packed_row(bag), lookup.tables[slice.table].width,
                kNoMaxIndex);
  }
}

Fault max_bags(const Lookup& lookup, const int32_t* offsets, const BagTask& task) {
  const Slice& slice = lookup.slices[task.slice];
  const Table& table = lookup.tables[slice.table];
  const RowKernels& kernels = column_kernels(table.width);
  const RowFormat format = format_of(lookup, table);
  const int element_size = format.encoding == Encoding::kPlain ? size_of(format.dtype) : 1;
  const int64_t elements = row_bytes(format) / element_size;
  const auto prefetch_row = [&](int64_t position) {
    if (position >= offsets[task.end_bag]) return;
    const uint32_t row = table.row_of(read(lookup.ids, position), slice.padding);
    if (row >= table.rows) return;
    for (int64_t column = 0; column < elements; column += kCacheLine / element_size) {
      __builtin_prefetch(table.row(row) + column * table.column_stride);
    }
    asm volatile("");  // or GCC drops the calls of a lambda that only prefetches
  };
  std::vector<float> best(table.width);
  for (int32_t bag = task.first_bag; bag < task.end_bag; ++bag) {
    int32_t* max_indices = lookup.max_indices + slice.packed_row(bag);
    std::fill(best.begin(), best.end(), 0.0f);
    for (int32_t position = offsets[bag]; position < offsets[bag + 1]; ++position) {
      prefetch_row(int64_t{position} + kPrefetchDistance);
      const int64_t id = read(lookup.ids, position);
      if (table.rejects(id, slice.padding))
        return {Fault::kBadId, slice.feature, position, id, table.id_limit};
      const uint32_t row = table.row_of(id, slice.padding);
      if (row < table.rows) {
        kernels.update_max(table.row(row), format, position, best.data(), max_indices);
      }
    }
    kernels.store(best.data(), table.width, slice.pooled_row(bag), lookup.pooled_dtype);
  }
  return {};
}

Fault pool_bags(const Lookup& lookup, const int32_t* offsets, const BagTask& task) {
  if (lookup.max_indices) clear_max_indices(lookup, task);
  return (lookup.slices[task.slice].mode == Mode::kMax ? max_bags : sum_bags)(lookup, offsets,
                                                                              task);
}

}  // namespace

Fault CpuBackend::pool(const Lookup& lookup, bool /*record_faults*/, Context& context) {
  if (lookup.has_unpooled_slices()) {
    const CheckedOffsets bags = check_offsets(lookup.bags, context);
    if (bags.fault) return bags.fault;
    return pool(with_one_id_bags(lookup, bags.offsets, context), true, context);
  }
  BagPlan plan = plan_bags(lookup, context);
  if (plan.fault) return plan.fault;
  const LongBags long_bags(lookup, plan, context);
  const int64_t tasks = plan.tasks.size();
  std::mutex mutex;
  Fault first;
  run_tasks(tasks + long_bags.pieces().size(), plan.cost, context, [&](int64_t number) {
    if (const Fault fault = number < tasks
                                ? pool_bags(lookup, plan.offsets, plan.tasks[number])
                                : sum_piece(lookup, long_bags.pieces()[number - tasks])) {
      const std::lock_guard lock(mutex);
      if (!first || fault.position < first.position) first = fault;
    }
  });
  if (!first) long_bags.join();
  return first;
}

}  // namespace dense_emb::cpu
