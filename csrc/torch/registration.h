// Connects the operators to torch's dispatcher. Each operator's file defines its own overloads.
#pragma once

#include "torch/stack.h"

namespace dense_emb {

using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);

// Defined when the library loads. Exported and scripted programs store the schemas of all but the
// `planned` overloads, so only add to those, at the end, with defaults.
struct Overload {
  enum Devices {
    kWithKernels,  // on any other, Python registers the portable path
    kAll,
  };

  // With no kernel, only Python runs it. A script that names it still loads in C++.
  explicit Overload(const std::string& schema, BoxedKernel kernel = nullptr,
                    Devices devices = kAll);
};

// "name(Tensor indices, Tensor offsets, <the layout>, <rest>".
std::string with_layout(const std::string& name, const std::string& rest);

// "name(int plan, Tensor indices, Tensor? offsets, <rest>". These are private to the fast path.
// torch spends up to a microsecond on each argument and result, so they have as few as possible.
std::string with_plan(const std::string& name, const std::string& rest);

// Until this is called, CUDA and ROCm tensors take the portable path.
void register_gpu_operators();

// `translate` runs while an operator's exception is being handled, and may throw another in its
// place. Python uses it for the errors that no standard exception stands for.
void set_exception_translator(void (*translate)());
[[noreturn]] void rethrow_translated();

template <void (*kUnbox)(Stack)>
void boxed(StableIValue* values, uint64_t, uint64_t) {
  try {
    kUnbox(Stack(values));
  } catch (...) {
    rethrow_translated();
  }
}

}  // namespace dense_emb
