// What every operator that sums a table gradient does, whatever the destination of its rows.
#pragma once

#include "torch/operator_context.h"
#include "torch/plan.h"
#include "torch/registration.h"

namespace dense_emb {

struct TableGradientArguments {
  Tensor output_gradient;
  std::optional<Tensor> max_indices;
  std::optional<Sizes> wanted;  // which weights get a gradient, in order; by default all
  ScalarType dtype;
};

class TableGradient {
 public:
  // Checks and places all but the tables. Those are contiguous, and have no address yet.
  TableGradient(const Layout& layout, const Inputs& inputs,
                const TableGradientArguments& arguments);

  bool is_wanted(int64_t table) const;
  void sum_into(const GradientDestination& destination);

  Request request;
  OperatorContext context;

 private:
  void place_max_indices(const std::optional<Tensor>& max_indices);
  void select_tables(bool flat, ScalarType dtype);

  const std::optional<Sizes>& wanted_;
};

// The overloads of such an operator. `kOperator` takes the stack last, and gives its results to it.
template <auto kOperator>
class TableGradientOverloads {
 public:
  TableGradientOverloads(const std::string& name, const std::string& results) {
    const std::string released =
        "Tensor output_gradient, Tensor? sample_weights, Tensor winners, int[] wanted, "
        "ScalarType dtype) -> " +
        results;
    const std::string planned =
        "Tensor? sample_weights, Tensor output_gradient, Tensor? max_indices, int[]? wanted) -> " +
        results;
    Overload(with_layout(name, released), boxed<unbox>, Overload::kWithKernels);
    Overload(with_layout("portable_" + name, released), nullptr);
    Overload(with_plan(name + ".planned", planned), boxed<unbox_planned>);
  }

 private:
  static void unbox(Stack stack) {
    Inputs inputs = {stack.take<Tensor>(), stack.take<Tensor>(), {}};
    auto layout = stack.take<LayoutArguments>();
    auto output_gradient = stack.take<Tensor>();
    inputs.sample_weights = stack.take<MaybeTensor>();
    const TableGradientArguments arguments = {std::move(output_gradient), stack.take<Tensor>(),
                                              stack.take<Sizes>(), stack.take<ScalarType>()};
    kOperator(Layout(std::move(layout)), inputs, arguments, stack);
  }

  static void unbox_planned(Stack stack) {
    const auto handle = stack.take<int64_t>();
    Inputs inputs = {stack.take<Tensor>(), stack.take<MaybeTensor>(), stack.take<MaybeTensor>()};
    TableGradientArguments arguments = {
        stack.take<Tensor>(), stack.take<MaybeTensor>(), stack.take<std::optional<Sizes>>(), {}};
    const auto plan = use_plan(handle, inputs);
    arguments.dtype = plan->table_dtype;
    kOperator(plan->layout, inputs, arguments, stack);
  }
};

}  // namespace dense_emb
