// Each table's norm, from the measures of its rows, which are added in a fixed order.
#include "gpu/backward/sum_runs.h"

namespace dense_emb::gpu {
namespace {

// A table's entries are cut into parts of at least this size, within a bound on the blocks.
constexpr int64_t kEntriesPerPart = 16 * kBlockSize;
constexpr int64_t kMostParts = 256;
constexpr int64_t kMostBlocks = 8192;

// A measure is a sum of squares or of magnitudes, or the largest magnitude.
template <class Number>
DE_DEVICE Number combine_measures(GradientNorms::Order order, Number a, Number b) {
  if (order != GradientNorms::kInfinity) return a + b;
  return a != a || a > b ? a : b;
}

// The destination of the rows. Many cards are slow with doubles, so a tile is brought into range
// and measured in floats.
struct MeasureRows : PlainDestination {
  // As in an update, so that both see the same sums.
  static constexpr int most_columns(bool uses_max) { return uses_max ? 2 : 4; }

  GradientNorms::Order order;
  double* measures;  // by entry. One of each run holds its row's, and the others stay zeros

  template <int V>
  DE_DEVICE void finish_row(const KeyedTable&, const RowPart& part, float (&gradient)[V]) const {
    constexpr float kRange = GradientNorms::kSafeRange, kRescale = GradientNorms::kRescale;
    const auto combine = [&](auto a, auto b) { return combine_measures(order, a, b); };
    const bool squares = order == GradientNorms::kTwo;
    float largest = 0, value = 0;
    DE_UNROLL
    for (int v = 0; v < V; ++v) largest = fmaxf(largest, fabsf(gradient[v]));
    const bool is_huge = any_in(part.lanes, largest > kRange);
    const bool is_tiny = !any_in(part.lanes, largest >= 1 / kRange);
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      const float size = fabsf(gradient[v]) * (is_huge ? 1 / kRescale : is_tiny ? kRescale : 1);
      value = combine(value, squares ? size * size : size);
    }
    value = combine_lanes(part.lanes, value, combine);
    if (!is_first_of(part.lanes)) return;
    const double undo = is_huge ? kRescale : is_tiny ? 1 / kRescale : 1;
    double own = value * undo;
    if (squares) own *= undo;
    store(measures + part.entry, combine(load(measures + part.entry), own));  // with earlier tiles
  }
};

struct Total {
  GradientNorms::Order order;
  double value;

  DE_DEVICE void merge(const Total& other) { value = combine_measures(order, value, other.value); }
};

// A block for each part of each table, and a thread for every kBlockSize-th entry.
struct AddMeasures {
  struct Scratch {
    Total totals[kBlockSize / 2];
  };

  Descriptors<KeyedTable> tables;
  SortedIds sorted;
  const double* measures;
  GradientNorms::Order order;
  int32_t parts;
  double* totals;

  DE_DEVICE void operator()(int64_t block) const {
    const KeyedTable table = tables[block / parts];
    const int64_t part = block % parts;
    const int32_t first = sorted.lower_bound(0, sorted.count, table.first_key);
    const int64_t size = sorted.lower_bound(first, sorted.count, table.end_key()) - first;
    const int64_t end = first + size * (part + 1) / parts;
    Total total = {order, 0};
    for (int64_t i = first + size * part / parts + thread_index(); i < end; i += kBlockSize) {
      total.merge({order, load(measures + i)});
    }
    merge_groups(Groups::for_row(1), kBlockSize, total, shared<Scratch>());
    if (thread_index() == 0) store(totals + block, total.value);
  }
};

// A thread for each table.
struct FinishNorms {
  const double* totals;
  int32_t tables;
  int32_t parts;
  GradientNorms result;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t table = global_thread(block);
    if (table >= tables) return;
    double total = 0;
    for (int32_t part = 0; part < parts; ++part) {
      total = combine_measures(result.order, total, load(totals + table * parts + part));
    }
    store(result.norms + table, result.order == GradientNorms::kTwo ? sqrt(total) : total);
  }
};

}  // namespace

void launch_gradient_norms(const Lookup& lookup, const GradientSources& sources,
                           const GradientNorms& norms, Context& context) {
  const int32_t tables = sources.tables.count;
  if (sources.sorted.count == 0) {
    return fill_zero(norms.norms, tables * sizeof(double), context.stream);
  }
  double* const measures = context.workspace<double>(sources.sorted.count);
  fill_zero(measures, sources.sorted.count * sizeof(double), context.stream);
  const RunSummer summer(lookup, sources, MeasureRows::most_columns(lookup.max_indices), context);
  summer.send_rows_to(MeasureRows{{}, norms.order, measures});
  const auto parts = static_cast<int32_t>(std::min({ceil_div(sources.sorted.count, kEntriesPerPart),
                                                    kMostParts, ceil_div(kMostBlocks, tables)}));
  double* const totals = context.workspace<double>(int64_t{tables} * parts);
  launch(AddMeasures{sources.tables, sources.sorted, measures, norms.order, parts, totals},
         int64_t{tables} * parts, context);
  launch(FinishNorms{totals, tables, parts, norms}, blocks_for(tables), context);
}

}  // namespace dense_emb::gpu
