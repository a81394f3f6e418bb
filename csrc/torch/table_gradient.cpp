// The backward for the tables, and its dense destination.
#include "torch/table_gradient.h"

#include <algorithm>

#include "core/message.h"
#include "torch/addresses.h"
#include "torch/backends.h"

namespace dense_emb {

TableGradient::TableGradient(const Layout& layout, const Inputs& inputs,
                             const TableGradientArguments& arguments)
    : request(layout, inputs, nullptr), context(request.device()), wanted_(arguments.wanted) {
  request.check_like_output(arguments.output_gradient, "output_gradient");
  place_inputs(request.lookup, inputs, context);
  place_output_gradient(request.lookup, arguments.output_gradient, context);
  if (layout.uses_max) place_max_indices(arguments.max_indices);
  select_tables(layout.flat, arguments.dtype);
}

bool TableGradient::is_wanted(int64_t table) const {
  return !wanted_ || std::binary_search(wanted_->begin(), wanted_->end(), table);
}

void TableGradient::sum_into(const GradientDestination& destination) {
  raise_if(backend_for(request.device()).table_gradient(request.lookup, destination, context));
}

// The released schemas call them `winners`.
void TableGradient::place_max_indices(const std::optional<Tensor>& max_indices) {
  require(max_indices.has_value(), "mode 'max' needs the indices that the forward returned");
  request.check_like_output(*max_indices, "winners");
  if (max_indices->scalar_type() != ScalarType::Int) throw TypeError("winners must be torch.int32");
  request.lookup.max_indices = reinterpret_cast<int32_t*>(
      address_of(context.keep(torch::stable::contiguous(context.readable(*max_indices)))));
}

// A table whose gradient is not wanted gets no rows, so the kernels skip it.
void TableGradient::select_tables(bool flat, ScalarType dtype) {
  Lookup& lookup = request.lookup;
  if (wanted_) {
    const Sizes& wanted = *wanted_;
    const int64_t count = lookup.tables.size();
    const bool in_order =
        std::adjacent_find(wanted.begin(), wanted.end(), std::greater_equal<>()) == wanted.end() &&
        (wanted.empty() || (wanted.front() >= 0 && wanted.back() < count));
    if (flat ? wanted != Sizes{0} : !in_order) {
      throw ValueError(message("wanted is ", name_of(wanted), ", but must list weights in order"));
    }
  }
  lookup.table_dtype = kernel_dtype(dtype);
  for (size_t t = 0; t < lookup.tables.size(); ++t) {
    Table& table = lookup.tables[t];
    table.column_stride = size_of(lookup.table_dtype);
    table.row_stride = table.width * table.column_stride;
    if (!flat && !is_wanted(t)) table.rows = 0;
  }
}

namespace {

void table_gradient(const Layout& layout, const Inputs& inputs,
                    const TableGradientArguments& arguments, Stack& stack) {
  TableGradient sum(layout, inputs, arguments);
  Lookup& lookup = sum.request.lookup;
  Tensors gradients;
  const auto add_gradient = [&](const Sizes& shape) {
    gradients.push_back(sum.context.new_tensor(Purpose::kGradient, shape, arguments.dtype));
  };
  if (layout.flat) {
    add_gradient({layout.flat_size});
    place_tables(lookup, gradients, true, sum.context);
  } else {
    gradients.reserve(lookup.tables.size());
    for (size_t t = 0; t < lookup.tables.size(); ++t) {
      if (!sum.is_wanted(t)) continue;
      Table& table = lookup.tables[t];
      add_gradient({table.rows, table.width});
      table.data = address_of(gradients.back());
    }
  }
  sum.sum_into(DenseGradient{});
  stack.give(gradients);
}

const TableGradientOverloads<table_gradient> kOverloads("table_gradient", "Tensor[]");

}  // namespace
}  // namespace dense_emb
