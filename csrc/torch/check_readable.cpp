// The operators' checks of counts and storage, for Python code that copies a tensor first.
#include "torch/registration.h"
#include "torch/request.h"

namespace dense_emb {
namespace {

void check_readable(Stack stack) {
  const Inputs inputs = {stack.take<Tensor>(), stack.take<MaybeTensor>(), {}, stack.take<bool>()};
  const auto others = stack.take<Tensors>();
  check_counts(inputs);
  check_storage(inputs.indices, "indices");
  if (inputs.offsets) check_storage(*inputs.offsets, "offsets");
  for (const Tensor& other : others) check_storage(other);
}

const Overload kOverload(
    "check_readable(Tensor indices, Tensor? offsets, bool include_last_offset, Tensor[] others)"
    " -> ()",
    boxed<check_readable>);

}  // namespace
}  // namespace dense_emb
