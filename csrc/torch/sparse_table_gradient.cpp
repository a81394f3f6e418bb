// The backward for the tables, with only the rows in use.
#include "core/message.h"
#include "torch/table_gradient.h"

namespace dense_emb {
namespace {

void sparse_table_gradient(const Layout& layout, const Inputs& inputs,
                           const TableGradientArguments& arguments, Stack& stack) {
  require(!layout.flat, "flat weights have no sparse gradient");
  TableGradient sum(layout, inputs, arguments);
  Tensors all_rows, all_values;
  const auto allocate = [&](int32_t table, int64_t count) -> SparseGradient::Memory {
    if (!sum.is_wanted(table)) return {};
    const Tensor& rows = all_rows.emplace_back(
        sum.context.new_tensor(Purpose::kGradient, {count}, ScalarType::Long));
    const Tensor& values = all_values.emplace_back(sum.context.new_tensor(
        Purpose::kGradient, {count, layout.tables[table].width}, arguments.dtype));
    return {reinterpret_cast<int64_t*>(address_of(rows)), address_of(values)};
  };
  sum.sum_into(SparseGradient{allocate});
  stack.give(all_rows, all_values);
}

const TableGradientOverloads<sparse_table_gradient> kOverloads("sparse_table_gradient",
                                                               "(Tensor[], Tensor[])");

}  // namespace
}  // namespace dense_emb
