// A sparse gradient is the dense gradient of a table that has only the rows in use. This numbers
// those rows: a key's rank is how many different keys are smaller.
#include "gpu/backward/table_gradient.h"
#include "gpu/common/block_scan.h"

namespace dense_emb::gpu {
namespace {

DE_DEVICE bool starts_run(const SortedIds& sorted, int64_t i) {
  return i < sorted.count && (i == 0 || load(sorted.keys + i) != load(sorted.keys + i - 1));
}

// A thread for each key. A block counts the runs that start in it.
struct CountRuns {
  SortedIds sorted;
  uint32_t* block_runs;

  DE_DEVICE void operator()(int64_t block) const {
    const uint32_t runs = block_sum(starts_run(sorted, global_thread(block))).total;
    if (thread_index() == 0) store(block_runs + block, runs);
  }
};

// A thread for each key.
struct RankKeys {
  SortedIds sorted;
  const uint32_t* runs_before_block;
  uint32_t* ranks;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    const uint32_t runs = block_sum(starts_run(sorted, i)).inclusive;
    if (i < sorted.count) store(ranks + i, load(runs_before_block + block) + runs - 1);
  }
};

// A thread for each table, which finds the rank that follows the table's last.
struct FindEndRanks {
  SortedIds sorted;
  const uint32_t* ranks;
  Descriptors<KeyedTable> tables;
  uint32_t* end_ranks;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t t = global_thread(block);
    if (t >= tables.count) return;
    const int32_t end = sorted.lower_bound(0, sorted.count, tables[t].end_key());
    store(end_ranks + t, end == 0 ? 0 : load(ranks + end - 1) + 1);
  }
};

struct RowNumbers {
  int64_t* rows;
  uint32_t first_key;
  uint32_t first_rank;
};

// A thread for each key. The first of each run writes its row's number.
struct WriteRowNumbers {
  SortedIds sorted;
  const uint32_t* ranks;
  Descriptors<RowNumbers> tables;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    if (!starts_run(sorted, i)) return;
    const uint32_t key = load(sorted.keys + i);
    if (key == sorted.absent_key) return;
    const RowNumbers table =
        tables[tables.find(key, [](const RowNumbers& t) { return t.first_key; })];
    store(table.rows + (load(ranks + i) - table.first_rank), int64_t{key - table.first_key});
  }
};

}  // namespace

void keep_used_rows(std::vector<KeyedTable>& tables, const Descriptors<KeyedTable>& on_device,
                    SortedIds& sorted, const SparseGradient& sparse, Context& context) {
  const auto blocks = static_cast<int32_t>(blocks_for(sorted.count));
  uint32_t* ranks = context.workspace<uint32_t>(sorted.count);
  uint32_t* block_runs = context.workspace<uint32_t>(blocks);
  uint32_t* end_ranks_on_device = context.workspace<uint32_t>(tables.size());
  launch(CountRuns{sorted, block_runs}, blocks, context);
  launch_one_block(SumCounts{block_runs, blocks}, context);
  launch(RankKeys{sorted, block_runs, ranks}, blocks, context);
  launch(FindEndRanks{sorted, ranks, on_device, end_ranks_on_device}, blocks_for(tables.size()),
         context);
  std::vector<uint32_t> end_ranks(tables.size());
  copy_to_host(end_ranks.data(), end_ranks_on_device, tables.size() * sizeof(uint32_t),
               context.stream);

  std::vector<RowNumbers> numbers;
  for (size_t t = 0; t < tables.size(); ++t) {
    const uint32_t first_rank = t == 0 ? 0 : end_ranks[t - 1];
    const SparseGradient::Memory memory = sparse.allocate(t, end_ranks[t] - first_rank);
    numbers.push_back({memory.rows, tables[t].first_key, first_rank});
    tables[t].first_key = first_rank;
    tables[t].rows = end_ranks[t] - first_rank;
    tables[t].gradient = memory.values;
  }
  launch(WriteRowNumbers{sorted, ranks, std::get<0>(send_descriptors(context, numbers))}, blocks,
         context);
  sorted.keys = ranks;
  sorted.absent_key = end_ranks.back();
}

}  // namespace dense_emb::gpu
