// Describes the sources of several tables' gradients as one Lookup, so that a back end sums them
// all before it uses a row.
#pragma once

#include "torch/operator_context.h"
#include "torch/registration.h"
#include "torch/request.h"

namespace dense_emb {

// The backwards of one or more lookups, with their batches end to end. A source with spare indices
// is followed by one more bag, which holds those, unless it is the last source.
struct GradientSources {
  // Takes the arguments that `with_sources` names. `find_layouts` may throw, so it comes after all.
  explicit GradientSources(Stack& stack);
  void find_layouts();

  Sizes plans;
  Inputs inputs;
  std::optional<Tensor> max_indices;  // those of every source, end to end, if any has mode MAX
  Tensors output_gradients;
  Sizes sizes;   // the bags and the ids of each source but the last
  Sizes tables;  // for each table of each layout: its place in `weights`, or -1
  std::vector<std::shared_ptr<const Layout>> layouts;
};

// "name.planned(<the sources>, <rest>".
std::string with_sources(const std::string& name, const std::string& rest);

class SummedSources {
 public:
  // Checks everything, but reads only the shapes, dtypes and devices of `weights`.
  SummedSources(const GradientSources& sources, const Tensors& weights);

  const Request& request() const { return request_; }

  // A table for each weight, with no address yet. If some bags concern none of them, one more table
  // follows, which has no rows.
  std::vector<Table>& tables() { return request_.lookup.tables; }

  // Checks the sources' tensors and places them. OperatorContext it before `sum_into`.
  void place(OperatorContext& context);
  void sum_into(const GradientDestination& destination, OperatorContext& context);

 private:
  void describe_tables(const Tensors& weights);
  void match_tables(const Tensors& weights);
  int32_t unused_table();

  const GradientSources& sources_;
  Request request_;
  const size_t weight_count_;
};

}  // namespace dense_emb
