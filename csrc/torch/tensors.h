// Small helpers over torch's stable ABI.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/lookup.h"

namespace dense_emb {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;
using SizesRef = torch::headeronly::IntHeaderOnlyArrayRef;

inline Sizes sizes_of(const Tensor& tensor) {
  const SizesRef sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

// A new tensor over the same memory, which it keeps alive. So its shape and address stay valid when
// another thread assigns `tensor.data`. Never throws: a tensor that has no such memory is returned.
Tensor snapshot_of(const Tensor& tensor);

// Refuses a strided tensor that reaches past the end of its storage, as when FSDP has freed that.
// `number` is its place in a list.
void check_storage(const Tensor& tensor, const char* name = "a tensor", int64_t number = -1);

// The next two are the only ways to a tensor's memory. Both call `check_storage`, so no operator
// can miss it.

// Not for writing, unless the tensor is fresh. Asking torch for a mutable pointer would copy a
// copy-on-write tensor.
char* address_of(const Tensor& tensor);

// For a tensor that is updated in place. A copy-on-write one gets its own memory first.
char* writable_address(const Tensor& tensor);

struct DeviceId {
  int32_t type;
  int32_t index;

  bool operator==(const DeviceId& other) const {
    return type == other.type && index == other.index;
  }
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
};

DeviceId device_of(const Tensor& tensor);

// Refuses a dtype that the stable ABI lacks, for which `scalar_type` would name only a number.
void check_dtype_is_known(const Tensor& tensor, const char* name, int64_t number = -1);

// Refuses a type that the kernels lack.
DType kernel_dtype(ScalarType type);

// As Python prints them.
std::string name_of(DeviceId device);
std::string name_of(ScalarType type);
std::string name_of(SizesRef sizes);
std::string name_of(const char* argument, int64_t number);  // -1: it is not a list

}  // namespace dense_emb
