// The operators of dynamic tables. _ops/vocabulary.py says what each does.
#include "core/message.h"
#include "core/xxh64.h"
#include "torch/addresses.h"
#include "torch/backends.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

constexpr int64_t kHeaderSlots = sizeof(Vocabulary::Header) / sizeof(Slot);

// Refuses all but a packed, aligned array of `type`: 1-D, or with so many `columns`.
char* checked_address(const Tensor& tensor, const char* name, ScalarType type, DeviceId device,
                      int64_t columns = 0) {
  if (!(device_of(tensor) == device)) {
    throw ValueError(message(name, " is on device ", name_of(device_of(tensor)),
                             ", but the ids are on ", name_of(device),
                             "; all tensors must be on one device"));
  }
  const SizesRef sizes = tensor.sizes();
  const bool fits = tensor.layout() == torch::headeronly::Layout::Strided &&
                    tensor.scalar_type() == type && tensor.is_contiguous() &&
                    (columns ? sizes.size() == 2 && sizes[1] == columns : sizes.size() == 1);
  char* const address = fits ? address_of(tensor) : nullptr;
  if (!fits || reinterpret_cast<uintptr_t>(address) % tensor.element_size() != 0) {
    throw ValueError(message(name, " is damaged: it is ", name_of(tensor.scalar_type()),
                             " of shape ", name_of(sizes), ", or is not contiguous"));
  }
  return address;
}

Vocabulary describe_vocabulary(const Tensor& tensor, DeviceId device, bool writes) {
  const char* const name = "a dynamic table's vocabulary";
  char* data = checked_address(tensor, name, ScalarType::Long, device, 2);
  const int64_t slots = tensor.size(0) - kHeaderSlots;
  require(0 < slots && slots <= INT32_MAX && slots % Vocabulary::kBucketSlots == 0, name,
          " is damaged: it has ", slots, " slots");
  if (writes) data = writable_address(tensor);
  return {reinterpret_cast<Vocabulary::Header*>(data), reinterpret_cast<Slot*>(data) + kHeaderSlots,
          slots};
}

// What the operators that search a batch all take.
struct SearchArguments {
  explicit SearchArguments(Stack& stack)
      : inputs{stack.take<Tensor>(), stack.take<Tensor>(), {}},
        feature_vocabularies(stack.take<Sizes>()),
        batch_sizes(stack.take<std::optional<Sizes>>().value_or(Sizes())),
        spare_indices(stack.take<bool>()),
        vocabularies(stack.take_tables()) {}

  // The lookup's own checks, of a layout in which every feature reads one empty table.
  Request check() const {
    const size_t count = feature_vocabularies.size();
    const Layout layout({{0, 1},
                         Sizes(count),
                         Sizes(count),
                         Sizes(count, -1),
                         batch_sizes,
                         {},
                         false,
                         spare_indices});
    return {layout, inputs, nullptr};
  }

  Inputs inputs;
  Sizes feature_vocabularies;
  Sizes batch_sizes;
  bool spare_indices;
  Tensors vocabularies;
};

// The results, and for kMark its status. kUnmark takes the `entries` that kMark gave.
Tensors find_ids(const SearchArguments& given, Finding finding, const Tensor* entries = nullptr) {
  Request request = given.check();
  const DeviceId device = request.device();
  OperatorContext context(device);
  Lookup& lookup = request.lookup;
  place_inputs(lookup, given.inputs, context);

  IdSearch search = {lookup.ids, lookup.bags, {}, {}, finding, nullptr, nullptr};
  for (const Tensor& tensor : given.vocabularies) {
    search.vocabularies.push_back(describe_vocabulary(tensor, device, finding >= Finding::kMark));
  }
  for (const Slice& slice : lookup.slices) {
    const int64_t number = given.feature_vocabularies[slice.feature];
    require(number < static_cast<int64_t>(search.vocabularies.size()), "feature ", slice.feature,
            " reads vocabulary ", number, ", but there are ", search.vocabularies.size());
    const Vocabulary vocabulary = number < 0 ? Vocabulary{} : search.vocabularies[number];
    if (search.runs.empty() || search.runs.back().vocabulary.header != vocabulary.header) {
      search.runs.push_back({vocabulary, slice.first_bag});
    }
  }
  search.runs.push_back({{}, lookup.bags.count});

  const int64_t count = lookup.bags.id_count;
  if (entries) {
    checked_address(*entries, "entries", ScalarType::Long, device);
    require(entries->size(0) == count, "entries must have one element for each id");
  }
  // No user sees the results, so they can come from the CPU's cache.
  Tensors results = {entries ? *entries
                             : context.new_tensor(Purpose::kWorkspace, {count}, ScalarType::Long)};
  search.results = reinterpret_cast<int64_t*>(address_of(results[0]));
  if (finding == Finding::kMark) {
    results.push_back(context.new_tensor(Purpose::kOutput, {sizeof(MarkStatus) / sizeof(int64_t)},
                                         ScalarType::Long));
    search.status = reinterpret_cast<MarkStatus*>(address_of(results[1]));
  }
  raise_if(backend_for(device).find_ids(search, context));
  return results;
}

template <Finding kFinding>
void unbox_find(Stack stack) {
  stack.give(find_ids(SearchArguments(stack), kFinding)[0]);
}

void unbox_mark(Stack stack) {
  const Tensors results = find_ids(SearchArguments(stack), Finding::kMark);
  stack.give(results[0], results[1]);
}

void unbox_unmark(Stack stack) {
  const SearchArguments given(stack);
  const auto entries = stack.take<Tensor>();
  find_ids(given, Finding::kUnmark, &entries);
}

void unbox_check(Stack stack) { SearchArguments(stack).check(); }

void unbox_insert(Stack stack) {
  const auto vocabulary = stack.take<Tensor>(), pairs = stack.take<Tensor>();
  const DeviceId device = device_of(pairs);
  checked_address(pairs, "pairs", ScalarType::Long, device, 2);
  require(pairs.size(0) <= kMaxIds, "a call inserts at most 2^31 - 1 ids");
  OperatorContext context(device);
  backend_for(device).insert_ids(
      {describe_vocabulary(vocabulary, device, true),
       reinterpret_cast<const Slot*>(address_of(pairs)), static_cast<int32_t>(pairs.size(0))},
      context);
}

void unbox_draw(Stack stack) {
  const auto ids = stack.take<Tensor>();
  const auto width = stack.take<int64_t>(), seed = stack.take<int64_t>();
  const auto quantiles = stack.take<Tensor>();
  const auto deviation = stack.take<double>();
  const DeviceId device = device_of(ids);
  checked_address(ids, "ids", ScalarType::Long, device);
  checked_address(quantiles, "quantiles", ScalarType::Float, device);
  require(quantiles.size(0) == RowDrawing::kQuantiles && 1 <= width && width <= kMaxIds,
          "draw_rows needs 4,096 quantiles, and a width from 1 to 2^31 - 1");
  OperatorContext context(device);
  const Tensor rows = context.new_tensor(Purpose::kOutput, {ids.size(0), width}, ScalarType::Float);
  backend_for(device).draw_rows(
      {reinterpret_cast<const int64_t*>(address_of(ids)), ids.size(0), static_cast<int32_t>(width),
       static_cast<uint64_t>(seed), reinterpret_cast<const float*>(address_of(quantiles)),
       static_cast<float>(deviation), reinterpret_cast<float*>(address_of(rows))},
      context);
  stack.give(rows);
}

// Exported programs store `find_rows`. An AOTInductor package passes None for an empty list.
const std::string kBatch =
    "(Tensor indices, Tensor offsets, int[] feature_vocabularies, SymInt[]? batch_sizes, "
    "bool spare_indices, ";
constexpr auto kKernels = Overload::kWithKernels;

const Overload kOverloads[] = {
    Overload("find_rows" + kBatch + "Tensor[] vocabularies) -> Tensor",
             boxed<unbox_find<Finding::kRows>>, kKernels),
    Overload("find_entries" + kBatch + "Tensor[] vocabularies) -> Tensor",
             boxed<unbox_find<Finding::kEntries>>, kKernels),
    Overload("mark_ids" + kBatch + "Tensor(a!)[] vocabularies) -> (Tensor, Tensor)",
             boxed<unbox_mark>, kKernels),
    Overload("unmark_ids" + kBatch + "Tensor(a!)[] vocabularies, Tensor entries) -> ()",
             boxed<unbox_unmark>, kKernels),
    Overload("check_search" + kBatch + "Tensor[] vocabularies) -> ()", boxed<unbox_check>),
    Overload("insert_ids(Tensor(a!) vocabulary, Tensor pairs) -> ()", boxed<unbox_insert>,
             kKernels),
    Overload("draw_rows(Tensor ids, int width, int seed, Tensor quantiles, float std) -> Tensor",
             boxed<unbox_draw>, kKernels),
};

}  // namespace

int64_t hash_string(std::string_view text) { return xxh64(text); }

}  // namespace dense_emb
