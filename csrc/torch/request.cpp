#include "torch/request.h"

#include <algorithm>

#include "core/message.h"

namespace dense_emb {
namespace {

bool is_float(ScalarType type) {
  return type == ScalarType::Float || type == ScalarType::Half || type == ScalarType::BFloat16 ||
         type == ScalarType::Double;
}

bool same_sizes(SizesRef a, SizesRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end());
}

int64_t count_bags(const Inputs& inputs) {
  if (inputs.offsets) return inputs.offsets->numel() - inputs.include_last_offset;
  return inputs.indices.dim() == 0 ? 0 : inputs.indices.size(0);
}

}  // namespace

void check_counts(const Inputs& inputs) {
  const int64_t ids = inputs.indices.numel(), bags = count_bags(inputs);
  require(ids <= kMaxIds, "indices has ", ids, " ids, but a call takes at most 2^31 - 1");
  require(bags <= kMaxIds, inputs.offsets ? "offsets" : "indices", " has ", bags,
          " bags, but a call takes at most 2^31 - 1");
}

Request::Request(const Inputs& inputs, bool spare_indices) : device_(device_of(inputs.indices)) {
  describe_bags(inputs, spare_indices);
  if (inputs.sample_weights) check_sample_weights(*inputs.sample_weights, inputs.indices);
}

Request::Request(const Layout& layout, const Inputs& inputs, const Tensors* weights,
                 Encoding encoding)
    : Request(inputs, layout.spare_indices) {
  lookup.encoding = encoding;
  if (encoding != Encoding::kPlain) {
    check_quantized_weights(layout, *weights);
  } else if (weights) {
    check_weights(*weights);
    check_weight_shapes(layout, *weights);
  }
  require(!inputs.sample_weights || !layout.uses_max,
          "per_sample_weights cannot be used with mode 'max'; use 'sum' or 'mean'");
  require(!inputs.sample_weights || !layout.is_unpooled,
          "per_sample_weights cannot be used without pooling; multiply the output by them");
  lookup.tables = layout.tables;
  describe_slices(layout, lookup.bags.count, lookup.bags.id_count);
}

void Request::describe_slices(const Layout& layout, int64_t bags, int64_t ids) {
  lookup.slices.clear();
  if (layout.batch_sizes.empty()) {
    describe_fixed_batch(layout, bags);
  } else {
    describe_variable_batch(layout, bags);
  }
  if (!layout.is_unpooled) return;
  const int64_t width = layout.features[0].width;
  for (Slice& slice : lookup.slices) slice.packed_offset = 0, slice.packed_stride = width;
  output_shape_ = {ids, width};
}

void Request::check_placement(const Tensor& tensor, const char* name, int64_t number) const {
  if (const DeviceId device = device_of(tensor); !(device == device_)) {
    throw ValueError(message(name_of(name, number), " is on device ", name_of(device),
                             ", but indices is on ", name_of(device_),
                             "; all tensors must be on one device"));
  }
  if (tensor.layout() != torch::headeronly::Layout::Strided) {
    throw ValueError(
        message(name_of(name, number), " must be a dense tensor, with layout torch.strided"));
  }
  check_dtype_is_known(tensor, name, number);
  check_storage(tensor, name, number);
}

void Request::check_index_array(const Tensor& tensor, const char* name, int64_t dimensions) const {
  check_placement(tensor, name);
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Long && type != ScalarType::Int) {
    throw TypeError(
        message(name, " is ", name_of(type), ", but must be torch.int32 or torch.int64"));
  }
  if (tensor.dim() != dimensions) {
    throw ValueError(
        message(name, " has shape ", name_of(tensor.sizes()), ", but must be ", dimensions, "-D"));
  }
}

void Request::check_weights(const Tensors& weights) const {
  require(!weights.empty(), "weights is empty, but needs at least one table");
  check_dtype_is_known(weights[0], "weights", 0);
  const ScalarType type = weights[0].scalar_type();
  if (!is_float(type)) {
    throw TypeError(message("weights[0] is ", name_of(type),
                            ", but tables must be torch.float32, float16, bfloat16 or float64"));
  }
  for (size_t t = 0; t < weights.size(); ++t) {
    check_placement(weights[t], "weights", t);
    if (weights[t].scalar_type() != type) {
      throw TypeError(message("weights[", t, "] is ", name_of(weights[t].scalar_type()),
                              ", but weights[0] is ", name_of(type),
                              "; all tables must have one dtype"));
    }
  }
}

void Request::check_weight_shapes(const Layout& layout, const Tensors& weights) const {
  const size_t count = layout.flat ? 1 : layout.tables.size();
  require(weights.size() == count, "weights has ", weights.size(), " tensors, but needs ", count);
  for (size_t t = 0; t < count; ++t) {
    const Table& table = layout.tables[t];
    const int64_t shape[] = {layout.flat ? layout.flat_size : table.rows, table.width};
    const SizesRef expected(shape, layout.flat ? 1 : 2), actual = weights[t].sizes();
    if (!same_sizes(actual, expected)) {
      throw ValueError(message("weights[", t, "] has shape ", name_of(actual), ", but must have ",
                               name_of(expected)));
    }
  }
}

void Request::check_quantized_weights(const Layout& layout, const Tensors& weights) const {
  const size_t count = layout.tables.size();
  require(weights.size() == count, "weights has ", weights.size(), " tensors, but needs ", count);
  for (size_t t = 0; t < count; ++t) {
    const Tensor& weight = weights[t];
    check_placement(weight, "weights", t);
    if (weight.scalar_type() != ScalarType::Byte) {
      throw TypeError(message("weights[", t, "] is ", name_of(weight.scalar_type()),
                              ", but a quantized table must be torch.uint8"));
    }
    const Table& table = layout.tables[t];
    const int64_t shape[] = {table.rows, quantized_row_bytes(lookup.encoding, table.width)};
    if (const SizesRef expected(shape, 2); !same_sizes(weight.sizes(), expected)) {
      throw ValueError(message("weights[", t, "] has shape ", name_of(weight.sizes()),
                               ", but quantized rows of width ", table.width, " need ",
                               name_of(expected)));
    }
    require(table.rows == 0 || weight.stride(1) == 1, "weights[", t,
            "] has gaps between the bytes of a row; make it contiguous");
  }
}

void Request::check_sample_weights(const Tensor& sample_weights, const Tensor& indices) const {
  check_placement(sample_weights, "per_sample_weights");
  if (!is_float(sample_weights.scalar_type())) {
    throw TypeError(message("per_sample_weights is ", name_of(sample_weights.scalar_type()),
                            ", but must have a floating-point dtype, such as torch.float32"));
  }
  if (!same_sizes(sample_weights.sizes(), indices.sizes())) {
    throw ValueError(message("per_sample_weights has shape ", name_of(sample_weights.sizes()),
                             ", but must have that of indices, ", name_of(indices.sizes())));
  }
}

void Request::check_like_output(const Tensor& tensor, const char* name) const {
  check_placement(tensor, name);
  const auto sizes = tensor.sizes();
  if (!same_sizes(sizes, output_shape_)) {
    throw ValueError(message(name, " has shape ", name_of(sizes), ", but the output has ",
                             name_of(output_shape_)));
  }
}

// Offsets that the caller left out are not built: the kernels compute them.
void Request::describe_bags(const Inputs& inputs, bool spare_indices) {
  const Tensor& indices = inputs.indices;
  const std::optional<Tensor>& offsets = inputs.offsets;
  const int64_t last = inputs.include_last_offset ? 1 : 0;
  check_index_array(indices, "indices", offsets ? 1 : 2);
  if (offsets) check_index_array(*offsets, "offsets", 1);
  const int64_t ids = indices.numel();
  const int64_t bags = count_bags(inputs);
  require(bags >= 0, "offsets is empty, but needs one entry per bag and a closing one");
  check_counts(inputs);
  lookup.bags = {{}, static_cast<int32_t>(bags), static_cast<int32_t>(ids), spare_indices};
  if (offsets) {
    lookup.bags.implied_offsets = last ? 0 : 1;
  } else {
    lookup.bags.implied_offsets = static_cast<uint32_t>(bags + 1);
    lookup.bags.implied_length = static_cast<int32_t>(bags == 0 ? 0 : ids / bags);
  }
}

void Request::add_slice(const Layout& layout, size_t number, int64_t bags, int64_t offset,
                        int64_t stride) {
  if (bags == 0) return;
  const int32_t first_bag =
      lookup.slices.empty() ? 0 : lookup.slices.back().first_bag + lookup.slices.back().bags;
  const Feature& feature = layout.features[number];
  lookup.slices.push_back({nullptr, 0, offset, stride, first_bag, static_cast<int32_t>(bags),
                           static_cast<int32_t>(number), feature.table, feature.padding,
                           feature.mode});
}

// [batch, sum of widths], columns in feature order.
void Request::describe_fixed_batch(const Layout& layout, int64_t bags) {
  const int64_t features = layout.features.size();
  require(bags % features == 0, "offsets has ", bags + 1, " entries, but ", features,
          " features with one batch size B need ", features,
          " * B + 1. The closing entry may be missing; for unequal batches, pass batch_sizes");
  lookup.slices.reserve(features);
  for (int64_t f = 0, column = 0; f < features; column += layout.features[f++].width) {
    add_slice(layout, f, bags / features, column, layout.total_width);
  }
  output_shape_ = {bags / features, layout.total_width};
}

// Bags come feature-major, but the output is rank-major: for each rank, a block for each feature.
void Request::describe_variable_batch(const Layout& layout, int64_t bags) {
  const Sizes& sizes = layout.batch_sizes;
  const size_t features = layout.features.size(), ranks = sizes.size() / features;
  require(sizes.size() == features * ranks, "batch_sizes has ", sizes.size(), " entries for ",
          features, " features");
  int64_t total = 0;
  for (const int64_t size : sizes) {
    require(size >= 0 && size <= kMaxIds, "batch_sizes holds ", size,
            ", but a size must be from 0 to 2^31 - 1");
    total += size;
  }
  require(total == bags, "offsets has ", bags + 1, " entries, but batch_sizes adds up to ", total,
          " bags, which need ", total + 1,
          total - 1 == bags ? ". The closing entry may be missing" : "");

  lookup.slices.reserve(sizes.size() - std::count(sizes.begin(), sizes.end(), 0));
  Sizes block_offsets(sizes.size());
  int64_t elements = 0;
  for (size_t rank = 0; rank < ranks; ++rank) {
    for (size_t f = 0; f < features; ++f) {
      block_offsets[f * ranks + rank] = elements;
      elements += sizes[f * ranks + rank] * layout.features[f].width;
    }
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    add_slice(layout, i / ranks, sizes[i], block_offsets[i], layout.features[i / ranks].width);
  }
  output_shape_ = {elements};
}

}  // namespace dense_emb
