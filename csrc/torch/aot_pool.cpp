// `pool` as an AOTInductor package calls it. A package passes None for an empty list, which the
// released schema does not allow. Packages store this schema, so only add to it, with defaults.
#include "torch/pool.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

void unbox(Stack stack) {
  const auto list = [&] { return stack.take<std::optional<Sizes>>().value_or(Sizes()); };
  Inputs inputs = {stack.take<Tensor>(), stack.take<Tensor>(), {}};
  LayoutArguments layout = {
      list(), list(), list(), list(), list(), list(), stack.take<bool>(), stack.take<bool>()};
  const auto weights = stack.take_tables();
  inputs.sample_weights = stack.take<std::optional<Tensor>>();
  const auto output_dtype = stack.take<std::string>();
  const FaultOptions faults = {stack.take<bool>(), stack.take<std::string>()};
  stack.give(
      pool(Layout(std::move(layout)), inputs, weights, dtype_named(output_dtype), faults).output);
}

const Overload kOverload(
    "aot_pool(Tensor indices, Tensor offsets, SymInt[]? table_shapes, int[]? feature_tables, "
    "int[]? feature_modes, SymInt[]? feature_padding, SymInt[]? batch_sizes, int[]? row_shards, "
    "bool flat, bool spare_indices, Tensor[] weights, Tensor? sample_weights, "
    "str output_dtype, bool report_faults, str feature_names) -> Tensor",
    boxed<unbox>);

}  // namespace
}  // namespace dense_emb
