// Long bags are added in a fixed order, whatever the order of their list and of the blocks.
#include "gpu/forward/pool.h"

namespace dense_emb::gpu {
namespace {

// Whether this is the last of `blocks` blocks to arrive. It then sees what they all have stored.
DE_DEVICE bool arrives_last(int32_t* arrivals, int32_t blocks) {
  fence_for_device();
  sync_block();
  const bool is_last = any_in_block(thread_index() == 0 && atomic_add(arrivals, 1) == blocks - 1);
  fence_for_device();
  return is_last;
}

// A block takes a piece, one column tile after another, and its groups share the piece's ids. The
// last block to finish a piece of a bag then joins the bag: its groups share the partial results.
template <DType kDType, bool kAnySliceUsesMax, Encoding kEncoding>
struct PoolLongBags {
  static constexpr bool kUsesMax = kAnySliceUsesMax;

  PoolArguments arguments;
  char* partials;
  int64_t partial_bytes;  // for each piece

  DE_DEVICE void operator()(int64_t block) const {
    const LongBags& list = arguments.walk.long_bags;
    list.for_pieces(block, [&](int32_t number) DE_INLINE {
      const BlockJob& job = arguments.walk.job_of_bag(list.piece(number).bag);
      with_reducer<kDType, kEncoding>(*this, job, number);
    });
  }

  template <int V, class Reducer>
  DE_DEVICE void pool(const BlockJob& job, int32_t number) const {
    const LongBags& list = arguments.walk.long_bags;
    const Groups& groups = job.groups;
    const auto partial = [&](int32_t piece, uint32_t vector) {
      return reinterpret_cast<Reducer*>(partials + piece * partial_bytes) + vector;
    };
    for (bool joining = false;; joining = true) {
      for (uint32_t tile = 0; tile < groups.tiles(); ++tile) {
        const uint32_t vector = groups.vector_in(tile);
        Reducer reducer = {};
        if (!joining) {
          const Range share = list.piece(number).share(groups);
          arguments.template reduce_rows<RowVector<kDType, kEncoding, V>>(
              job, vector, share, reducer, kEndless, [] { return kEndless; },
              [&] { return share.end; });
        }
        const LongBags::Piece piece = list.piece(number);
        if (joining && vector < groups.vectors) {
          for (int32_t i = groups.own(); i < piece.count; i += groups.per_block()) {
            reducer.merge(load(partial(number - piece.index + i, vector)));
          }
        }
        sync_block();  // the merge overwrites the staged rows
        merge_groups(groups, groups.per_block(), reducer, shared<StagedRows>());
        if (groups.own() != 0 || vector >= groups.vectors) continue;
        if (joining || piece.count == 1) {
          arguments.template store_bag<kUsesMax, V>(job.slice, piece.bag, vector, reducer);
        } else {
          store(partial(number, vector), reducer);
        }
      }
      const int32_t pieces = list.piece(number).count;
      if (joining || pieces == 1 || !arrives_last(list.counter_of(number), pieces)) return;
    }
  }
};

}  // namespace

void launch_pool_long_bags(const Lookup& lookup, const PoolArguments& arguments, Context& context) {
  const LongBags& list = arguments.walk.long_bags;
  const int64_t partial_bytes = int64_t{widest_in_use(lookup)} * kReducerBytesPerColumn;
  char* partials = context.workspace<char>(list.capacity * partial_bytes);
  with_table_format(lookup, [&](auto dtype, auto uses_max, auto encoding) {
    using Kernel =
        PoolLongBags<decltype(dtype)::value, decltype(uses_max)::value, decltype(encoding)::value>;
    launch(Kernel{arguments, partials, partial_bytes}, list.blocks(), context);
  });
}

}  // namespace dense_emb::gpu
