// The backward, with a function for each destination. A task is a range of one table's rows, and
// finishes each of them exactly once.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/backend.h"
#include "cpu/backward/row_tasks.h"
#include "cpu/backward/small_tables.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
// A consumer takes about this many cache lines of sums at once. Nothing is prefetched meanwhile.
constexpr int64_t kBufferedLines = 32;
constexpr int64_t kPrefetchedBytes = 8 << 10;  // of a table and its state

// Stores each row's sum at `place(row)`, and zeroes the rest of [begin, end).
template <class Place>
void store_rows(const Lookup& lookup, const SortedIds& sorted, const RowTask& task, char* begin,
                char* end, bool bypass_cache, Place place) {
  const Table& table = lookup.tables[task.table];
  const RowKernels& kernels = row_kernels();
  char* written = begin;
  const auto sum_window = [&](RowWindow& window) {
    char* next = written;
    const int64_t row_bytes = table.row_stride;
    for (int s = 0, count = window.segment_count; s < count; ++s) {
      Segment& segment = window.segments[s];
      segment.destination = place(segment.row);
      segment.gap = segment.destination - next;
      next = segment.destination + row_bytes;
    }
    written = next;
    kernels.sum(window.terms, window.scales, window.segments, window.segment_count, window.format,
                {lookup.table_dtype, false, bypass_cache});
  };
  sum_rows(lookup, sorted, task, sum_window, [&](uint32_t row, const float* sums) {
    char* const destination = place(row);
    if (destination != written) kernels.zero(written, destination - written, bypass_cache);
    column_kernels(table.width).store(sums, table.width, destination, lookup.table_dtype);
    written = destination + table.row_stride;
  });
  if (written < end) kernels.zero(written, end - written, bypass_cache);
}

void consume_rows(const Lookup& lookup, const SortedIds& sorted, const RowTask& task,
                  RowConsumer& consumer) {
  // Aligned, since a load cannot take its value from a store that crossed a cache line.
  struct alignas(kCacheLine) Line {
    float sums[kLineFloats];
  };
  const int64_t row_lines = ceil_div(consumer.width * sizeof(float), kCacheLine);
  const int rows = std::clamp<int64_t>(kBufferedLines / row_lines, 1, SummedRows::kMostRows);
  std::vector<Line> lines(rows * row_lines);
  const SumBuffer buffer = {reinterpret_cast<float*>(lines.data()), row_lines * kLineFloats, rows};
  const auto sum_window = [&](RowWindow& window) {
    row_kernels().sum_and_consume(window.terms, window.scales, window.segments,
                                  window.segment_count, window.format, consumer, buffer);
  };
  sum_rows(lookup, sorted, task, sum_window, [&](uint32_t row, const float* sums) {
    Segment segment = {};
    segment.row = row;
    consumer.take(consumer, {&segment, 1, sums, 0});
  });
}

void sum_into(const DenseGradient&, const Lookup& whole, const BagPlan& bags, Context& context) {
  const Lookup lookup = scatter_small_tables(whole, bags.offsets, context);
  const auto has_rows = [](const Table& table) { return table.rows > 0; };
  if (std::none_of(lookup.tables.begin(), lookup.tables.end(), has_rows)) return;

  const SortedIds sorted = sort_ids(lookup, bags, context);
  const RowPlan plan = plan_rows(lookup, sorted, true);
  run_tasks(plan.tasks.size(), plan.cost, context, [&](int64_t number) {
    const RowTask& task = plan.tasks[number];
    const Table table = lookup.tables[task.table];
    store_rows(lookup, sorted, task, table.row(task.first_row), table.row(task.end_row),
               plan.dense_bytes > kBypassCacheBytes,
               [table](uint32_t row) { return table.row(row); });
  });
}

// Counts the rows in use, allocates them, and gives each task its share.
std::vector<SparseGradient::Memory> place_sparse_rows(const Lookup& lookup, const RowPlan& plan,
                                                      const SparseGradient& sparse,
                                                      Context& context) {
  std::vector<int64_t> task_rows(plan.tasks.size()), table_rows(lookup.tables.size());
  run_tasks(plan.tasks.size(), plan.cost, context, [&](int64_t number) {
    const RowTask& task = plan.tasks[number];
    int64_t rows = 0;
    for (const Entry* entry = task.begin; entry < task.end; ++entry) {
      rows += entry == task.begin || entry->row != entry[-1].row;
    }
    task_rows[number] = rows;
  });
  for (size_t i = 0; i < plan.tasks.size(); ++i) table_rows[plan.tasks[i].table] += task_rows[i];
  std::vector<SparseGradient::Memory> next, shares;
  for (size_t t = 0; t < table_rows.size(); ++t) next.push_back(sparse.allocate(t, table_rows[t]));
  for (size_t i = 0; i < plan.tasks.size(); ++i) {
    SparseGradient::Memory& free = next[plan.tasks[i].table];
    shares.push_back(free);
    free.rows += task_rows[i];
    free.values += task_rows[i] * lookup.tables[plan.tasks[i].table].row_stride;
  }
  return shares;
}

void sum_into(const SparseGradient& sparse, const Lookup& lookup, const BagPlan& bags,
              Context& context) {
  const SortedIds sorted = sort_ids(lookup, bags, context);
  const RowPlan plan = plan_rows(lookup, sorted, false);
  const auto shares = place_sparse_rows(lookup, plan, sparse, context);
  run_tasks(plan.tasks.size(), plan.cost, context, [&](int64_t number) {
    const RowTask& task = plan.tasks[number];
    const int64_t row_bytes = lookup.tables[task.table].row_stride;
    SparseGradient::Memory next = shares[number];
    store_rows(lookup, sorted, task, next.values, next.values, false, [&](uint32_t row) {
      *next.rows++ = row;
      return std::exchange(next.values, next.values + row_bytes);
    });
  });
}

RowUpdater make_updater(Rule rule, const Table& table, DType dtype, const TableUpdate& update) {
  const StepFactors factors = begin_step(rule, update, [](double x) { return std::sqrt(x); });
  RowUpdater updater = {{row_kernels().updater(rule, dtype), table.width}, table, update, factors};
  const auto touch = [&](const void* data, int64_t stride, int64_t bytes) {
    updater.touched[updater.touched_count++] = {static_cast<const char*>(data), stride, bytes};
  };
  const bool has_adjacent_columns = table.column_stride == size_of(dtype);
  touch(table.data, table.row_stride,
        int64_t{has_adjacent_columns ? table.width : 1} * size_of(dtype));
  const int64_t state_bytes = sizeof(float) * (column_states(rule) > 0 ? table.width : 1);
  for (const float* state : update.state) {
    if (state) touch(state, state_bytes, state_bytes);
  }
  // Narrow rows take little time each, so they are prefetched further ahead.
  int64_t bytes = kCacheLine;
  for (const RowConsumer::Rows& rows : updater.touched) bytes += rows.bytes;
  updater.prefetch_distance = 1 + kPrefetchedBytes / bytes;
  return updater;
}

void sum_into(const OptimizerStep& step, const Lookup& lookup, const BagPlan& bags,
              Context& context) {
  const SortedIds sorted = sort_ids(lookup, bags, context);
  const RowPlan plan = plan_rows(lookup, sorted, false);
  std::vector<RowUpdater> updaters;
  updaters.reserve(lookup.tables.size());
  step.before_writes();
  for (size_t t = 0; t < lookup.tables.size(); ++t) {
    updaters.push_back(
        make_updater(step.rule, lookup.tables[t], lookup.table_dtype, step.tables[t]));
  }
  run_tasks(plan.tasks.size(), plan.cost, context, [&](int64_t number) {
    const RowTask& task = plan.tasks[number];
    consume_rows(lookup, sorted, task, updaters[task.table]);
  });
}

void sum_into(const GradientNorms& norms, const Lookup& lookup, const BagPlan& bags,
              Context& context) {
  const SortedIds sorted = sort_ids(lookup, bags, context);
  const RowPlan plan = plan_rows(lookup, sorted, false);
  std::vector<double> parts(plan.tasks.size()), totals(lookup.tables.size());
  run_tasks(plan.tasks.size(), plan.cost, context, [&](int64_t number) {
    const RowTask& task = plan.tasks[number];
    RowNorm norm = {{row_kernels().norm(norms.order), lookup.tables[task.table].width}};
    consume_rows(lookup, sorted, task, norm);
    parts[number] = norm.total;
  });
  for (size_t i = 0; i < parts.size(); ++i) {
    double& total = totals[plan.tasks[i].table];
    const bool adds = norms.order != GradientNorms::kInfinity || std::isnan(parts[i]);
    total = adds ? total + parts[i] : std::max(total, parts[i]);
  }
  for (size_t t = 0; t < totals.size(); ++t) {
    norms.norms[t] = norms.order == GradientNorms::kTwo ? std::sqrt(totals[t]) : totals[t];
  }
}

}  // namespace

Fault CpuBackend::table_gradient(const Lookup& lookup, const GradientDestination& destination,
                                 Context& context) {
  const BagPlan bags = plan_bags(lookup, context);
  if (bags.fault) return bags.fault;
  std::visit([&](const auto& chosen) { sum_into(chosen, lookup, bags, context); }, destination);
  return {};
}

}  // namespace dense_emb::cpu
