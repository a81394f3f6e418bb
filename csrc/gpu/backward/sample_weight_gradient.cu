// Each sample weight's gradient is its row times its own bag's output gradient. The result starts
// as zeros, which is what an id keeps if it names no row here, or lies in no good bag.
#include "gpu/backward/sample_weight_gradient.h"
#include "gpu/common/bag_walk.h"
#include "gpu/common/reducers.h"

namespace dense_emb::gpu {
namespace {

// What MEAN divides by, of this thread's ids in `range`: every `step`-th from the `first`.
DE_DEVICE int32_t count_ids(const IndexArray& ids, const BlockJob& job, Range range, int first,
                            int step) {
  int32_t count = 0;
  DE_NO_UNROLL
  for (uint32_t position = range.begin + first; position < range.end; position += step) {
    count += job.table.row_of(read(ids, position), job.slice.padding) != kAbsent;
  }
  return count;
}

// A block for each piece of a long bag, and a thread for every kBlockSize-th id.
struct CountLongBags {
  BagWalk walk;

  DE_DEVICE void operator()(int64_t block) const {
    walk.long_bags.for_pieces(block, [&](int32_t number) {
      const LongBags::Piece piece = walk.long_bags.piece(number);
      const BlockJob& job = walk.job_of_bag(piece.bag);
      const int32_t count =
          block_sum(count_ids(walk.ids, job, piece.range, thread_index(), kBlockSize)).total;
      if (thread_index() == 0) atomic_add(walk.long_bags.counter_of(number), count);
    });
  }
};

// A group takes one short bag after another, as bag_walk.h describes; or with kLongBags, its share
// of a piece. A thread holds V columns of kInFlight rows, and the group adds up its products.
template <DType kDType, bool kLongBags>
struct DotRows {
  BagWalk walk;
  DType gradient_dtype;
  FloatArray result;

  DE_DEVICE void operator()(int64_t block) const {
    if constexpr (kLongBags) {
      walk.long_bags.for_pieces(block, [&](int32_t number) {
        const LongBags::Piece piece = walk.long_bags.piece(number);
        const BlockJob& job = walk.job_of_bag(piece.bag);
        dot_bag(job, piece.bag, piece.share(job.groups), [&] {
          return job.slice.mode == Mode::kMean
                     ? load(walk.long_bags.counter_of(not_hoisted(number)))
                     : 1;
        });
      });
    } else {
      const BlockJob& job = walk.job_of_block(block);
      const Groups& groups = job.groups;
      walk.for_bags(job, 1, 1, [&](const GroupBags& bags) {
        const Range range = bags.ranges[0];
        const int32_t count =
            job.slice.mode == Mode::kMean
                ? groups.sum(count_ids(walk.ids, job, range, groups.rank(), groups.size()))
                : 1;
        dot_bag(job, bags.first, range, [&] { return count; });
      });
    }
  }

  template <class Count>
  DE_DEVICE void dot_bag(const BlockJob& job, int32_t bag, Range range, const Count& count) const {
    const Groups& groups = job.groups;
    while (any_in_warp(range.size() > 0)) {
      // There are no weights to stage, so their places take the products.
      walk.stage_rows(job, range, nullptr);
      with_vector_columns<kFullVector<kDType>>(job.vector_columns, *this, job, bag);
      sync_warp();
      store_products(range.begin + groups.rank() * kInFlight, count());
      range.begin += smaller<uint32_t>(range.size(), groups.size() * kInFlight);
    }
  }

  // Of the window that this thread has staged, which starts at `position`.
  DE_DEVICE void store_products(uint32_t position, int32_t count) const {
    const StagedRows& staged = shared<StagedRows>();
    Window<float> products = staged.windows[thread_index()].weights;
    divide(products.values, count);
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (!staged.flags[thread_index()].is_held(i)) continue;
      const float product[1] = {products[i]};
      store_values(result.data + uint64_t{position + i} * size_of(result.dtype), result.dtype,
                   product);
    }
  }

  template <int V>
  DE_DEVICE void run(const BlockJob& job, int32_t bag) const {
    const Groups& groups = job.groups;
    StagedRows& staged = shared<StagedRows>();
    for (int window = groups.first_thread();; ++window) {
      const bool holds_any = staged.flags[window].holds_any();
      Window<float> products = {};
      DE_NO_UNROLL
      for (uint32_t vector = groups.rank(); holds_any && vector < groups.vectors;
           vector += groups.size()) {
        const Window<const char*> rows = staged.windows[window].rows;
        PlainVector<kDType, V> loaded[kInFlight];
        load_rows(job.table, rows, vector, loaded);
        float gradient[V];
        load_values(
            job.slice.pooled_row(not_hoisted(bag)) + uint64_t{vector} * V * size_of(gradient_dtype),
            gradient_dtype, gradient);
        DE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          DE_UNROLL
          for (int v = 0; v < V; ++v) products[i] = fmaf(loaded[i][v], gradient[v], products[i]);
        }
      }
      groups.sum_each(products.values);
      if (groups.rank() == 0) staged.windows[window].weights = products;
      if (!any_in_warp(!(staged.flags[window].bytes & RowFlags::kLastWindow))) return;
    }
  }
};

}  // namespace

void launch_sample_weight_gradient(const Lookup& lookup, const FloatArray& result,
                                   Context& context) {
  if (lookup.bags.id_count == 0) return;
  fill_zero(result.data, int64_t{lookup.bags.id_count} * size_of(result.dtype), context.stream);
  if (lookup.slices.empty()) return;
  const BagWalk walk = plan_bag_walk(lookup, FaultRecorder{}, context);
  with_dtype(lookup.table_dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    launch(DotRows<kDType, false>{walk, lookup.pooled_dtype, result}, walk.blocks, context);
    if (uses_mean(lookup)) launch(CountLongBags{walk}, walk.long_bags.blocks(), context);
    launch(DotRows<kDType, true>{walk, lookup.pooled_dtype, result}, walk.long_bags.blocks(),
           context);
  });
}

}  // namespace dense_emb::gpu
