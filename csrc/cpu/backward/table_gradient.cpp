// The backward, with a function for each destination. A task is a range of one table's rows, and
// finishes each of them exactly once.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/backend.h"
#include "cpu/backward/row_tasks.h"
#include "cpu/backward/small_tables.h"
#include "cpu/common/one_id_bags.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kPrefetchedBytes = 8 << 10;  // of a table and its state

// Stores each row's sum at `place(row)`, and zeroes the rest of [begin, end).
template <class Place>
void store_rows(const Lookup& lookup, const RowTasks& tasks, const RowTask& task, char* begin,
                char* end, bool bypass_cache, Place place) {
  const Table& table = lookup.tables[task.table];
  const RowKernels& kernels = row_kernels();
  char* written = begin;
  const auto sum_window = [&](const RowWindow& window) {
    Segment segments[kPieceRows];
    char* next = written;
    const int64_t row_bytes = table.row_stride;
    for (int s = 0, count = window.row_count, first = window.first_term; s < count; ++s) {
      char* const destination = place(window.rows[s]);
      segments[s] = {destination, destination - next, window.ends[s] - first, 1};
      next = destination + row_bytes;
    }
    written = next;
    kernels.sum(window.terms, window.scales, segments, window.row_count, window.format,
                {lookup.table_dtype, false, bypass_cache});
  };
  tasks.sum_rows(task, sum_window, [&](const uint32_t* row) {
    char* const destination = place(*row);
    if (destination != written) kernels.zero(written, destination - written, bypass_cache);
    column_kernels(table.width).store(task.buffer, table.width, destination, lookup.table_dtype);
    written = destination + table.row_stride;
  });
  if (written < end) kernels.zero(written, end - written, bypass_cache);
}

void consume_rows(const RowTasks& tasks, const RowTask& task, RowConsumer& consumer) {
  const auto sum_window = [&](const RowWindow& window) {
    row_kernels().sum_and_consume(window, consumer, task.buffer);
  };
  const char* only_sums[1 + kPrefetchDistance];
  std::fill(std::begin(only_sums), std::end(only_sums), reinterpret_cast<char*>(task.buffer));
  tasks.sum_rows(task, sum_window,
                 [&](const uint32_t* row) { consumer.take(consumer, {row, only_sums, 1}); });
}

void sum_into(const DenseGradient&, const Lookup& whole, const int32_t* offsets, Context& context) {
  const Lookup lookup = scatter_small_tables(whole, offsets, context);
  int64_t bytes = 0;
  for (const Table& table : lookup.tables) bytes += table.rows * table.row_stride;
  if (bytes == 0) return;

  RowTasks tasks(lookup, offsets, Use::kDense, context);
  tasks.run([&](const RowTask& task) {
    const Table table = lookup.tables[task.table];
    store_rows(lookup, tasks, task, table.row(task.first_row), table.row(task.end_row),
               bytes > kBypassCacheBytes, [table](uint32_t row) { return table.row(row); });
  });
}

// Counts the rows in use, allocates them, and gives each bucket its share.
std::vector<SparseGradient::Memory> place_sparse_rows(const Lookup& lookup, RowTasks& tasks,
                                                      const SparseGradient& sparse) {
  const std::vector<Bucket>& buckets = tasks.buckets();
  const std::vector<int32_t> bucket_rows = tasks.count_rows();
  std::vector<int64_t> table_rows(lookup.tables.size());
  for (size_t b = 0; b < buckets.size(); ++b) table_rows[buckets[b].table] += bucket_rows[b];
  std::vector<SparseGradient::Memory> next, shares;
  for (size_t t = 0; t < table_rows.size(); ++t) next.push_back(sparse.allocate(t, table_rows[t]));
  for (size_t b = 0; b < buckets.size(); ++b) {
    SparseGradient::Memory& free = next[buckets[b].table];
    shares.push_back(free);
    free.rows += bucket_rows[b];
    free.values += bucket_rows[b] * lookup.tables[buckets[b].table].row_stride;
  }
  return shares;
}

void sum_into(const SparseGradient& sparse, const Lookup& lookup, const int32_t* offsets,
              Context& context) {
  RowTasks tasks(lookup, offsets, Use::kSparse, context);
  const auto shares = place_sparse_rows(lookup, tasks, sparse);
  tasks.run([&](const RowTask& task) {
    const int64_t row_bytes = lookup.tables[task.table].row_stride;
    int64_t* rows = shares[task.bucket].rows + task.first_group;
    char* values = shares[task.bucket].values + task.first_group * row_bytes;
    store_rows(lookup, tasks, task, values, values, false, [&](uint32_t row) {
      *rows++ = row;
      return std::exchange(values, values + row_bytes);
    });
  });
}

RowUpdater make_updater(Rule rule, const Table& table, DType dtype, const TableUpdate& update) {
  const StepFactors factors = begin_step(rule, update, [](double x) { return std::sqrt(x); });
  // Narrow rows take little time each, so they are prefetched further ahead.
  const int64_t bytes = table.width * (size_of(dtype) + sizeof(float) * column_states(rule));
  const int distance =
      std::min<int64_t>(1 + kPrefetchedBytes / (bytes + kCacheLine), GroupingArrays::kSpareEntries);
  return {{row_kernels().updater(rule, dtype), table.width}, table, update, factors, distance};
}

void sum_into(const OptimizerStep& step, const Lookup& lookup, const int32_t* offsets,
              Context& context) {
  RowTasks tasks(lookup, offsets, Use::kStep, context);
  std::vector<RowUpdater> updaters;
  updaters.reserve(lookup.tables.size());
  step.before_writes();
  for (size_t t = 0; t < lookup.tables.size(); ++t) {
    updaters.push_back(
        make_updater(step.rule, lookup.tables[t], lookup.table_dtype, step.tables[t]));
  }
  tasks.run([&](const RowTask& task) { consume_rows(tasks, task, updaters[task.table]); });
}

void sum_into(const GradientNorms& norms, const Lookup& lookup, const int32_t* offsets,
              Context& context) {
  RowTasks tasks(lookup, offsets, Use::kNorms, context);
  const std::vector<Bucket>& buckets = tasks.buckets();
  std::vector<double> parts(tasks.first_task(buckets.size())), totals(lookup.tables.size());
  tasks.run([&](const RowTask& task) {
    RowNorm norm = {{row_kernels().norm(norms.order), lookup.tables[task.table].width}};
    consume_rows(tasks, task, norm);
    parts[task.number] = norm.total;
  });
  for (size_t b = 0; b < buckets.size(); ++b) {
    double& total = totals[buckets[b].table];
    for (int64_t i = tasks.first_task(b); i < tasks.first_task(b + 1); ++i) {
      const bool adds = norms.order != GradientNorms::kInfinity || std::isnan(parts[i]);
      total = adds ? total + parts[i] : std::max(total, parts[i]);
    }
  }
  for (size_t t = 0; t < totals.size(); ++t) {
    norms.norms[t] = norms.order == GradientNorms::kTwo ? std::sqrt(totals[t]) : totals[t];
  }
}

}  // namespace

Fault CpuBackend::table_gradient(const Lookup& lookup, const GradientDestination& destination,
                                 Context& context) {
  const CheckedOffsets bags = check_offsets(lookup.bags, context);
  if (bags.fault) return bags.fault;
  if (lookup.has_unpooled_slices()) {
    return table_gradient(with_one_id_bags(lookup, bags.offsets, context), destination, context);
  }
  std::visit([&](const auto& chosen) { sum_into(chosen, lookup, bags.offsets, context); },
             destination);
  return {};
}

}  // namespace dense_emb::cpu
