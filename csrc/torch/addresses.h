// Points a Lookup at tensors.
#pragma once

#include "torch/operator_context.h"
#include "torch/request.h"

namespace dense_emb {

void place_inputs(Lookup& lookup, const Inputs& inputs, OperatorContext& context);
void place_tables(Lookup& lookup, const Tensors& weights, bool flat, OperatorContext& context);
void place_output(Lookup& lookup, const Tensor& output);

// Autograd may pass a gradient of any strides. One with adjacent columns is read in place; any
// other is copied once.
void place_output_gradient(Lookup& lookup, const Tensor& gradient, OperatorContext& context);

}  // namespace dense_emb
