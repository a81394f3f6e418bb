// torch takes longer to convert a layout's lists for an operator than a small lookup takes. So the
// fast path makes a Plan once, and passes only its handle. No tracer ever sees one.
#pragma once

#include <memory>

#include "torch/pool.h"

namespace dense_emb {

struct Plan {
  Layout layout;
  ScalarType table_dtype;
  ScalarType output_dtype;
  Encoding encoding;
  bool include_last_offset;
  FaultOptions faults;
};

// Keeps a plan where `find_plan` can find it, for as long as this object lives.
class RegisteredPlan {
 public:
  explicit RegisteredPlan(Plan plan);
  RegisteredPlan(const RegisteredPlan&) = delete;
  RegisteredPlan& operator=(const RegisteredPlan&) = delete;
  ~RegisteredPlan();

  const int64_t handle;
};

// Handles are never reused, so a stale one raises.
std::shared_ptr<const Plan> find_plan(int64_t handle);

// Also completes `inputs` from it.
inline std::shared_ptr<const Plan> use_plan(int64_t handle, Inputs& inputs) {
  auto plan = find_plan(handle);
  inputs.include_last_offset = plan->include_last_offset;
  return plan;
}

}  // namespace dense_emb
