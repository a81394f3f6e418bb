#include "cpu/common/tasks.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/common/arrays.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kOffsetCost = 16;
constexpr int64_t kOffsetsPerTask = kTaskCost / kOffsetCost;

// Copies entries [first, end), in loops without branches. Returns whether they rise from 0 or more.
bool copy_offsets(const Bags bags, int64_t first, int64_t end, int32_t* copy) {
  const int64_t stored = std::clamp(int64_t{bags.count} + 1 - bags.implied_offsets, first, end);
  uint64_t high_bits = 0;  // which show a value that is negative or too large
  const auto copy_with = [&](const auto& offset_at) {
    for (int64_t entry = first; entry < stored; ++entry) {
      const int64_t value = offset_at(entry);
      high_bits |= value;
      copy[entry] = static_cast<int32_t>(value);
    }
  };
  if (bags.offsets.stride == (bags.offsets.is_64_bit ? 8 : 4)) {
    with_elements(bags.offsets,
                  [&](auto* offsets) { copy_with([&](int64_t entry) { return offsets[entry]; }); });
  } else {
    copy_with([&](int64_t entry) { return read(bags.offsets, entry); });
  }
  uint32_t implied = stored < end ? bags.implied_offset(stored) : 0;
  for (int64_t entry = stored; entry < end; ++entry, implied += bags.implied_length) {
    copy[entry] = implied;
  }
  int falls = 0;
  const int64_t unchecked_end = std::min(stored + 1, end);  // implied offsets rise among themselves
  for (int64_t entry = first + 1; entry < unchecked_end; ++entry)
    falls |= copy[entry] < copy[entry - 1];
  return high_bits <= kMaxIds && !falls;
}

Fault find_bad_offset(const Bags& bags, int32_t* copy) {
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

int64_t threads_for(int64_t count, int64_t total_cost) {
  return std::clamp<int64_t>((total_cost + kTaskCost / 2) / kTaskCost, 1, count);
}

void TaskClaims::reset() {
  for (std::atomic<bool>& claimed : claimed_) claimed.store(false, std::memory_order_relaxed);
}

void TaskClaims::claim_all(int64_t thread, int64_t threads, FunctionRef<void(int64_t task)> body) {
  const int64_t count = claimed_.size(), first = count * thread / threads;
  for (int64_t step = first; step < first + count; ++step) {
    const int64_t task = step < count ? step : step - count;
    if (claim(task)) body(task);
  }
}

void run_tasks(int64_t count, int64_t total_cost, Context& context,
               FunctionRef<void(int64_t task)> body) {
  if (count == 0) return;
  const int64_t threads = threads_for(count, total_cost);
  if (threads == 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  TaskClaims claims(count);
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  context.run_on_threads(threads, [&](int64_t thread) {
    try {
      claims.claim_all(thread, threads, body);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

CheckedOffsets check_offsets(const Bags& bags, Context& context) {
  const int64_t entries = int64_t{bags.count} + 1;
  int32_t* const copy = context.workspace<int32_t>(entries);
  std::atomic<bool> falls = false;
  run_tasks(ceil_div(entries, kOffsetsPerTask), entries * kOffsetCost, context, [&](int64_t task) {
    const int64_t first = task * kOffsetsPerTask;
    if (!copy_offsets(bags, first, std::min(first + kOffsetsPerTask, entries), copy)) falls = true;
  });
  for (int64_t entry = kOffsetsPerTask; entry < entries; entry += kOffsetsPerTask) {
    if (copy[entry] < copy[entry - 1]) falls = true;
  }
  const bool is_good = !falls && !check_offset(bags, 0, 0, copy[0]) &&
                       !check_offset(bags, bags.count, 0, copy[bags.count]);
  return {is_good ? Fault{} : find_bad_offset(bags, copy), copy};
}

bool have_one_id_each(const int32_t* offsets, int32_t first_bag, int32_t end_bag) {
  if (offsets[end_bag] - offsets[first_bag] != end_bag - first_bag) return false;
  int32_t differences = 0;
  for (int64_t bag = first_bag; bag < end_bag; ++bag)
    differences |= offsets[bag + 1] - offsets[bag] - 1;
  return differences == 0;
}

BagPlan plan_bags(const Lookup& lookup, Context& context) {
  const CheckedOffsets checked = check_offsets(lookup.bags, context);
  const int32_t* const offsets = checked.offsets;
  BagPlan plan = {checked.fault, offsets, {}};
  if (plan.fault) return plan;

  plan.tasks.reserve(lookup.slices.size());
  for (size_t s = 0; s < lookup.slices.size(); ++s) {
    const Slice& slice = lookup.slices[s];
    const int64_t row_cost = cost_of_an_id(lookup, slice.table);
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
