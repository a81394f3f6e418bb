// The norm of each table's gradient, which is summed row by row and never stored.
#include <cmath>

#include "core/message.h"
#include "torch/summed_sources.h"

namespace dense_emb {
namespace {

// One float64 for each of `weights`, whose values are not read.
void gradient_norms(Stack stack) {
  GradientSources sources(stack);
  const auto weights = stack.take<Tensors>();
  const auto order = stack.take<double>();
  sources.find_layouts();
  require(order == 1 || order == 2 || order == INFINITY, "order is ", order,
          ", but must be 1, 2 or inf");
  SummedSources sum(sources, weights);
  OperatorContext context(sum.request().device());
  sum.place(context);
  const int64_t tables = sum.tables().size(), wanted = weights.size();
  Tensor norms = context.new_tensor(Purpose::kOutput, {tables}, ScalarType::Double);
  sum.sum_into(GradientNorms{order == 1   ? GradientNorms::kOne
                             : order == 2 ? GradientNorms::kTwo
                                          : GradientNorms::kInfinity,
                             reinterpret_cast<double*>(address_of(norms))},
               context);
  stack.give(tables == wanted ? norms : torch::stable::narrow(norms, 0, 0, wanted));
}

const Overload kOverload(with_sources("gradient_norms", "Tensor[] weights, float order) -> Tensor"),
                         boxed<gradient_norms>);

}  // namespace
}  // namespace dense_emb
