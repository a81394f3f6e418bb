#include "torch/operator_context.h"

#include <dlfcn.h>

#include "cpu/common/block_cache.h"

namespace dense_emb {
namespace {

using GetStream = AOTITorchError (*)(int32_t device, void** stream);

// Looked up, not linked, so that one binary loads under CPU, CUDA and ROCm builds of torch.
GetStream find_get_stream() {
  for (const char* name : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    void* function = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (function) return reinterpret_cast<GetStream>(function);
  }
  throw std::runtime_error("cannot find the current stream: this torch has no CUDA or ROCm");
}

}  // namespace

OperatorContext::OperatorContext(DeviceId id) : device_(id) {
  cpu::BlockCache::count_call();
  if (id.is_cpu()) return;
  static const GetStream get_stream = find_get_stream();
  guard_.emplace(id.index);
  device = id.index;
  TORCH_ERROR_CODE_CHECK(get_stream(id.index, &stream));
}

Tensor OperatorContext::keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

Tensor OperatorContext::readable(const Tensor& tensor) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(address_of(tensor));
  return address % tensor.element_size() == 0 ? tensor : keep(torch::stable::clone(tensor));
}

void OperatorContext::run_as_caller(const std::function<void()>& work) const {
  const cpu::FloatFlagsGuard callers(float_flags_.before);
  work();
}

void OperatorContext::run_on_threads(int64_t threads, const std::function<void(int64_t)>& work) {
  if (threads <= 1) return work(0);
  // A thread that starts now inherits these flags for good, so they must be the caller's own.
  const cpu::FloatFlagsGuard callers(float_flags_.before);
  torch::stable::parallel_for(0, threads, 1, [&](int64_t first, int64_t) {
    const cpu::FloatFlagsGuard defaults;
    work(first);
  });
}

void* OperatorContext::allocate(int64_t bytes) {
  if (HostMemory memory = device_.is_cpu() ? allocate_small_workspace(bytes) : nullptr) {
    return small_workspaces_.emplace_back(std::move(memory)).get();
  }
  return address_of(keep(new_tensor(Purpose::kWorkspace, {bytes}, ScalarType::Byte)));
}

}  // namespace dense_emb
