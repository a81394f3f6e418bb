// The norm of each table's gradient, which is summed row by row and never stored.
#include <cmath>

#include "core/message.h"
#include "torch/summed_sources.h"

namespace dense_emb {

Tensor gradient_norms(const GradientSources& sources, const Tensors& weights, double order) {
  require(order == 1 || order == 2 || order == INFINITY, "order is ", order,
          ", but must be 1, 2 or inf");
  SummedSources sum(sources, weights);
  Call call(sum.request().device());
  sum.place(call);
  const int64_t tables = sum.tables().size(), wanted = weights.size();
  Tensor norms = call.new_tensor(Purpose::kOutput, {tables}, ScalarType::Double);
  sum.sum_into(GradientNorms{order == 1   ? GradientNorms::kOne
                             : order == 2 ? GradientNorms::kTwo
                                          : GradientNorms::kInfinity,
                             reinterpret_cast<double*>(address_of(norms))},
               call);
  return tables == wanted ? norms : torch::stable::narrow(norms, 0, 0, wanted);
}

}  // namespace dense_emb
