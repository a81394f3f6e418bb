// Checks a call's tensors against its layout, once for all back ends, and describes it as a Lookup.
#pragma once

#include "torch/layout.h"

namespace dense_emb {

// The batch, in any of the forms of `torch.nn.EmbeddingBag`.
struct Inputs {
  Tensor indices;
  std::optional<Tensor> offsets;  // without them, the rows of 2-D indices are the bags
  std::optional<Tensor> sample_weights;
  bool include_last_offset = true;
};

// Refuses more ids or bags than a call takes.
void check_counts(const Inputs& inputs);

// Reads no element of a tensor, so it serves the portable path too.
class Request {
 public:
  // `weights` is null for an operator that does not read the tables.
  Request(const Layout& layout, const Inputs& inputs, const Tensors* weights,
          Encoding encoding = Encoding::kPlain);

  // Only the ids and bags, for a caller that describes their tables and slices itself.
  Request(const Inputs& inputs, bool spare_indices);

  // Replaces the slices and the output's shape with those of such a batch of `layout`.
  void describe_slices(const Layout& layout, int64_t bags, int64_t ids);

  DeviceId device() const { return device_; }
  const Sizes& output_shape() const { return output_shape_; }

  // Refuses a tensor that is sparse, is on another device, or lacks its storage. `number` is its
  // place in a list.
  void check_placement(const Tensor& tensor, const char* name, int64_t number = -1) const;

  // Refuses tables that differ in dtype, or fail `check_placement`.
  void check_weights(const Tensors& weights) const;

  // Refuses a tensor that is not shaped like the output, or is on another device.
  void check_like_output(const Tensor& tensor, const char* name) const;

  // Complete but for addresses, strides and dtypes.
  Lookup lookup = {};

 private:
  void check_index_array(const Tensor& tensor, const char* name, int64_t dimensions) const;
  void check_weight_shapes(const Layout& layout, const Tensors& weights) const;
  void check_quantized_weights(const Layout& layout, const Tensors& weights) const;
  void check_sample_weights(const Tensor& sample_weights, const Tensor& indices) const;
  void describe_bags(const Inputs& inputs, bool spare_indices);
  void describe_fixed_batch(const Layout& layout, int64_t bags);
  void describe_variable_batch(const Layout& layout, int64_t bags);
  void add_slice(const Layout& layout, size_t feature, int64_t bags, int64_t offset,
                 int64_t stride);

  const DeviceId device_;
  Sizes output_shape_;
};

}  // namespace dense_emb
