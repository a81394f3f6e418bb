// The forward over quantized rows, for recorded graphs. Its schema suits an AOTInductor package,
// which passes None for an empty list.
#include "torch/pool.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

struct Arguments {
  explicit Arguments(Stack& stack)
      : inputs{stack.take<Tensor>(), stack.take<Tensor>(), {}},
        layout{stack.take<Sizes>(),
               stack.take<Sizes>(),
               stack.take<Sizes>(),
               stack.take<Sizes>(),
               stack.take<std::optional<Sizes>>().value_or(Sizes()),
               /*row_shards=*/{},
               /*flat=*/false,
               stack.take<bool>()},
        weights(stack.take_tables()),
        bits(stack.take<int64_t>()) {
    inputs.sample_weights = stack.take<MaybeTensor>();
  }

  Inputs inputs;
  LayoutArguments layout;
  Tensors weights;
  int64_t bits;
};

void unbox(Stack stack) {
  Arguments given(stack);
  const auto output_dtype = stack.take<std::string>();
  const FaultOptions faults = {stack.take<bool>(), stack.take<std::string>()};
  const Pooled pooled = pool(Layout(std::move(given.layout)), given.inputs, given.weights,
                             dtype_named(output_dtype), faults, encoding_of(given.bits));
  stack.give(pooled.output);
}

void check_arguments(Stack stack) {
  Arguments given(stack);
  Request(Layout(std::move(given.layout)), given.inputs, &given.weights, encoding_of(given.bits));
}

const std::string kArguments =
    "(Tensor indices, Tensor offsets, SymInt[] table_shapes, int[] feature_tables, "
    "int[] feature_modes, SymInt[] feature_padding, SymInt[]? batch_sizes, bool spare_indices, "
    "Tensor[] weights, int bits, Tensor? sample_weights";

const Overload kOverloads[] = {
    Overload("quantized_pool" + kArguments +
                 ", str output_dtype, bool report_faults, str feature_names) -> Tensor",
             boxed<unbox>, Overload::kWithKernels),
    Overload("check_quantized_arguments" + kArguments + ") -> ()", boxed<check_arguments>),
};

}  // namespace
}  // namespace dense_emb
