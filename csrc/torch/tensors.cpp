#include "torch/tensors.h"

#include <map>

#include "core/message.h"

namespace dense_emb {

Tensor snapshot_of(const Tensor& tensor) try {
  const int32_t device = device_of(tensor).type;
  if (device != aoti_torch_device_type_cpu() && device != aoti_torch_device_type_cuda()) {
    return tensor;
  }
  if (tensor.layout() != torch::headeronly::Layout::Strided) return tensor;
  // If the assignment comes between these reads, `check_storage` still judges the result.
  const SizesRef sizes = tensor.sizes(), strides = tensor.strides();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        strides.data(), 0, &handle));
  return Tensor(handle);
} catch (const std::exception&) {
  return tensor;  // for the operator to refuse
}

void check_storage(const Tensor& tensor, const char* name, int64_t number) {
  const int32_t device = device_of(tensor).type;
  // The tensors of other devices may have no storage of their own.
  if (device != aoti_torch_device_type_cpu() && device != aoti_torch_device_type_cuda()) return;
  const SizesRef sizes = tensor.sizes(), strides = tensor.strides();
  __int128 elements = tensor.storage_offset() + 1;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 0) return;
    elements += static_cast<__int128>(sizes[d] - 1) * strides[d];
  }
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const bool fits = elements * tensor.element_size() <= bytes;
  if (fits && tensor.const_data_ptr()) return;
  throw ValueError(message(name_of(name, number), " has shape ", name_of(sizes), ", strides ",
                           name_of(strides), " and offset ", tensor.storage_offset(),
                           ", but its storage has been freed or shrunk, to ", fits ? 0 : bytes,
                           " bytes"));
}

char* address_of(const Tensor& tensor) {
  check_storage(tensor);
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
}

char* writable_address(const Tensor& tensor) {
  if (tensor.numel() == 0) return nullptr;
  check_storage(tensor);
  char* address = static_cast<char*>(tensor.mutable_data_ptr());
  require(reinterpret_cast<uintptr_t>(address) % tensor.element_size() == 0,
          "a tensor that starts in the middle of an element cannot be updated; clone it first");
  return address;
}

DeviceId device_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return {type, tensor.get_device_index()};
}

void check_dtype_is_known(const Tensor& tensor, const char* name, int64_t number) {
  try {
    tensor.scalar_type();
  } catch (const std::exception&) {
    int32_t code;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
    throw TypeError(message(name_of(name, number), " has dtype ",
                            torch::headeronly::toString(static_cast<ScalarType>(code)),
                            ", which dense_emb cannot read. Tables must be torch.float32, float16, "
                            "bfloat16 or float64; dense_emb.quantize makes quantized ones"));
  }
}

DType kernel_dtype(ScalarType type) {
  if (type == ScalarType::Float) return DType::kFloat32;
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  throw TypeError(
      message("the kernels take torch.float32, float16 or bfloat16, not ", name_of(type)));
}

std::string name_of(DeviceId device) {
  const std::map<int32_t, std::string> names = {
      {aoti_torch_device_type_cpu(), "cpu"},   {aoti_torch_device_type_cuda(), "cuda"},
      {aoti_torch_device_type_meta(), "meta"}, {aoti_torch_device_type_mps(), "mps"},
      {aoti_torch_device_type_xpu(), "xpu"},
  };
  const std::string name = names.count(device.type) ? names.at(device.type) : "accelerator";
  return device.index < 0 ? name : message(name, ":", device.index);
}

std::string name_of(ScalarType type) {
  const std::map<ScalarType, std::string> names = {
      {ScalarType::Float, "float32"},
      {ScalarType::Double, "float64"},
      {ScalarType::Half, "float16"},
      {ScalarType::BFloat16, "bfloat16"},
      {ScalarType::Long, "int64"},
      {ScalarType::Int, "int32"},
      {ScalarType::Short, "int16"},
      {ScalarType::Char, "int8"},
      {ScalarType::Byte, "uint8"},
      {ScalarType::UInt16, "uint16"},
      {ScalarType::UInt32, "uint32"},
      {ScalarType::UInt64, "uint64"},
      {ScalarType::Bool, "bool"},
      {ScalarType::ComplexFloat, "complex64"},
      {ScalarType::ComplexDouble, "complex128"},
  };
  return names.count(type) ? "torch." + names.at(type) : torch::headeronly::toString(type);
}

std::string name_of(SizesRef sizes) {
  std::string text;
  for (const int64_t size : sizes) text += message(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

std::string name_of(const char* argument, int64_t number) {
  return number < 0 ? argument : message(argument, "[", number, "]");
}

}  // namespace dense_emb
