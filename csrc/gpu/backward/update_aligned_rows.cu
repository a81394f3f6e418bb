// The update's kernels for each rule. They hold full vectors alone, which keeps them small.
#include "gpu/backward/update_rows.h"

namespace dense_emb::gpu {
namespace {

template <Rule kRule>
void sum_for_rule(const RunSummer::Panel& panel, const UpdateRows<AnyStep>& update) {
  const auto sum = [&](auto step) {
    panel.sum_runs(UpdateRows<decltype(step)>{
        {{}, step, update.tables, update.measures, update.skipped_columns}});
  };
  const DType dtype = update.step.table_dtype;
  dtype == DType::kFloat32 ? sum(AlignedStep<kRule, 4>{false})
                           : sum(AlignedStep<kRule, 2>{dtype == DType::kFloat16});
}

}  // namespace

void sum_aligned_runs(const RunSummer::Panel& panel, const UpdateRows<AnyStep>& update) {
  switch (update.step.rule) {
    case Rule::kSgd:
      return sum_for_rule<Rule::kSgd>(panel, update);
    case Rule::kAdagrad:
      return sum_for_rule<Rule::kAdagrad>(panel, update);
    case Rule::kRowwiseAdagrad:
      return sum_for_rule<Rule::kRowwiseAdagrad>(panel, update);
    case Rule::kSparseAdam:
      return sum_for_rule<Rule::kSparseAdam>(panel, update);
  }
}

}  // namespace dense_emb::gpu
