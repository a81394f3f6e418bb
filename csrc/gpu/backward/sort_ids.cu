// Finds each id's bag and key, and sorts by key. Bags mark where they start, and a scan spreads the
// marks: unlike a search in the offsets, one bad entry then misleads no other bag.
#include "gpu/backward/table_gradient.h"
#include "gpu/common/block_scan.h"

namespace dense_emb::gpu {
namespace {

constexpr int kIdsPerBlock = kBlockSize * kInFlight;

// Up to these sizes, launches would take longer than the work, so one block does it all.
constexpr int kMostIdsForOneBlock = 4096;
constexpr int kMostBagsForOneBlock = 8192;

// A thread for each bag. It leaves bag + 1 at its first id, and at the first of each later block of
// ids that it reaches into. If several bad offsets make bags overlap, the later bag wins.
struct MarkBags {
  Bags bags;
  uint32_t* marks;
  int32_t* counts;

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

// A thread for each kInFlight consecutive ids. It turns the marks into bags, in place.
struct FindKeys {
  Descriptors<KeyedSlice> slices;
  Bags bags;
  IndexArray ids;
  uint32_t* marks;
  SortedIds result;

  DE_DEVICE static Window<uint32_t>* window_of(uint32_t* array, uint32_t position) {
    return reinterpret_cast<Window<uint32_t>*>(array + position);
  }

  DE_DEVICE void operator()(int64_t block) const {
    const auto first = static_cast<uint32_t>(global_thread(block) * kInFlight);
    const bool exists = first < static_cast<uint32_t>(bags.id_count);
    Window<uint32_t> positions,
        owners = exists ? load(window_of(marks, first)) : Window<uint32_t>{};
    const auto nearest = [](uint32_t earlier, uint32_t later) { return later ? later : earlier; };
    uint32_t mark = 0;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) mark = nearest(mark, owners[i]);
    mark = block_scan(mark, nearest).exclusive;
    if (!exists) return;

    Window<bool> is_in_bag;
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      mark = nearest(mark, owners[i]);
      owners[i] = mark - 1;
      positions[i] = first + i;
      is_in_bag[i] = mark != 0 && positions[i] < read_offset(bags, mark);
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
      if (row == kAbsent && slice.mode == Mode::kMean) atomic_add(result.counts + owners[i], -1);
      if (row < kElsewhere) keys[i] = slice.first_key + row;
    }
    store(window_of(result.keys, first), keys);
    store(window_of(marks, first), owners);
    if (result.bags) store(window_of(result.payloads, first), positions);
  }
};

// One block does the work of each of the kernels above in turn, and then a bitonic sort in which a
// thread takes every kBlockSize-th pair. Equal keys are ordered by payload, as by a stable sort.
struct SortFewIds {
  struct Entries {
    uint64_t values[kMostIdsForOneBlock];
  };

  MarkBags mark_bags;
  FindKeys find_keys;

  DE_DEVICE void operator()(int64_t) const {
    const SortedIds& result = find_keys.result;
    for (int i = thread_index() * kInFlight; i < result.count; i += kIdsPerBlock) {
      store(FindKeys::window_of(mark_bags.marks, i), {});
    }
    sync_block();
    for (int block = 0; block < blocks_for(mark_bags.bags.count); ++block) mark_bags(block);
    sync_block();
    for (int block = 0; block * kIdsPerBlock < result.count; ++block) find_keys(block);
    sync_block();

    uint64_t* const entries = shared<Entries>().values;
    for (int i = thread_index(); i < result.count; i += kBlockSize) {
      entries[i] = uint64_t{load(result.keys + i)} << 32 | load(result.payloads + i);
    }
    sort(entries, result.count);
    for (int i = thread_index(); i < result.count; i += kBlockSize) {
      store(result.keys + i, static_cast<uint32_t>(entries[i] >> 32));
      store(result.payloads + i, static_cast<uint32_t>(entries[i]));
    }
  }

  // Every exchange puts the smaller entry first, so entries past `count` need not exist.
  DE_DEVICE static void sort(uint64_t* entries, int count) {
    for (int half = 1; half < count; half *= 2) {
      for (int distance = half; distance > 0; distance /= 2) {
        sync_block();
        const int partner_bits = distance == half ? 2 * half - 1 : distance;
        for (int pair = thread_index();; pair += kBlockSize) {
          const int low = pair + (pair & -distance), high = low ^ partner_bits;
          if (low >= count) break;
          if (high >= count) continue;
          const uint64_t a = entries[low], b = entries[high];
          if (b < a) entries[low] = b, entries[high] = a;
        }
      }
    }
    sync_block();
  }
};

}  // namespace

SortedIds sort_ids(const Lookup& lookup, const Descriptors<KeyedSlice>& slices, uint32_t absent_key,
                   Context& context) {
  const Bags& bags = lookup.bags;
  const int64_t padded = ceil_div(bags.id_count, kInFlight) * kInFlight;
  const auto new_array = [&] { return context.workspace<uint32_t>(padded); };
  SortedIds sorted = {bags.id_count,
                      absent_key,
                      new_array(),
                      new_array(),
                      lookup.sample_weights || lookup.max_indices ? new_array() : nullptr,
                      uses_mean(lookup) ? context.workspace<int32_t>(bags.count) : nullptr};
  uint32_t* const marks = sorted.bags ? sorted.bags : sorted.payloads;
  const MarkBags mark_bags = {bags, marks, sorted.counts};
  const FindKeys find_keys = {slices, bags, lookup.ids, marks, sorted};
  if (bags.id_count <= kMostIdsForOneBlock && bags.count <= kMostBagsForOneBlock) {
    launch_one_block(SortFewIds{mark_bags, find_keys}, context);
    return sorted;
  }

  fill_zero(marks, padded * sizeof(uint32_t), context.stream);
  launch(mark_bags, blocks_for(bags.count), context);
  launch(find_keys, ceil_div(bags.id_count, kIdsPerBlock), context);
  Pairs pairs = {sorted.keys, sorted.payloads}, spare = {new_array(), new_array()};
  sort_pairs(pairs, spare, bags.id_count, std::max(bits_to_hold(absent_key), 1), context);
  sorted.keys = pairs.keys;
  sorted.payloads = pairs.payloads;
  return sorted;
}

}  // namespace dense_emb::gpu
