// Shares work among threads. Tasks are cut by cost, and no sum spans two tasks, so the bits of a
// result do not depend on who computes it.
#pragma once

#include <atomic>
#include <vector>

#include "core/backend.h"
#include "cpu/common/function_ref.h"

namespace dense_emb::cpu {

// Costs are in bytes moved. Handling an id or a bag costs about as much as moving kStepCost.
constexpr int64_t kTaskCost = 512 << 10;
constexpr int64_t kStepCost = 64;

// Of reading or writing one row of a table.
inline int64_t cost_of_an_id(const Lookup& lookup, int32_t table) {
  return int64_t{lookup.tables[table].width} * size_of(lookup.table_dtype) + kStepCost;
}

// How many threads `count` tasks are worth.
int64_t threads_for(int64_t count, int64_t total_cost);

// Gives each task to one thread.
class TaskClaims {
 public:
  explicit TaskClaims(int64_t count) : claimed_(count) {}

  void reset();
  bool claim(int64_t task) { return !claimed_[task] && !claimed_[task].exchange(true); }

  // Each thread starts in its own range, for cache locality, and then steals from the others.
  void claim_all(int64_t thread, int64_t threads, FunctionRef<void(int64_t task)> body);

 private:
  std::vector<std::atomic<bool>> claimed_;
};

// Calls `body` for each of `count` tasks, on as many threads as their total cost is worth.
void run_tasks(int64_t count, int64_t total_cost, Context& context,
               FunctionRef<void(int64_t task)> body);

// Kernels work from this copy, which no other thread can change once it is checked.
struct CheckedOffsets {
  Fault fault;
  const int32_t* offsets;
};

CheckedOffsets check_offsets(const Bags& bags, Context& context);

bool have_one_id_each(const int32_t* offsets, int32_t first_bag, int32_t end_bag);

// Bags [first_bag, end_bag) of one slice.
struct BagTask {
  int32_t slice;
  int32_t first_bag;
  int32_t end_bag;
};

// A lookup's bags, checked and cut into tasks.
struct BagPlan {
  Fault fault;  // if the offsets are bad; the rest is then empty
  const int32_t* offsets = nullptr;
  std::vector<BagTask> tasks;
  int64_t cost = 0;
};

BagPlan plan_bags(const Lookup& lookup, Context& context);

}  // namespace dense_emb::cpu
