#include "torch/memory.h"

#include <atomic>
#include <cstring>
#include <limits>

#include "core/message.h"
#include "cpu/common/block_cache.h"

namespace dense_emb {
namespace {

using cpu::BlockCache;

// Sanitizers guard only what comes from malloc.
#ifdef DE_SANITIZE
constexpr bool kUseBlockCache = false;
#else
constexpr bool kUseBlockCache = true;
#endif

constexpr int64_t kSmallWorkspaceBytes = 32 << 10;
constexpr int64_t kMinHugeBytes = 4 << 20;  // holds a whole huge page, wherever it starts

std::atomic<bool> poisoning = false;
std::atomic<int64_t> totals[4];
DiagnoseAllocation diagnose;

int32_t shim_dtype(ScalarType type) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

std::optional<Tensor> from_block_cache(Purpose purpose, int64_t bytes, const Sizes& sizes,
                                       const Sizes& strides, ScalarType type) {
  const BlockCache::Block block = BlockCache::take(
      purpose == Purpose::kGradient ? BlockCache::kGradients : BlockCache::kWorkspace, bytes);
  if (!block.data) return std::nullopt;
  // The deleter runs when the storage dies, so every view keeps the block out of the cache.
  return torch::stable::from_blob(block.data, sizes, strides,
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), type,
                                  [block](void*) { BlockCache::give_back(block); });
}

[[noreturn]] void raise_allocation_error(const Sizes& sizes, ScalarType type, int64_t bytes,
                                         DeviceId device) {
  const std::string what = message(name_of(sizes), " of ", name_of(type), " on ", name_of(device));
  const AllocationError error =
      diagnose ? diagnose(bytes, name_of(device)) : AllocationError{device.is_cpu(), ""};
  const std::string why = error.message.empty() ? "" : ". torch says: " + error.message;
  if (!error.out_of_memory) throw std::runtime_error(message("cannot allocate ", what, why));
  // Batch-size finders look for the words "CUDA out of memory."
  throw OutOfMemoryError(
      message(device.is_cpu() ? "CPU" : "CUDA", " out of memory. Tried to allocate ", what, why));
}

Tensor from_torch(const Sizes& sizes, const Sizes& strides, ScalarType type, int64_t bytes,
                  DeviceId device) {
  AtenTensorHandle handle;
  const auto succeeds = [&] {
    return aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), shim_dtype(type),
                                    device.type, device.index, &handle) == AOTI_TORCH_SUCCESS;
  };
  if (device.is_cpu()) BlockCache::make_room(bytes);
  if (!succeeds()) {
    const bool may_make_room = device.is_cpu() && BlockCache::total_kept_bytes() > 0;
    if (may_make_room) BlockCache::release_all();
    if (!may_make_room || !succeeds()) raise_allocation_error(sizes, type, bytes, device);
  }
  const Tensor tensor(handle);
  if (device.is_cpu() && bytes >= kMinHugeBytes) {
    cpu::prefer_huge_pages(reinterpret_cast<uintptr_t>(address_of(tensor)), bytes);
  }
  return tensor;
}

void poison(const Tensor& tensor, int64_t bytes, DeviceId device) {
  if (device.is_cpu()) {
    std::memset(address_of(tensor), 0xff, bytes);
    return;
  }
  const ScalarType type = tensor.scalar_type();
  const bool is_signed = type == ScalarType::Int || type == ScalarType::Long;
  torch::stable::fill_(tensor, type == ScalarType::Byte ? 0xff
                               : is_signed              ? -1
                                                        : std::numeric_limits<double>::quiet_NaN());
}

}  // namespace

Tensor allocate(Purpose purpose, const Sizes& sizes, ScalarType type, DeviceId device) {
  Sizes strides(sizes.size());
  int64_t bytes = aoti_torch_dtype_element_size(shim_dtype(type));
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
    if (__builtin_mul_overflow(bytes, sizes[d], &bytes) || bytes >> 60) throw std::bad_alloc();
  }
  totals[static_cast<int>(purpose)] += bytes;

  std::optional<Tensor> tensor;
  if (kUseBlockCache && device.is_cpu() && purpose != Purpose::kOutput) {
    tensor = from_block_cache(purpose, bytes, sizes, strides, type);
  }
  if (!tensor) tensor = from_torch(sizes, strides, type, bytes, device);
  if (poisoning && bytes > 0) poison(*tensor, bytes, device);
  return *tensor;
}

HostMemory allocate_small_workspace(int64_t bytes) {
  if (bytes < 0 || bytes > kSmallWorkspaceBytes) return nullptr;
  totals[static_cast<int>(Purpose::kWorkspace)] += bytes;
  HostMemory memory(new char[bytes]);
  if (poisoning) std::memset(memory.get(), 0xff, bytes);
  return memory;
}

void set_allocation_diagnosis(DiagnoseAllocation function) { diagnose = std::move(function); }

void poison_fresh_memory(bool enabled) { poisoning = enabled; }

std::map<std::string, int64_t> allocated_bytes() {
  const auto total = [](Purpose purpose) { return totals[static_cast<int>(purpose)].load(); };
  return {{"results", total(Purpose::kOutput) + total(Purpose::kGradient)},
          {"workspace", total(Purpose::kWorkspace)},
          {"gradient_copy", total(Purpose::kGradientCopy)}};
}

}  // namespace dense_emb
