// The forward.
#include "torch/pool.h"

#include <cstdlib>
#include <cstring>

#include "torch/addresses.h"
#include "torch/backends.h"
#include "torch/plan.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

bool sync_errors_requested() {
  const char* value = std::getenv("DENSE_EMB_SYNC_ERRORS");
  return value && *value && std::strcmp(value, "0") != 0;
}

}  // namespace

Pooled pool(const Layout& layout, const Inputs& inputs, const Tensors& weights,
            ScalarType output_dtype, const FaultOptions& faults, Encoding encoding) {
  Request request(layout, inputs, &weights, encoding);
  OperatorContext context(request.device());
  Backend& backend = backend_for(request.device());
  if (faults.report) {
    if (const Fault earlier = backend.take_fault(false, context)) raise_from_earlier_call(earlier);
  }
  Lookup& lookup = request.lookup;
  place_inputs(lookup, inputs, context);
  place_tables(lookup, weights, layout.flat, context);
  Pooled pooled = {context.new_tensor(Purpose::kOutput, request.output_shape(), output_dtype), {}};
  place_output(lookup, pooled.output);
  // Any ids without bags are a fault, which a GPU raises later. No kernel writes their rows.
  if (layout.is_unpooled && lookup.slices.empty()) torch::stable::fill_(pooled.output, 0);
  if (layout.uses_max) {
    pooled.max_indices =
        context.new_tensor(Purpose::kOutput, request.output_shape(), ScalarType::Int);
    lookup.max_indices = reinterpret_cast<int32_t*>(address_of(*pooled.max_indices));
  }

  raise_if(backend.pool(lookup, faults.report, context), faults.feature_names);
  if (faults.report && !backend.devices_that_keep_faults().empty() && sync_errors_requested()) {
    raise_if(backend.take_fault(true, context), faults.feature_names);
  }
  return pooled;
}

namespace {

void unbox(Stack stack) {
  Inputs inputs = {stack.take<Tensor>(), stack.take<Tensor>(), {}};
  auto layout = stack.take<LayoutArguments>();
  const auto weights = stack.take_tables();
  inputs.sample_weights = stack.take<MaybeTensor>();
  const auto output_dtype = stack.take<ScalarType>();
  stack.take<bool>();  // `sparse` concerns only the backward
  const FaultOptions faults = {stack.take<bool>(), stack.take<std::string>()};
  auto [output, max_indices] =
      pool(Layout(std::move(layout)), inputs, weights, output_dtype, faults);
  if (!max_indices) {
    max_indices = allocate(Purpose::kOutput, {0}, ScalarType::Int, device_of(output));
  }
  stack.give(output, *max_indices);
}

template <bool kWithMaxIndices>
void unbox_planned(Stack stack) {
  const auto handle = stack.take<int64_t>();
  Inputs inputs = {stack.take<Tensor>(), stack.take<MaybeTensor>(), stack.take<MaybeTensor>()};
  const auto weights = stack.take_tables();
  const auto plan = use_plan(handle, inputs);
  const Pooled pooled =
      pool(plan->layout, inputs, weights, plan->output_dtype, plan->faults, plan->encoding);
  if constexpr (kWithMaxIndices) {
    stack.give(pooled.output, pooled.max_indices.value());
  } else {
    stack.give(pooled.output);
  }
}

// Gives the portable path the same checks as the kernels.
void check_arguments(Stack stack) {
  Inputs inputs = {stack.take<Tensor>(), stack.take<Tensor>(), {}};
  auto layout = stack.take<LayoutArguments>();
  const auto weights = stack.take_tables();
  inputs.sample_weights = stack.take<MaybeTensor>();
  Request(Layout(std::move(layout)), inputs, &weights);
}

const std::string kArguments =
    "Tensor[] weights, Tensor? sample_weights, ScalarType output_dtype, bool sparse, "
    "bool report_faults, str feature_names) -> (Tensor, Tensor)";
const std::string kPlanned = "Tensor? sample_weights, Tensor[] weights) -> ";

const Overload kOverloads[] = {
    Overload(with_layout("pool", kArguments), boxed<unbox>, Overload::kWithKernels),
    Overload(with_layout("portable_pool", kArguments)),
    Overload(with_layout("pool_scaled_by_frequency", kArguments)),
    Overload(with_layout("check_arguments", "Tensor[] weights, Tensor? sample_weights) -> ()"),
             boxed<check_arguments>),
    Overload(with_plan("pool.planned", kPlanned + "Tensor"), boxed<unbox_planned<false>>),
    Overload(with_plan("pool.planned_with_max_indices", kPlanned + "(Tensor, Tensor)"),
             boxed<unbox_planned<true>>),
};

}  // namespace
}  // namespace dense_emb
