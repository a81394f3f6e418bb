// An optimizer's step. Every check, and all workspace, comes before the first write.
#include "torch/update_tables.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/message.h"
#include "torch/summed_sources.h"

namespace dense_emb {
namespace {

// _core/rules.py and _ops/update_tables.py say what each means.
struct TableUpdates {
  static constexpr size_t kOptions = 9;  // UpdateOptions, with the place of `lr` in `scalars` or -1
  static constexpr size_t kSettings = 4;  // TableSettings

  Rule rule;
  Tensors weights;
  Tensors state;  // the first state of every table, then the second
  Tensors steps;
  Sizes settings;               // kSettings for each table
  std::vector<double> options;  // kOptions for each group of tables
  Sizes scale_places;           // each table's in `scalars`, or -1; or none at all
  Tensors scalars;
};

enum class Writes {
  kNow,
  kLater,           // in this thread's next `finish_queued_updates`
  kByPortablePath,  // only checks shapes, dtypes and devices, of any device and of float64 too
};

size_t state_count(Rule rule) { return rule == Rule::kRowwiseAdagrad ? 1 : column_states(rule); }

void check_lists(const TableUpdates& updates) {
  const int rule = static_cast<int>(updates.rule);
  require(rule >= 0 && updates.rule <= Rule::kSparseAdam, "there is no rule ", rule);
  const size_t tables = updates.weights.size(), states = state_count(updates.rule);
  require(updates.state.size() == tables * states, "this rule needs ", states,
          " state tensors for each table");
  require(
      updates.steps.size() == tables && updates.settings.size() == tables * TableUpdates::kSettings,
      "steps and settings need entries for each table");
}

bool elements_overlap(const Tensor& table) {
  const SizesRef sizes = table.sizes(), strides = table.strides();
  if (sizes[0] == 0 || sizes[1] == 0) return false;
  const int64_t divisor = std::gcd(strides[0], strides[1]);
  if (divisor == 0) return sizes[0] > 1 || sizes[1] > 1;
  // The fewest rows that span a whole number of columns, and that number.
  return strides[1] / divisor < sizes[0] && strides[0] / divisor < sizes[1];
}

// One table's part of the arguments.
class TableArguments {
 public:
  TableArguments(const TableUpdates& updates, size_t number)
      : updates_(updates),
        number_(number),
        weight_(updates.weights[number]),
        settings_(updates.settings.data() + number * TableUpdates::kSettings) {}

  void check(const Request& request, Writes writes) const {
    require(!elements_overlap(weight_), "weights[", number_,
            "] cannot be updated, since several of its elements share their memory");
    const bool is_double = weight_.scalar_type() == ScalarType::Double;
    const ScalarType sum_type = is_double ? ScalarType::Double : ScalarType::Float;
    for (size_t s = 0; s < state_count(updates_.rule); ++s) {
      check_kind(state(s), "the state of weights", sum_type, request);
      const SizesRef shape(weight_.sizes().data(), column_states(updates_.rule) > 0 ? 2 : 1);
      if (!state(s).sizes().equals(shape)) {
        throw ValueError(message("the state of weights[", number_, "] has shape ",
                                 name_of(state(s).sizes()), ", but must have ", name_of(shape)));
      }
      require(state(s).is_contiguous(), "the state of weights[", number_, "] must be contiguous");
    }
    check_number(updates_.steps[number_], "the step of weights", ScalarType::Long, request);
    require(
        static_cast<size_t>(settings_[kGroup]) < updates_.options.size() / TableUpdates::kOptions,
        "weights[", number_, "] has no options");
    if (const Tensor* lr = lr_tensor()) {
      check_number(*lr, "the lr of weights", sum_type, request);
    }
    if (const Tensor* scale = scale_tensor()) {
      // The portable path also serves devices that have no float64.
      const ScalarType type =
          writes == Writes::kByPortablePath ? scale->scalar_type() : ScalarType::Double;
      check_number(*scale, "the gradient scale of weights", type, request);
    }
  }

  // Adds the address of each tensor that the step writes to `written`.
  TableUpdate place(Table& table, OperatorContext& context,
                    std::vector<const char*>& written) const {
    const auto writable = [&](const Tensor& tensor) {
      char* address = writable_address(tensor);
      if (tensor.numel() > 0) written.push_back(address);
      return address;
    };
    const auto readable = [&](const Tensor* number) {
      return number ? address_of(context.readable(*number)) : nullptr;
    };
    const int64_t size = weight_.element_size();
    table.data = writable(weight_);
    table.row_stride = weight_.stride(0) * size;
    table.column_stride = table.width == 1 ? size : weight_.stride(1) * size;

    TableUpdate update = {};
    for (size_t s = 0; s < state_count(updates_.rule); ++s) {
      update.state[s] = reinterpret_cast<float*>(writable(state(s)));
    }
    update.step = reinterpret_cast<int64_t*>(writable(updates_.steps[number_]));
    update.gradient_scale = reinterpret_cast<const double*>(readable(scale_tensor()));
    update.lr_in_memory = reinterpret_cast<const float*>(readable(lr_tensor()));
    const double* option = options() + 2;
    update.lr = options()[0];
    update.lr_decay = *option++;
    update.beta1 = *option++;
    update.beta2 = *option++;
    update.eps = *option++;
    update.weight_decay = *option++;
    update.decoupled_weight_decay = *option++ != 0;
    update.stochastic_rounding = *option++ != 0;
    update.seed = settings_[kSeed];
    update.first_row = static_cast<uint32_t>(settings_[kFirstRow]);
    update.first_column = static_cast<uint32_t>(settings_[kFirstColumn]);
    return update;
  }

 private:
  enum Setting { kGroup, kSeed, kFirstRow, kFirstColumn };

  const Tensor& state(size_t which) const {
    return updates_.state[which * updates_.weights.size() + number_];
  }
  const double* options() const {
    return &updates_.options[settings_[kGroup] * TableUpdates::kOptions];
  }
  const Tensor* scalar(int64_t place) const {
    return place < 0 ? nullptr : &updates_.scalars.at(place);
  }
  const Tensor* lr_tensor() const { return scalar(static_cast<int64_t>(options()[1])); }
  const Tensor* scale_tensor() const {
    return updates_.scale_places.empty() ? nullptr : scalar(updates_.scale_places.at(number_));
  }

  void check_kind(const Tensor& tensor, const char* name, ScalarType type,
                  const Request& request) const {
    request.check_placement(tensor, name, number_);
    if (tensor.scalar_type() != type) {
      throw TypeError(message(name, "[", number_, "] is ", name_of(tensor.scalar_type()),
                              ", but must be ", name_of(type)));
    }
  }

  void check_number(const Tensor& tensor, const char* name, ScalarType type,
                    const Request& request) const {
    check_kind(tensor, name, type, request);
    require(tensor.numel() == 1, name, "[", number_, "] has ", tensor.numel(),
            " elements, but must have one");
  }

  const TableUpdates& updates_;
  const size_t number_;
  const Tensor& weight_;
  const int64_t* const settings_;
};

// For the table without rows that may follow the weights.
TableUpdate unused_update(OperatorContext& context) {
  const Tensor step = context.keep(context.new_tensor(Purpose::kWorkspace, {1}, ScalarType::Long));
  TableUpdate update = {};
  update.step = reinterpret_cast<int64_t*>(address_of(torch::stable::fill_(step, 0)));
  return update;
}

struct QueuedUpdate {
  GradientSources sources;
  TableUpdates updates;
};

thread_local std::vector<QueuedUpdate> queue;

// The calls in [others, end) run when this one is ready to write.
void run(const GradientSources& sources, const TableUpdates& updates, Writes writes,
         const QueuedUpdate* others = nullptr, const QueuedUpdate* end = nullptr) {
  check_lists(updates);
  SummedSources sum(sources, updates.weights);
  const size_t count = updates.weights.size();
  for (size_t t = 0; t < count; ++t) TableArguments(updates, t).check(sum.request(), writes);
  if (writes == Writes::kByPortablePath) return;

  OperatorContext context(sum.request().device());
  sum.place(context);
  OptimizerStep step = {updates.rule, {}};
  step.tables.reserve(sum.tables().size());
  std::vector<const char*> written;
  for (size_t t = 0; t < count; ++t) {
    step.tables.push_back(TableArguments(updates, t).place(sum.tables()[t], context, written));
  }
  std::sort(written.begin(), written.end());
  require(std::adjacent_find(written.begin(), written.end()) == written.end(),
          "two tables, or their states, share their memory; give the optimizer one of them");

  if (sum.tables().size() > count) step.tables.push_back(unused_update(context));
  if (others != end) {
    step.before_writes = [&] {
      context.run_as_caller(
          [&] { run(others->sources, others->updates, writes, others + 1, end); });
    };
  }
  sum.sum_into(std::move(step), context);
}

void update_tables(Stack stack) {
  GradientSources sources(stack);
  const TableUpdates updates = {static_cast<Rule>(stack.take<int64_t>()),
                                stack.take_tables(),
                                stack.take<Tensors>(),
                                stack.take<Tensors>(),
                                stack.take<Sizes>(),
                                stack.take<std::vector<double>>(),
                                stack.take<Sizes>(),
                                stack.take<Tensors>()};
  const auto writes = static_cast<Writes>(stack.take<int64_t>());
  sources.find_layouts();
  if (writes == Writes::kLater) return queue.push_back({sources, updates});
  run(sources, updates, writes);
}

const Overload kOverload(
    with_sources("update_tables",
                 "int rule, Tensor(a!)[] weights, Tensor(b!)[] state, Tensor(c!)[] steps, "
                 "int[] settings, float[] options, int[] scale_places, Tensor[] scalars, "
                 "int writes) -> ()"),
    boxed<update_tables>);

}  // namespace

void finish_queued_updates(bool write) {
  const std::vector<QueuedUpdate> calls = std::exchange(queue, {});
  if (!write || calls.empty()) return;
  run(calls[0].sources, calls[0].updates, Writes::kNow, calls.data() + 1,
      calls.data() + calls.size());
}

}  // namespace dense_emb
