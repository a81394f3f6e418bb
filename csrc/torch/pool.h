// The forward, which several overloads share.
#pragma once

#include "torch/request.h"

namespace dense_emb {

struct FaultOptions {
  bool report;                // false: neither record a fault on a GPU, nor raise an earlier one
  std::string feature_names;  // for messages: a name a line, or empty
};

struct Pooled {
  Tensor output;
  std::optional<Tensor> max_indices;  // if a feature has mode MAX
};

Pooled pool(const Layout& layout, const Inputs& inputs, const Tensors& weights,
            ScalarType output_dtype, const FaultOptions& faults,
            Encoding encoding = Encoding::kPlain);

}  // namespace dense_emb
