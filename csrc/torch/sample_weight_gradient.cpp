// The backward for the sample weights.
#include "core/message.h"
#include "torch/addresses.h"
#include "torch/backends.h"
#include "torch/plan.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

// Has the shape of the indices.
Tensor sample_weight_gradient(const Layout& layout, const Inputs& inputs,
                              const Tensor& output_gradient, const Tensors& weights,
                              ScalarType dtype) {
  Request request(layout, inputs, &weights);
  require(!layout.uses_max, "mode 'max' has no sample weights");
  require(!layout.is_unpooled, "a lookup without pooling has no sample weights");
  request.check_like_output(output_gradient, "output_gradient");
  OperatorContext context(request.device());
  Lookup& lookup = request.lookup;
  place_inputs(lookup, inputs, context);
  place_tables(lookup, weights, layout.flat, context);
  place_output_gradient(lookup, output_gradient, context);
  const Tensor gradient = context.new_tensor(Purpose::kOutput, sizes_of(inputs.indices), dtype);
  const FloatArray result = {address_of(gradient), kernel_dtype(dtype)};
  raise_if(backend_for(request.device()).sample_weight_gradient(lookup, result, context));
  return gradient;
}

void unbox(Stack stack) {
  const Inputs inputs = {stack.take<Tensor>(), stack.take<Tensor>(), {}};
  auto layout = stack.take<LayoutArguments>();
  const auto output_gradient = stack.take<Tensor>();
  const auto weights = stack.take_tables();
  const auto dtype = stack.take<ScalarType>();
  stack.give(
      sample_weight_gradient(Layout(std::move(layout)), inputs, output_gradient, weights, dtype));
}

void unbox_planned(Stack stack) {
  const auto handle = stack.take<int64_t>();
  Inputs inputs = {stack.take<Tensor>(), stack.take<MaybeTensor>(), {}};
  const auto output_gradient = stack.take<Tensor>();
  const auto weights = stack.take_tables();
  const auto dtype = stack.take<ScalarType>();
  const auto plan = use_plan(handle, inputs);
  stack.give(sample_weight_gradient(plan->layout, inputs, output_gradient, weights, dtype));
}

const std::string kName = "sample_weight_gradient";
const std::string kArguments =
    "Tensor output_gradient, Tensor[] weights, ScalarType dtype) -> Tensor";

const Overload kOverloads[] = {
    Overload(with_layout(kName, kArguments), boxed<unbox>, Overload::kWithKernels),
    Overload(with_layout("portable_" + kName, kArguments)),
    Overload(with_plan(kName + ".planned", kArguments), boxed<unbox_planned>),
};

}  // namespace
}  // namespace dense_emb
