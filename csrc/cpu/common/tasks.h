// Shares work among threads. Tasks are cut by cost and never by the number of threads, and no sum
// spans two tasks, so the bits of a result do not depend on who computes it.
#pragma once

#include <functional>
#include <vector>

#include "core/backend.h"

namespace dense_emb::cpu {

// Costs are in bytes moved. Handling an id or a bag costs about as much as moving kStepCost.
constexpr int64_t kTaskCost = 512 << 10;
constexpr int64_t kStepCost = 64;

// Calls `body` for each of `count` tasks, on as many threads as their total cost is worth.
void run_tasks(int64_t count, int64_t total_cost, Context& context,
               const std::function<void(int64_t task)>& body);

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
