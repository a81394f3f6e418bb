// One call's device guard, stream, threads, floating-point flags and temporary tensors.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "core/backend.h"
#include "cpu/common/float_flags.h"
#include "torch/memory.h"

namespace dense_emb {

class OperatorContext final : public Context {
 public:
  explicit OperatorContext(DeviceId device);

  Tensor new_tensor(Purpose purpose, const Sizes& sizes, ScalarType type) const {
    return dense_emb::allocate(purpose, sizes, type, device_);
  }

  // Keeps `tensor` until the call ends. On a GPU its memory is then reused in stream order.
  Tensor keep(Tensor tensor);

  // `tensor`, unless it starts in the middle of an element, as one over a raw buffer may.
  Tensor readable(const Tensor& tensor);

  // Runs `work`, which may make calls of its own, under the caller's floating-point flags.
  void run_as_caller(const std::function<void()>& work) const;

  int thread_count() const override { return torch::stable::get_num_threads(); }
  void run_on_threads(int64_t threads, const std::function<void(int64_t)>& work) override;

 private:
  void* allocate(int64_t bytes) override;

  const DeviceId device_;
  const cpu::FloatFlagsGuard float_flags_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> kept_;
  std::vector<HostMemory> small_workspaces_;
};

}  // namespace dense_emb
