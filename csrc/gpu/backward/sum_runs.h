// Sums each run of equal keys, with no float atomics and with equal work for every block.
//
// The sorted entries are cut into equal chunks. A run inside a chunk is finished at once. A run
// that crosses chunks leaves a float32 partial sum in each, and a second kernel joins those. The
// order of the additions depends on the inputs alone, so results repeat bit for bit.
//
// A finished row goes to a `Destination`, which has:
//   most_columns(uses_max)            that a thread may hold
//   wants_table(number)               false to pass over the table
//   begin_table(number)               called by one thread, before a barrier
//   prefetch_row(row, column)         called a few rows ahead
//   finish_row(table, part, sum)      called together by the threads that hold a tile of the row
//   kZeroesUnusedRows, and if so `dtype`
#pragma once

#include "gpu/backward/zero_rows.h"
#include "gpu/common/groups.h"
#include "gpu/common/reducers.h"
#include "gpu/common/row_vectors.h"

namespace dense_emb::gpu {

// A chunk must fit in 16 KiB of shared memory, of which AMD cards have 64 for four blocks.
constexpr int full_chunk(int most_columns, bool uses_max) {
  return uses_max ? 320 : most_columns <= 4 ? 512 : 384;
}
// A list that is too short to fill a GPU with full chunks gets smaller ones.
constexpr int kSmallChunk = 128;
constexpr int kMinFullChunks = 512;
// Where partial sums of whole rows would take more, the columns are summed a panel at a time.
constexpr int64_t kPartialBytesPerId = 16;
constexpr int64_t kFixedPartialBytes = 16 << 20;

constexpr uint32_t kRunGoesOn = UINT32_MAX;  // in place of the entry that ends it

// Each entry has a byte of flags.
constexpr uint32_t kIsPresent = 0x02;
constexpr uint32_t kEndsRun = 0x80;

// The columns of a finished row that one thread holds.
struct RowPart {
  uint32_t row;
  int32_t entry;  // one of the row's run, and the same for all its parts
  uint32_t column;
  Lanes lanes;  // that hold the same tile
};

struct RunArguments {
  GradientSources sources;
  int32_t chunk_size;
  int32_t first_column;  // of the panel
  int32_t panel;         // a multiple of every vector's columns
  float* partials;

  // Of the run that comes into a chunk, and of one that begins in the chunk and leaves it.
  DE_DEVICE char* head_partial(int64_t chunk, int column) const {
    return reinterpret_cast<char*>(partials + 2 * chunk * panel + column);
  }
  DE_DEVICE char* tail_partial(int64_t chunk, int column) const {
    return head_partial(chunk, panel) + column * sizeof(float);
  }

  DE_DEVICE uint32_t key(int32_t entry) const { return load(sources.sorted.keys + entry); }
  DE_DEVICE int columns_of(const KeyedTable& table) const {
    return smaller(table.width - first_column, panel);
  }
};

// The next entries that a group reads.
template <bool kUsesMax>
struct EntryWindow {
  Window<const char*> sources;  // rows of the output gradient, at the panel's first column
  Window<float> scales;
  Window<uint32_t> rows;  // of the table
};

template <>
struct EntryWindow<true> : EntryWindow<false> {
  Window<const int32_t*> max_indices;
  Window<int32_t> positions;  // negative for an entry that is not MAX's
};

template <int kSize, int kMostColumns, bool kUsesMax>
struct StagedChunk {
  KeyedTable table;
  int32_t first_entry;
  EntryWindow<kUsesMax> windows[kSize / kInFlight];
  union {
    uint8_t entry_flags[kSize];
    uint32_t window_flags[kSize / kInFlight];
  };
  // For each thread, its sum of a run that began before its group, and where that run ends.
  float carries[kMostColumns][kBlockSize];
  uint32_t carried_ends[kBlockSize];
};

// A block takes a chunk, one table after another. First a thread for each entry finds its row of
// the output gradient. Then, for each column tile, groups share the entries evenly, and a thread
// holds V columns. The group in which a run begins collects the later groups' sums of it.
//
// A short list has many tables in a chunk. So several blocks share the chunk, and each takes the
// tables that begin in its part. Blocks that zero the unused rows are spread among all these, so
// that their writes overlap the others' reads.
template <DType kDType, bool kUsesMax, class Destination>
struct SumRuns {
  static constexpr int kMostColumns =
      smaller(kFullVector<kDType>, Destination::most_columns(kUsesMax));
  static constexpr int kFullChunk = full_chunk(kMostColumns, kUsesMax);

  union Storage {
    StagedChunk<kFullChunk, kMostColumns, kUsesMax> chunk;
    ZeroUnusedRows::Flags flags;
  };

  RunArguments arguments;
  Destination destination;
  const float* sample_weights;
  const int32_t* max_indices;
  int32_t part_bits;    // a chunk has 2^part_bits parts
  uint64_t zero_share;  // of the blocks, in units of 2^-32

  DE_DEVICE void operator()(int64_t block) const {
    if constexpr (Destination::kZeroesUnusedRows) {
      const int64_t zeroed = block * zero_share >> 32;
      if ((block + 1) * zero_share >> 32 != static_cast<uint64_t>(zeroed)) {
        return ZeroUnusedRows{arguments.sources, destination.dtype,
                              shared<Storage>().flags}(zeroed);
      }
      block -= zeroed;
    }
    const auto chunk = static_cast<int32_t>(block >> part_bits);
    const int part = static_cast<int>(block) - (chunk << part_bits);
    const SortedIds& sorted = arguments.sources.sorted;
    const int32_t first = chunk * arguments.chunk_size;
    const int size = smaller(arguments.chunk_size, sorted.count - first);
    const int32_t part_end = first + ((part + 1) * size >> part_bits);
    if (thread_index() < size / 2) prefetch(sorted.payloads + first + 2 * thread_index());

    for (int32_t begin = first + (part * size >> part_bits), end; begin < part_end; begin = end) {
      const uint32_t key = arguments.key(begin), last_key = arguments.key(first + size - 1);
      if (key == sorted.absent_key) return;
      const int32_t number = find_table(arguments.sources.tables, key);
      const KeyedTable table = arguments.sources.tables[number];
      end = last_key < table.end_key() ? first + size
                                       : sorted.lower_bound(begin, first + size, table.end_key());
      const bool began_in_earlier_part =
          begin > first && arguments.key(begin - 1) >= table.first_key;
      if (began_in_earlier_part || table.width <= arguments.first_column) continue;
      if (!destination.wants_table(number)) continue;
      if (thread_index() == 0) destination.begin_table(number);
      stage(table, begin, end);
      const bool has_head = begin > 0 && arguments.key(begin - 1) == key;
      with_vector_columns<kMostColumns>(table.vector_columns, *this, chunk, end - begin, has_head);
    }
  }

  // Copies of the last entry fill up the last window, but are not present.
  DE_DEVICE void stage(const KeyedTable& table, int32_t begin, int32_t end) const {
    const SortedIds& sorted = arguments.sources.sorted;
    const Descriptors<Slice>& slices = arguments.sources.slices;
    auto& staged = shared<Storage>().chunk;
    if (thread_index() == 0) staged.table = table, staged.first_entry = begin;
    for (int slot = thread_index(); slot / kInFlight * kInFlight < end - begin;
         slot += kBlockSize) {
      const int32_t entry = begin + smaller(slot, end - begin - 1);
      const uint32_t payload = load(sorted.payloads + entry), key = arguments.key(entry);
      const bool ends_run = entry + 1 == sorted.count || arguments.key(entry + 1) != key;
      const int32_t bag = sorted.bags ? load(sorted.bags + payload) : payload;
      const float weight = sample_weights ? load(sample_weights + payload) : 1;
      const Slice slice = slices[slices.find(table.first_slice, table.end_slice, bag,
                                             [](const Slice& each) { return each.first_bag; })];

      EntryWindow<kUsesMax>& window = staged.windows[slot / kInFlight];
      const int i = slot % kInFlight;
      window.sources[i] = slice.pooled_row(bag) + int64_t{arguments.first_column} * size_of(kDType);
      window.scales[i] = slice.mode == Mode::kMean ? weight / load(sorted.counts + bag) : weight;
      window.rows[i] = key - table.first_key;
      staged.entry_flags[slot] = slot < end - begin ? kIsPresent | ends_run * kEndsRun : 0;
      if constexpr (kUsesMax) {
        window.max_indices[i] = max_indices + slice.packed_row(bag) + arguments.first_column;
        window.positions[i] = slice.mode == Mode::kMax ? static_cast<int32_t>(payload) : -1;
      }
    }
    sync_block();
  }

  // `has_head`: the first of the `size` staged entries continues a run from the chunk before.
  template <int V>
  DE_DEVICE void run(int32_t chunk, int size, bool has_head) const {
    auto& staged = shared<Storage>().chunk;
    const Groups groups = Groups::for_row(arguments.columns_of(staged.table) / V);
    const int share = (((size - 1) / kInFlight << groups.size_bits) / kBlockSize + 1) * kInFlight;
    const int own_begin = groups.own() * share, own_size = smaller(share, size - own_begin);

    for (uint32_t tile = 0; tile < groups.tiles(); ++tile) {
      const int column = groups.vector_in(tile) * V;
      const bool is_active = own_size > 0 && groups.vector_in(tile) < groups.vectors;
      const auto run_goes_on_after = [&](int entry) {
        return !(staged.entry_flags[entry] & kEndsRun);
      };
      const bool continues_run =
          is_active && (own_begin == 0 ? has_head : run_goes_on_after(own_begin - 1));
      bool is_carrying = continues_run;
      float sum[V] = {};
      const auto leave_carry = [&](uint32_t end) {
        DE_UNROLL
        for (int v = 0; v < V; ++v) staged.carries[v][thread_index()] = sum[v];
        staged.carried_ends[thread_index()] = end;
        is_carrying = end == kRunGoesOn;
      };
      const auto finish_run = [&](uint32_t end) {
        const RowPart part = {staged.windows[end / kInFlight].rows[end % kInFlight],
                              static_cast<int32_t>(staged.first_entry + end),
                              static_cast<uint32_t>(arguments.first_column + column),
                              groups.lanes_in(tile)};
        destination.finish_row(staged.table, part, sum);
      };
      const auto take_carry = [&](int thread) {
        DE_UNROLL
        for (int v = 0; v < V; ++v) sum[v] += staged.carries[v][thread];
        return staged.carried_ends[thread];
      };

      if (is_active) {
        sum_entries(own_begin, own_size, column, sum,
                    [&](uint32_t end) { is_carrying ? leave_carry(end) : finish_run(end); });
      }
      const bool leads_run =
          is_active && !is_carrying && run_goes_on_after(own_begin + own_size - 1);
      if (is_carrying) leave_carry(kRunGoesOn);

      // Groups that lie wholly inside a run add the carries after them, twice as far each time.
      for (int distance = 1;; distance *= 2) {
        const bool looks_on = is_carrying && own_begin + distance * share < size;
        if (!any_in_block(looks_on)) break;
        const uint32_t end = looks_on ? take_carry(thread_index() + distance * groups.size()) : 0;
        sync_block();
        if (looks_on) leave_carry(end);
      }

      if (leads_run) {
        const uint32_t end =
            own_begin + share < size ? take_carry(thread_index() + groups.size()) : kRunGoesOn;
        if (end == kRunGoesOn) {
          store_values(arguments.tail_partial(chunk, column), DType::kFloat32, sum);
        } else {
          finish_run(end);
        }
      }
      if (continues_run && own_begin == 0) {
        DE_UNROLL
        for (int v = 0; v < V; ++v) sum[v] = staged.carries[v][thread_index()];
        store_values(arguments.head_partial(chunk, column), DType::kFloat32, sum);
      }
      sync_block();  // the next tile reuses the carries, and the next table all of the chunk
    }
  }

  // Adds `count` entries to `sum`. At the end of each run it calls `end_run(entry)`, and starts
  // anew.
  template <int V, class EndRun>
  DE_DEVICE void sum_entries(uint32_t first, int count, uint32_t column, float (&sum)[V],
                             const EndRun& end_run) const {
    const auto& staged = shared<Storage>().chunk;
    const EntryWindow<kUsesMax>* window = staged.windows + first / kInFlight;
    const uint32_t* next_flags = staged.window_flags + first / kInFlight;
    const uint32_t end = first + count;
    DE_NO_UNROLL
    for (; count > 0; count -= kInFlight, ++window, ++next_flags) {
      const Window<const char*> sources = window->sources;
      VectorOf<kDType, V> loaded[kInFlight];
      DE_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = load_vector<kDType, V>(sources[i] + uint64_t{column} * size_of(kDType));
      if constexpr (kUsesMax) zero_unchosen<V>(*window, column, loaded);

      uint32_t flags = *next_flags;
      DE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (flags & kEndsRun << 8 * i) {
          destination.prefetch_row(window->rows[i], arguments.first_column + column);
        }
      }
      DE_NO_UNROLL
      do {
        const Window<float> scales = window->scales;
        const uint32_t ends = flags & kEndsRun * 0x01010101u;
        const uint32_t in_run = flags & (ends ^ (ends - 1));  // up to the first end, or all
        DE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (!(in_run & kIsPresent << 8 * i)) continue;
          DE_UNROLL
          for (int v = 0; v < V; ++v)
            sum[v] = fmaf(scales[i], element<kDType>(loaded[i], v), sum[v]);
        }
        if (ends == 0) break;
        end_run(end - count + (31u - leading_zeros(in_run)) / 8);
        DE_UNROLL
        for (int v = 0; v < V; ++v) sum[v] = 0;
        flags ^= in_run;
      } while (flags != 0);
    }
  }

  // Zeroes each column of an entry for which MAX chose another id.
  template <int V>
  DE_DEVICE static void zero_unchosen(const EntryWindow<true>& window, uint32_t column,
                                      VectorOf<kDType, V> (&loaded)[kInFlight]) {
    constexpr int kBits = 8 * size_of(kDType);
    Vector<4 * V> chosen[kInFlight];
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      chosen[i] = load(reinterpret_cast<const Vector<4 * V>*>(window.max_indices[i] + column));
    // Two loops, not one: otherwise AMD's compiler keeps only two of these loads in flight.
    uint32_t lost = 0;  // a bit for each entry and column
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t position = window.positions[i];
      DE_UNROLL
      for (int v = 0; v < V; ++v)
        lost |= ((position >= 0) & (static_cast<int32_t>(chosen[i].words[v]) != position))
                << (i * V + v);
    }
    DE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      DE_UNROLL
      for (int v = 0; v < V; ++v) {
        const uint32_t element_bits = UINT32_MAX >> (32 - kBits) << v * kBits % 32;
        loaded[i].words[v * kBits / 32] &= ~(lost >> (i * V + v) & 1 ? element_bits : 0);
      }
    }
  }
};

// A block for each chunk but the last. If a run begins in that chunk and leaves it, the block's
// groups share the run's partial sums, one column tile after another, and a thread holds V columns.
template <class Destination>
struct JoinRuns {
  static constexpr int kMostColumns = kFullVector<DType::kFloat32>;

  struct Scratch {
    Sum<kMostColumns> sums[kBlockSize / 2];
  };

  RunArguments arguments;
  Destination destination;
  int32_t most_columns;  // as in SumRuns, so that a destination sees the same tiles

  DE_DEVICE void operator()(int64_t block) const {
    const SortedIds& sorted = arguments.sources.sorted;
    const int32_t chunk = block, size = arguments.chunk_size,
                  chunks = (sorted.count - 1) / size + 1;
    const auto first_key = [&](int32_t number) { return arguments.key(number * size); };
    const uint32_t key = arguments.key((chunk + 1) * size - 1), next_key = first_key(chunk + 1);
    const uint32_t key_before = chunk > 0 ? arguments.key(chunk * size - 1) : sorted.absent_key;
    const uint32_t later_key = chunk + 2 < chunks ? first_key(chunk + 2) : sorted.absent_key;
    if (key != next_key || key == key_before || key == sorted.absent_key) return;

    const int32_t end = partition_point(chunk + 2, key == later_key ? chunks : 0,
                                        [&](int32_t number) { return first_key(number) == key; });
    const int32_t number = find_table(arguments.sources.tables, key);
    const KeyedTable table = arguments.sources.tables[number];
    if (table.width <= arguments.first_column || !destination.wants_table(number)) return;
    if (thread_index() == 0) destination.begin_table(number);  // the merge has the barrier
    with_vector_columns<kMostColumns>(smaller(table.vector_columns, most_columns), *this, table,
                                      key - table.first_key, chunk, end - chunk);
  }

  template <int V>
  DE_DEVICE void run(const KeyedTable& table, uint32_t row, int32_t chunk, int32_t count) const {
    const Groups groups = Groups::for_row(arguments.columns_of(table) / V);
    for (uint32_t tile = 0; tile < groups.tiles(); ++tile) {
      const int column = groups.vector_in(tile) * V;
      const bool has_columns = groups.vector_in(tile) < groups.vectors;
      Sum<V> sum = {};
      for (int32_t first = groups.own(); has_columns && first < count;
           first += kJoinsInFlight * groups.per_block()) {
        PlainVector<DType::kFloat32, V> loaded[kJoinsInFlight] = {};
        DE_UNROLL
        for (int i = 0; i < kJoinsInFlight; ++i) {
          const int32_t number = first + i * groups.per_block();
          const char* partial = number == 0 ? arguments.tail_partial(chunk, column)
                                            : arguments.head_partial(chunk + number, column);
          if (number < count) loaded[i] = {load_vector<DType::kFloat32, V>(partial)};
        }
        DE_UNROLL
        for (int i = 0; i < kJoinsInFlight; ++i) sum.add(loaded[i], 1, 0);
      }
      merge_groups(groups, smaller(count, groups.per_block()), sum, shared<Scratch>());
      if (!has_columns || groups.own() != 0) continue;
      const RowPart part = {row, (chunk + 1) * arguments.chunk_size - 1,
                            static_cast<uint32_t>(arguments.first_column + column),
                            groups.lanes_in(tile)};
      destination.finish_row(table, part, sum.values);
    }
  }

  static constexpr int kJoinsInFlight = 2 * kInFlight;
};

// Cuts a lookup's sorted ids into chunks and panels. Several passes over them share its workspace.
template <class Destination>
class RunSummer {
 public:
  RunSummer(const Lookup& lookup, const GradientSources& sources, Context& context)
      : lookup_(lookup), context_(context), arguments_{sources, 0, 0, 0, nullptr} {
    for (const Table& table : lookup.tables) {
      if (table.rows > 0) widest_ = std::max<int64_t>(widest_, table.width);
    }
    const int64_t ids = sources.sorted.count;
    with_kernel([&](auto kernel) {
      const int full = kernel.kFullChunk;
      arguments_.chunk_size = ids < kMinFullChunks * full ? kSmallChunk : full;
    });
    chunks_ = ceil_div(ids, arguments_.chunk_size);
    const int64_t partials = 2 * std::max<int64_t>(chunks_, 1);
    const int64_t most_columns =
        (kFixedPartialBytes + kPartialBytesPerId * ids) / (partials * sizeof(float));
    arguments_.panel = static_cast<int32_t>(
        ceil_div(std::min(widest_, most_columns), kMaxVectorColumns) * kMaxVectorColumns);
    if (chunks_ > 1) arguments_.partials = context.workspace<float>(partials * arguments_.panel);
  }

  // Finishes each row that has a run. With `zero_blocks` blocks more, it zeroes all the others.
  void send_rows_to(const Destination& destination, int64_t zero_blocks = 0) const {
    RunArguments arguments = arguments_;
    const int64_t most_tables =
        std::min<int64_t>(arguments.sources.tables.count, arguments.sources.sorted.count);
    const int part_bits = chunks_ == 0 ? 0 : bits_to_hold(ceil_div(most_tables, chunks_) - 1);
    for (int64_t column = 0; column < widest_; column += arguments.panel, zero_blocks = 0) {
      arguments.first_column = static_cast<int32_t>(column);
      const int64_t blocks = (chunks_ << part_bits) + zero_blocks;
      const uint64_t zero_share =
          blocks == 0 ? 0 : ((static_cast<uint64_t>(zero_blocks) << 32) + blocks - 1) / blocks;
      with_kernel([&](auto kernel) {
        kernel = {arguments,           destination, lookup_.sample_weights,
                  lookup_.max_indices, part_bits,   zero_share};
        launch(kernel, blocks, context_);
        launch(JoinRuns<Destination>{arguments, destination, kernel.kMostColumns}, chunks_ - 1,
               context_);
      });
    }
  }

 private:
  template <class Body>
  void with_kernel(const Body& body) const {
    with_dtype(lookup_.pooled_dtype, [&](auto dtype) {
      constexpr DType kDType = decltype(dtype)::value;
      lookup_.max_indices ? body(SumRuns<kDType, true, Destination>{})
                          : body(SumRuns<kDType, false, Destination>{});
    });
  }

  const Lookup& lookup_;
  Context& context_;
  RunArguments arguments_;
  int64_t widest_ = 1;
  int64_t chunks_ = 0;
};

}  // namespace dense_emb::gpu
