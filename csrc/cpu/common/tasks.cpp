#include "cpu/common/tasks.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/common/arrays.h"

namespace dense_emb::cpu {
namespace {

// Kernels work from this copy, which no other thread can change once it is checked.
Fault copy_offsets(const Bags bags, int32_t* copy) {
  // A quick pass without branches. A high bit shows a value that is negative or too large.
  uint64_t high_bits = 0;
  for (int64_t entry = 0; entry <= bags.count; ++entry) {
    const int64_t value = read_offset(bags, entry);
    high_bits |= value;
    copy[entry] = static_cast<int32_t>(value);
  }
  int falls = 0;
  for (int64_t bag = 0; bag < bags.count; ++bag) falls |= copy[bag + 1] < copy[bag];
  if (high_bits <= kMaxIds && !falls && !check_offset(bags, 0, 0, copy[0]) &&
      !check_offset(bags, bags.count, 0, copy[bags.count])) {
    return {};
  }

  int64_t previous = 0;
  for (int64_t entry = 0; entry <= bags.count; ++entry) {
    const int64_t value = read_offset(bags, entry);
    if (const Fault fault = check_offset(bags, entry, previous, value)) return fault;
    copy[entry] = static_cast<int32_t>(value);
    previous = value;
  }
  return {};
}

}  // namespace

void run_tasks(int64_t count, int64_t total_cost, Context& context,
               const std::function<void(int64_t task)>& body) {
  if (count == 0) return;
  std::vector<std::atomic<bool>> taken(count);
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const int64_t threads = std::clamp<int64_t>((total_cost + kTaskCost / 2) / kTaskCost, 1, count);
  context.run_on_threads(threads, [&](int64_t thread) {
    try {
      // Each thread starts in its own range, for cache locality, and then steals from the others.
      const int64_t first = count * thread / threads;
      for (int64_t step = first; step < first + count; ++step) {
        const int64_t task = step < count ? step : step - count;
        if (!taken[task] && !taken[task].exchange(true)) body(task);
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

BagPlan plan_bags(const Lookup& lookup, Context& context) {
  BagPlan plan;
  int32_t* offsets = context.workspace<int32_t>(int64_t{lookup.bags.count} + 1);
  plan.offsets = offsets;
  plan.fault = copy_offsets(lookup.bags, offsets);
  if (plan.fault) return plan;

  plan.tasks.reserve(lookup.slices.size());
  for (size_t s = 0; s < lookup.slices.size(); ++s) {
    const Slice& slice = lookup.slices[s];
    const int64_t row_cost =
        int64_t{lookup.tables[slice.table].width} * size_of(lookup.table_dtype) + kStepCost;
    const int64_t rows_per_task = ceil_div(kTaskCost, row_cost);
    const int32_t last = slice.first_bag + slice.bags;
    for (int32_t first = slice.first_bag, end; first < last; first = end) {
      const auto rows_until = [&](const int32_t& offset) {  // rows read, and rows written
        return int64_t{offset} - offsets[first] + (&offset - &offsets[first]);
      };
      end = static_cast<int32_t>(std::partition_point(offsets + first + 1, offsets + last,
                                                      [&](const int32_t& offset) {
                                                        return rows_until(offset) < rows_per_task;
                                                      }) -
                                 offsets);
      plan.tasks.push_back({static_cast<int32_t>(s), first, end});
      plan.cost += rows_until(offsets[end]) * row_cost;
    }
  }
  return plan;
}

}  // namespace dense_emb::cpu
