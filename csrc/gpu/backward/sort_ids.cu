// Finds each id's bag and key, and sorts by key. Bags mark where they start, and a scan spreads the
// marks: unlike a search in the offsets, one bad entry then misleads no other bag. Where the
// lengths are implied, a division takes the place of both.
//
// With two features, whose tables have 10 rows each:
//
//   offsets          0 2 | 2 3 5
//   ids              7 3 | 4 1 4
//   marks            1 0   3 4 0        bag + 1
//   bags             0 0   2 3 3
//   keys             7 3   14 11 14
//   sorted keys      3 7 11 14 14
//   their bags       0 0  3  2  3
#include "gpu/backward/block_sort.h"
#include "gpu/backward/table_gradient.h"
#include "gpu/common/block_scan.h"

namespace dense_emb::gpu {
namespace {

constexpr int kIdsPerBlock = kBlockSize * kInFlight;

// Up to these sizes, launches would take longer than the work, so one block does it all.
constexpr int kMostIdsForOneBlock = BlockSort::kMostPairs;
constexpr int kMostBagsForOneBlock = 8192;

// What must start as zeros.
struct Zeros {
  uint32_t* words;
  int64_t count;
};

// A thread for each bag. It leaves bag + 1 at its first id, and at the first of each later block of
// ids that it reaches into. If several bad offsets make bags overlap, the later bag wins.
struct MarkBags {
  Bags bags;
  uint32_t* marks;
  int32_t* counts;

  constexpr int64_t blocks() const {
    return lengths_are_implied(bags) ? 0 : blocks_for(bags.count);
  }

  DE_DEVICE void operator()(int64_t block) const {
    if (global_thread(block) >= bags.count) return;
    const auto bag = static_cast<int32_t>(global_thread(block));
    const Range range = read_bag(bags, bag).range;
    if (counts) store(counts + bag, static_cast<int32_t>(range.size()));
    for (uint32_t i = range.begin; i < range.end; i = (i / kIdsPerBlock + 1) * kIdsPerBlock) {
      atomic_max(marks + i, bag + 1u);
    }
  }
};

// A thread for each kInFlight consecutive ids. It turns the marks into bags, in place. MEAN's
// counts start as the bags' lengths, or as zeros where those are implied.
struct FindKeys {
  Descriptors<KeyedSlice> slices;
  Bags bags;
  IndexArray ids;
  uint32_t* marks;
  SortedIds result;

  DE_DEVICE static Window<uint32_t>* window_of(uint32_t* array, uint32_t position) {
    return reinterpret_cast<Window<uint32_t>*>(array + position);
  }

  // For each id from `first` on, the nearest mark at or before it. The whole block must call it.
  DE_DEVICE Window<uint32_t> nearest_marks(uint32_t first) const {
    const uint32_t last = bags.id_count - 1;
    Window<uint32_t> own = {};
    if (lengths_are_implied(bags)) {
      DE_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        own[i] = smaller(first + i, last) / bags.implied_length + 1;
      return own;
    }
    if (first <= last) own = load(window_of(marks, first));
    const auto nearest = [](uint32_t earlier, uint32_t later) { return later ? later : earlier; };
    uint32_t mark = 0;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) mark = nearest(mark, own[i]);
    mark = block_scan(mark, nearest).exclusive;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) own[i] = mark = nearest(mark, own[i]);
    return own;
  }

  DE_DEVICE void operator()(int64_t block) const {
    const auto first = static_cast<uint32_t>(global_thread(block) * kInFlight);
    const Window<uint32_t> nearest = nearest_marks(first);
    if (first >= static_cast<uint32_t>(bags.id_count)) return;

    Window<uint32_t> positions, owners;
    Window<bool> is_in_bag;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      owners[i] = nearest[i] - 1;
      positions[i] = first + i;
      is_in_bag[i] = nearest[i] != 0 && positions[i] < read_offset(bags, nearest[i]);
    }
    const Window<int64_t> found = read_ids(ids, first, [&](int i) { return is_in_bag[i]; });

    Window<uint32_t> keys;
    KeyedSlice slice = {};
    uint32_t end_bag = 0;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      keys[i] = result.absent_key;
      if (!is_in_bag[i]) continue;
      if (owners[i] < static_cast<uint32_t>(slice.first_bag) || owners[i] >= end_bag) {
        const auto start = [](const KeyedSlice& each) { return each.first_bag; };
        const int32_t number = slices.find(owners[i], start);
        slice = slices[number];
        end_bag = number + 1 < slices.count ? slices.get(number + 1, start) : bags.count;
      }
      const uint32_t row = slice.table.row_of(found[i], slice.padding);
      if (row < kElsewhere) keys[i] = slice.first_key + row;
      if (slice.mode != Mode::kMean) continue;
      if (row == kAbsent) atomic_add(result.counts + owners[i], -1);
      if (lengths_are_implied(bags) && positions[i] == owners[i] * bags.implied_length) {
        atomic_add(result.counts + owners[i], bags.implied_length);
      }
    }
    store(window_of(result.keys, first), keys);
    store(window_of(marks, first), owners);
    if (result.bags) store(window_of(result.payloads, first), positions);
  }
};

// One block does the work of each of the kernels above in turn, and then sorts.
struct SortFewIds {
  Zeros zeros;
  MarkBags mark_bags;
  FindKeys find_keys;
  int32_t key_bits;

  DE_DEVICE void operator()(int64_t) const {
    const SortedIds& result = find_keys.result;
    for (int i = thread_index(); i < zeros.count; i += kBlockSize) store(zeros.words + i, 0u);
    sync_block();
    for (int block = 0; block < mark_bags.blocks(); ++block) mark_bags(block);
    sync_block();
    for (int block = 0; block * kIdsPerBlock < result.count; ++block) find_keys(block);
    sync_block();
    BlockSort::sort({result.keys, result.payloads}, result.count, key_bits);
  }
};

}  // namespace

SortedIds sort_ids(const Lookup& lookup, const Descriptors<KeyedSlice>& slices, uint32_t absent_key,
                   Context& context) {
  const Bags& bags = lookup.bags;
  const int64_t padded = ceil_div(bags.id_count, kInFlight) * kInFlight;
  const auto new_array = [&] { return context.workspace<uint32_t>(padded); };
  const bool needs_positions =
      lookup.sample_weights || lookup.max_indices || lookup.has_unpooled_slices();
  SortedIds sorted = {bags.id_count,
                      absent_key,
                      new_array(),
                      new_array(),
                      needs_positions ? new_array() : nullptr,
                      uses_mean(lookup) ? context.workspace<int32_t>(bags.count) : nullptr};
  uint32_t* const marks = sorted.bags ? sorted.bags : sorted.payloads;
  const MarkBags mark_bags = {bags, marks, sorted.counts};
  const FindKeys find_keys = {slices, bags, lookup.ids, marks, sorted};
  const Zeros zeros = lengths_are_implied(bags) ? Zeros{reinterpret_cast<uint32_t*>(sorted.counts),
                                                        sorted.counts ? bags.count : 0}
                                                : Zeros{marks, padded};
  const int key_bits = std::max(bits_to_hold(absent_key), 1);
  if (bags.id_count <= kMostIdsForOneBlock && bags.count <= kMostBagsForOneBlock) {
    launch_one_block(SortFewIds{zeros, mark_bags, find_keys, key_bits}, context);
    return sorted;
  }

  if (zeros.count > 0) fill_zero(zeros.words, zeros.count * sizeof(uint32_t), context.stream);
  launch(mark_bags, mark_bags.blocks(), context);
  launch(find_keys, ceil_div(bags.id_count, kIdsPerBlock), context);
  Pairs pairs = {sorted.keys, sorted.payloads}, spare = {new_array(), new_array()};
  sort_pairs(pairs, spare, bags.id_count, key_bits, context);
  sorted.keys = pairs.keys;
  sorted.payloads = pairs.payloads;
  return sorted;
}

}  // namespace dense_emb::gpu
