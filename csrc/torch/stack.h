// Unboxing: between the dispatcher's stack of values and C++ types.
#pragma once

#include <torch/csrc/stable/library.h>

#include <memory>

#include "core/message.h"
#include "torch/layout.h"

namespace dense_emb {

using MaybeTensor = std::optional<Tensor>;

// Takes an operator's arguments in the order of its schema, then gives its results. An argument
// that is never taken leaks, so take them all before anything can throw.
class Stack {
 public:
  explicit Stack(StableIValue* values) : values_(values) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(values_[taken_++]);
  }

  // torch releases the GIL for a call, so another thread may resize a table.
  Tensors take_tables() {
    Tensors tables = take<Tensors>();
    for (Tensor& table : tables) table = snapshot_of(table);
    return tables;
  }

  template <class... Results>
  void give(const Results&... results) {
    int i = 0;
    ((values_[i++] = torch::stable::detail::from(results)), ...);
  }

 private:
  StableIValue* const values_;
  int taken_ = 0;
};

// torch's own conversion leaks a copy of the string, in the headers before 2.14.
template <>
inline std::string Stack::take() {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(take<StringHandle>(),
                                                                             torch_delete_string);
  const char* bytes;
  size_t length;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &bytes));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
  return {bytes, length};
}

template <>
inline LayoutArguments Stack::take() {
  return {take<Sizes>(), take<Sizes>(), take<Sizes>(), take<Sizes>(),
          take<Sizes>(), take<Sizes>(), take<bool>(),  take<bool>()};
}

inline Encoding encoding_of(int64_t bits) {
  require(bits == 8 || bits == 4, "bits is ", bits, ", but must be 8 or 4");
  return bits == 8 ? Encoding::kRowwise8 : Encoding::kRowwise4;
}

// AOTInductor in older releases of torch passes a ScalarType by the wrong number, so an operator
// that a package calls takes its dtype by name.
inline ScalarType dtype_named(const std::string& name) {
  for (const ScalarType type : {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16}) {
    if (name_of(type) == name) return type;
  }
  throw TypeError(message("output_dtype is ", name, ", for which there are no kernels"));
}

}  // namespace dense_emb
