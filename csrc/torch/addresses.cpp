#include "torch/addresses.h"

#include <algorithm>

namespace dense_emb {
namespace {

Tensor copy_of(const Tensor& tensor, ScalarType type, Purpose purpose, OperatorContext& context) {
  Tensor copy = context.keep(context.new_tensor(purpose, sizes_of(tensor), type));
  return torch::stable::copy_(copy, tensor);
}

// Ids and sample weights are small, so copying odd ones costs less than strides in the kernels.
Tensor contiguous_as(ScalarType type, const Tensor& given, OperatorContext& context) {
  const Tensor tensor = context.readable(given);
  if (tensor.is_contiguous() && tensor.scalar_type() == type) return tensor;
  return copy_of(tensor, type, Purpose::kWorkspace, context);
}

IndexArray index_array(const Tensor& tensor, int64_t stride) {
  const int64_t size = tensor.element_size();
  return {address_of(tensor), stride * size, size == 8};
}

// `rows` has adjacent columns, and is 1-D or 2-D like the output.
void place_pooled_rows(Lookup& lookup, const Tensor& rows, bool repeat_first_row) {
  lookup.pooled_dtype = kernel_dtype(rows.scalar_type());
  const int64_t size = size_of(lookup.pooled_dtype);
  char* const data = address_of(rows);
  const bool fixed_batch = rows.dim() == 2;
  const int64_t row_stride = fixed_batch ? rows.stride(0) : 0;
  for (Slice& slice : lookup.slices) {
    slice.pooled = data + (repeat_first_row && !fixed_batch ? 0 : slice.packed_offset * size);
    slice.pooled_stride =
        repeat_first_row ? 0 : (fixed_batch ? row_stride : slice.packed_stride) * size;
  }
}

int64_t widest_slice(const Lookup& lookup) {
  int64_t widest = 0;
  for (const Slice& slice : lookup.slices) widest = std::max(widest, slice.packed_stride);
  return widest;
}

void place_table(Table& table, const Tensor& given, OperatorContext& context) {
  const Tensor weight = context.readable(given);
  const int64_t size = weight.element_size();
  table.data = address_of(weight);
  table.row_stride = weight.stride(0) * size;
  table.column_stride = table.width == 1 ? size : weight.stride(1) * size;
}

}  // namespace

void place_inputs(Lookup& lookup, const Inputs& inputs, OperatorContext& context) {
  const Tensor ids = contiguous_as(inputs.indices.scalar_type(), inputs.indices, context);
  lookup.ids = index_array(ids, 1);
  if (inputs.offsets) {
    const Tensor offsets = context.readable(*inputs.offsets);
    lookup.bags.offsets = index_array(offsets, offsets.stride(0));
  }
  if (inputs.sample_weights) {
    const Tensor weights = contiguous_as(ScalarType::Float, *inputs.sample_weights, context);
    lookup.sample_weights = reinterpret_cast<const float*>(address_of(weights));
  }
}

void place_tables(Lookup& lookup, const Tensors& weights, bool flat, OperatorContext& context) {
  const bool plain = lookup.encoding == Encoding::kPlain;
  lookup.table_dtype = plain ? kernel_dtype(weights[0].scalar_type()) : DType::kFloat32;
  if (!flat) {
    for (size_t t = 0; t < weights.size(); ++t) place_table(lookup.tables[t], weights[t], context);
    return;
  }
  const Tensor weight = context.readable(weights[0]);
  const int64_t stride = weight.stride(0) * weight.element_size();
  char* next = address_of(weight);
  for (Table& table : lookup.tables) {
    table.data = next;
    table.row_stride = stride * table.width;
    table.column_stride = stride;
    next = table.row(table.rows);
  }
}

void place_output(Lookup& lookup, const Tensor& output) {
  place_pooled_rows(lookup, output, false);
}

void place_output_gradient(Lookup& lookup, const Tensor& given, OperatorContext& context) {
  Tensor gradient = context.readable(given);
  const int64_t columns = gradient.dim() - 1;
  if (gradient.numel() == 0 || gradient.size(columns) == 1 || gradient.stride(columns) == 1) {
    return place_pooled_rows(lookup, gradient, false);
  }
  // A broadcast, as after y.sum(), has one row to copy.
  const bool broadcast = gradient.stride(0) == 0;
  if (broadcast) {
    gradient = torch::stable::narrow(gradient, 0, 0, columns == 0 ? widest_slice(lookup) : 1);
  }
  const Tensor copy = copy_of(gradient, gradient.scalar_type(), Purpose::kGradientCopy, context);
  place_pooled_rows(lookup, copy, broadcast);
}

}  // namespace dense_emb
