// Sorts a batch's ids by the rank that owns their rows.
#include "core/message.h"
#include "torch/addresses.h"
#include "torch/backends.h"
#include "torch/plan.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

std::vector<RoutedFeature> describe_features(const Layout& layout, const Lookup& lookup,
                                             int64_t ranks, bool by_id) {
  std::vector<RoutedFeature> features;
  auto slice = lookup.slices.begin();
  for (const Feature& feature : layout.features) {
    while (slice != lookup.slices.end() && size_t(slice->feature) < features.size()) ++slice;
    const int32_t first_bag = slice == lookup.slices.end() ? lookup.bags.count : slice->first_bag;
    const uint32_t rows = layout.tables[feature.table].id_limit;
    const auto shard_rows = static_cast<uint32_t>(std::max<int64_t>(ceil_div(rows, ranks), 1));
    features.push_back(
        {first_bag, rows, feature.padding, shard_rows, by_id || feature.mode == Mode::kMax});
  }
  return features;
}

// The arrays of `Routes`, in their order.
Tensors route_ids(const Layout& layout, const Inputs& inputs, int64_t ranks, bool by_id) {
  require(0 < ranks && ranks <= INT32_MAX, "the number of ranks must be positive, and fit 32 bits");
  Request request(layout, inputs, nullptr);
  OperatorContext context(request.device());
  Lookup& lookup = request.lookup;
  place_inputs(lookup, inputs, context);
  Tensors results;
  const auto array = [&](int64_t size) {
    results.push_back(context.new_tensor(Purpose::kOutput, {size}, ScalarType::Long));
    return reinterpret_cast<int64_t*>(address_of(results.back()));
  };
  const int64_t ids = lookup.bags.id_count, bags = lookup.bags.count;
  const int64_t lanes = ranks * layout.features.size();
  const Routes routes = {array(ids), array(ids + 1),  array(lanes + 1), array(ids),
                         array(ids), array(bags + 1), array(bags)};
  const Routing routing = {lookup.ids, lookup.bags, describe_features(layout, lookup, ranks, by_id),
                           static_cast<uint32_t>(ranks), routes};
  raise_if(backend_for(request.device()).route_ids(routing, context));
  return results;
}

void unbox_planned(Stack stack) {
  const auto handle = stack.take<int64_t>();
  Inputs inputs = {stack.take<Tensor>(), stack.take<MaybeTensor>(), {}};
  const auto ranks = stack.take<int64_t>();
  const auto by_id = stack.take<bool>();
  const auto plan = use_plan(handle, inputs);
  stack.give(route_ids(plan->layout, inputs, ranks, by_id));
}

// No program stores it, since what a rank sends depends on the ids.
const Overload kOverload(with_plan("route_ids.planned", "int ranks, bool by_id) -> Tensor[]"),
                         boxed<unbox_planned>);

}  // namespace
}  // namespace dense_emb
