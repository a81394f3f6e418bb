#include "torch/summed_sources.h"

#include "core/message.h"
#include "torch/addresses.h"
#include "torch/backends.h"
#include "torch/plan.h"

namespace dense_emb {
namespace {

// Row 0 of an unpooled source's gradient belongs to its first id, not to the call's.
void move_back(Slice& slice, int64_t ids) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(slice.pooled) - ids * slice.pooled_stride;
  slice.pooled = reinterpret_cast<char*>(address);
  slice.packed_offset -= ids * slice.packed_stride;
}

int32_t* place_max_indices(const std::optional<Tensor>& given, int64_t count,
                           const Request& request, OperatorContext& context) {
  require(given.has_value(), "mode 'max' needs the indices that the forward returned");
  request.check_placement(*given, "max_indices");
  if (given->scalar_type() != ScalarType::Int) throw TypeError("max_indices must be torch.int32");
  require(given->numel() == count, "max_indices has ", given->numel(), " elements, but needs ",
          count);
  return reinterpret_cast<int32_t*>(
      address_of(context.keep(torch::stable::contiguous(context.readable(*given)))));
}

}  // namespace

std::string with_sources(const std::string& name, const std::string& rest) {
  return name +
         ".planned(int[] plans, Tensor indices, Tensor? offsets, Tensor? sample_weights, "
         "bool include_last_offset, Tensor? max_indices, Tensor[] output_gradients, "
         "int[] sizes, int[] tables, " +
         rest;
}

GradientSources::GradientSources(Stack& stack)
    : plans(stack.take<Sizes>()),
      inputs{stack.take<Tensor>(), stack.take<MaybeTensor>(), stack.take<MaybeTensor>(),
             stack.take<bool>()},
      max_indices(stack.take<MaybeTensor>()),
      output_gradients(stack.take<Tensors>()),
      sizes(stack.take<Sizes>()),
      tables(stack.take<Sizes>()) {}

void GradientSources::find_layouts() {
  for (const int64_t handle : plans) {
    const auto plan = find_plan(handle);
    layouts.emplace_back(plan, &plan->layout);
  }
}

SummedSources::SummedSources(const GradientSources& sources, const Tensors& weights)
    : sources_(sources),
      request_(sources.inputs, !sources.layouts.empty() && sources.layouts.back()->spare_indices),
      weight_count_(weights.size()) {
  require(sources.layouts.size() == sources.output_gradients.size(),
          "each plan needs one output gradient");
  require(sources.layouts.empty() || sources.sizes.size() + 2 == 2 * sources.layouts.size(),
          "each plan but the last needs two sizes");
  request_.check_weights(weights);
  describe_tables(weights);
  match_tables(weights);
  const ScalarType type = weights[0].scalar_type();
  if (type != ScalarType::Double) request_.lookup.table_dtype = kernel_dtype(type);
}

void SummedSources::describe_tables(const Tensors& weights) {
  tables().reserve(weights.size() + 1);
  int64_t total_rows = 0;
  for (size_t t = 0; t < weights.size(); ++t) {
    const SizesRef shape = weights[t].sizes();
    if (shape.size() != 2 || shape[1] > kMaxIds) {
      throw ValueError(message("weights[", t, "] has shape ", name_of(shape),
                               ", but must be 2-D, with a width of at most 2^31 - 1"));
    }
    const int64_t rows = shape[1] == 0 ? 0 : shape[0];
    require(rows <= kMaxRows - total_rows,
            "weights has too many rows: a call takes at most 2^32 - 2 rows over all its tables");
    total_rows += rows;
    tables().push_back({nullptr, 0, 0, static_cast<int32_t>(std::max<int64_t>(shape[1], 1)),
                        static_cast<uint32_t>(rows), 0, static_cast<uint32_t>(rows)});
  }
}

// A table takes from its sources which ids name its rows.
void SummedSources::match_tables(const Tensors& weights) {
  std::vector<bool> matched(weight_count_);
  size_t next = 0;
  for (const auto& layout : sources_.layouts) {
    for (const Table& looked_up : layout->tables) {
      require(next < sources_.tables.size(), "tables needs one entry for each table of each plan");
      const int64_t number = sources_.tables[next++];
      if (number == -1) continue;
      require(static_cast<size_t>(number) < weight_count_, "a gradient is for table ", number,
              ", but there are ", weight_count_);
      Table& table = tables()[number];
      if (looked_up.rows != table.rows || (looked_up.width != table.width && table.rows > 0)) {
        throw ValueError(message("weights[", number, "] has shape ",
                                 name_of(weights[number].sizes()), ", but its gradient has [",
                                 looked_up.rows, ", ", looked_up.width, "]"));
      }
      require(!matched[number] ||
                  (looked_up.first_row == table.first_row && looked_up.id_limit == table.id_limit),
              "the gradients of weights[", number, "] differ in their row_shards");
      matched[number] = true;
      table.first_row = looked_up.first_row;
      table.id_limit = looked_up.id_limit;
    }
  }
  require(next == sources_.tables.size(), "tables needs one entry for each table of each plan");
}

int32_t SummedSources::unused_table() {
  if (tables().size() == weight_count_) tables().push_back({nullptr, 0, 0, 1, 0, 0, 0});
  return static_cast<int32_t>(weight_count_);
}

void SummedSources::place(OperatorContext& context) {
  Lookup& lookup = request_.lookup;
  std::vector<Slice> slices;
  const int64_t* numbers = sources_.tables.data();
  int64_t first_bag = 0, first_id = 0, first_element = 0;
  bool uses_max = false;
  for (size_t s = 0; s < sources_.layouts.size(); ++s) {
    const Layout& layout = *sources_.layouts[s];
    const Tensor& gradient = sources_.output_gradients[s];
    const bool is_last = s + 1 == sources_.layouts.size();
    const bool has_spare_bag = !is_last && layout.spare_indices;
    const int64_t bags_left = lookup.bags.count - first_bag - has_spare_bag;
    const int64_t bags = is_last ? bags_left : sources_.sizes[2 * s];
    const int64_t ids_left = lookup.bags.id_count - first_id;
    const int64_t ids = is_last ? ids_left : sources_.sizes[2 * s + 1];
    require(bags >= 0 && bags <= bags_left && ids >= 0 && ids <= ids_left,
            "the sources have more bags or ids than the batch");
    // They would fall into another source's last bag.
    require(s == 0 || bags > 0 || ids == 0 || layout.spare_indices,
            "a gradient is of a lookup that had ids but no bags");
    if (gradient.scalar_type() != sources_.output_gradients[0].scalar_type()) {
      throw TypeError("the output gradients must have one dtype");
    }
    request_.describe_slices(layout, bags, ids);
    request_.check_like_output(gradient, "output_gradient");
    place_output_gradient(lookup, gradient, context);
    if (s == 0) slices.reserve(lookup.slices.size());
    for (Slice slice : lookup.slices) {
      slice.first_bag += first_bag;
      slice.packed_offset += first_element;
      if (layout.is_unpooled) move_back(slice, first_id);
      slice.table = numbers[slice.table] < 0 ? unused_table() : numbers[slice.table];
      slices.push_back(slice);
    }
    first_bag += bags;
    first_id += ids;
    if (has_spare_bag) {
      slices.push_back({nullptr, 0, 0, 0, static_cast<int32_t>(first_bag++), 1, 0, unused_table(),
                        kAbsent, Mode::kSum});
    }
    numbers += layout.tables.size();
    first_element += gradient.numel();
    uses_max |= layout.uses_max;
  }
  require(first_bag == lookup.bags.count, "the output gradients have fewer bags than offsets");
  lookup.slices = std::move(slices);
  place_inputs(lookup, sources_.inputs, context);
  if (uses_max) {
    lookup.max_indices = place_max_indices(sources_.max_indices, first_element, request_, context);
  }
}

void SummedSources::sum_into(const GradientDestination& destination, OperatorContext& context) {
  raise_if(backend_for(request_.device()).table_gradient(request_.lookup, destination, context));
}

}  // namespace dense_emb
