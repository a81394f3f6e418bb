// Sums each run of equal keys, with no float atomics and with equal work for every block.
//
// The sorted entries are cut into equal chunks. A run inside a chunk is finished at once. A run
// that crosses chunks leaves a float32 partial sum in each, and a second kernel joins those. The
// order of the additions depends on the inputs alone, so results repeat bit for bit.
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

// A run's last entry in the chunk where it begins stands for it. With chunks of four:
//
//   keys            2 2 5 5 | 5 5 7 8
//   stands for      . 2 . 5   . . 7 8
DE_DEVICE bool stands_for_run(const SortedIds& sorted, int32_t chunk_size, int32_t entry) {
  const uint32_t key = load(sorted.keys + entry);
  const int32_t first = entry / chunk_size * chunk_size, next = entry + 1;
  const bool is_last =
      next == sorted.count || next - first == chunk_size || load(sorted.keys + next) != key;
  return key != sorted.absent_key && is_last &&
         (first == 0 || load(sorted.keys + first - 1) != key);
}

// The columns of a finished row that one thread holds.
struct RowPart {
  uint32_t row;
  int32_t entry;  // the one that stands for the row's run
  uint32_t column;
  Lanes lanes;  // that hold the same tile
};

// A finished row goes to a `Destination`, which derives from this, hides what does not suit it, and
// adds two functions:
//   most_columns(uses_max)            that a thread may hold
//   finish_row(table, part, sum)      called together by the threads that hold a tile of the row.
//                                     A row's tiles come in order
struct PlainDestination {
  static constexpr bool kZeroesUnusedRows = false;  // if so, it has a `dtype`
  static constexpr bool kIsAligned = false;  // no slice uses MAX, and all allow the most columns

  // `columns` are those that a thread would hold.
  DE_DEVICE bool wants_table(const KeyedTable&, int /*columns*/) const { return true; }
  // Called by one thread, before a barrier.
  DE_DEVICE void begin_table(int32_t /*number*/) const {}
  // What to call with a row's number, a few rows before it is finished.
  DE_DEVICE auto row_prefetcher(uint32_t /*column*/) const {
    return [](uint32_t) {};
  }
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

  DE_DEVICE Range entries_of(int32_t chunk) const {
    const uint32_t first = chunk * chunk_size;
    return {first, smaller<uint32_t>(first + chunk_size, sources.sorted.count)};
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

template <int V>
struct alignas(smaller<int>(V * sizeof(float), kMaxVectorBytes)) Carry {
  float values[V];
};

// One table's entries of a chunk. What is needed after they are summed waits here too, and so takes
// no registers meanwhile.
template <int kSize, int kMostColumns, bool kUsesMax>
struct StagedChunk {
  KeyedTable table;
  int32_t chunk;
  int32_t part_end;
  int32_t first_entry;
  int32_t size;
  int32_t has_head;  // the first entry continues a run from the chunk before
  EntryWindow<kUsesMax> windows[kSize / kInFlight];
  uint8_t entry_flags[kSize];  // a window's are read as one word
  // For each thread, its sum of a run that began before its group, and where that run ends.
  Carry<kMostColumns> carries[kBlockSize];
  uint32_t carried_ends[kBlockSize];

  template <int V>
  DE_DEVICE Carry<V>& carry(int thread) {
    return reinterpret_cast<Carry<V>*>(carries)[thread];
  }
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
    auto& staged = shared<Storage>().chunk;
    Range all = arguments.entries_of(chunk);
    int32_t part_end = all.begin + ((part + 1) * all.size() >> part_bits);
    if (thread_index() == 0) staged.chunk = chunk, staged.part_end = part_end;
    if (2u * thread_index() + 1 < all.size()) {
      prefetch(sorted.payloads + all.begin + 2 * thread_index());
    }

    for (int32_t begin = all.begin + (part * all.size() >> part_bits), end; begin < part_end;
         begin = end) {
      const uint32_t key = arguments.key(begin), last_key = arguments.key(all.end - 1);
      if (key == sorted.absent_key) return;
      const int32_t number = find_table(arguments.sources.tables, key);
      const KeyedTable table = arguments.sources.tables[number];
      end = last_key < table.end_key() ? all.end
                                       : sorted.lower_bound(begin, all.end, table.end_key());
      const bool began_in_earlier_part =
          begin > static_cast<int32_t>(all.begin) && arguments.key(begin - 1) >= table.first_key;
      if (began_in_earlier_part || table.width <= arguments.first_column) continue;
      const int columns = smaller(table.vector_columns, kMostColumns);
      if (!destination.wants_table(table, columns)) continue;
      stage(number, table, begin, end, begin > 0 && arguments.key(begin - 1) == key);
      if constexpr (Destination::kIsAligned) {
        run<kMostColumns>();
      } else {
        with_vector_columns<kMostColumns>(table.vector_columns, *this);
      }
      all = arguments.entries_of(staged.chunk), part_end = staged.part_end;
      end = staged.first_entry + staged.size;
      sync_block();  // the next table reuses all of the chunk
    }
  }

  // Copies of the last entry fill up the last window, but are not present.
  DE_DEVICE void stage(int32_t number, const KeyedTable& table, int32_t begin, int32_t end,
                       bool has_head) const {
    const SortedIds& sorted = arguments.sources.sorted;
    const Descriptors<Slice>& slices = arguments.sources.slices;
    auto& staged = shared<Storage>().chunk;
    const int thread = not_hoisted(thread_index());  // or what follows from it takes registers
    if (thread == 0) {
      destination.begin_table(number);
      staged.table = table, staged.first_entry = begin, staged.size = end - begin;
      staged.has_head = has_head;
    }
    for (int slot = thread; slot / kInFlight * kInFlight < end - begin; slot += kBlockSize) {
      const int32_t entry = begin + smaller(slot, end - begin - 1);
      const uint32_t payload = load(sorted.payloads + entry), key = arguments.key(entry);
      const bool ends_run = entry + 1 == sorted.count || arguments.key(entry + 1) != key;
      const int32_t bag = sorted.bags ? load(sorted.bags + payload) : payload;
      const float weight = sample_weights ? load(sample_weights + payload) : 1;
      const Slice slice = slices[slices.find(table.first_slice, table.end_slice, bag,
                                             [](const Slice& each) { return each.first_bag; })];

      EntryWindow<kUsesMax>& window = staged.windows[slot / kInFlight];
      const int i = slot % kInFlight;
      const int32_t row = slice.mode == Mode::kUnpooled ? payload : bag - slice.first_bag;
      window.sources[i] = slice.pooled + row * slice.pooled_stride +
                          int64_t{arguments.first_column} * size_of(kDType);
      window.scales[i] = slice.mode == Mode::kMean ? weight / load(sorted.counts + bag) : weight;
      window.rows[i] = key - table.first_key;
      staged.entry_flags[slot] = slot < end - begin ? kIsPresent | ends_run * kEndsRun : 0;
      if constexpr (kUsesMax) {
        window.max_indices[i] = max_indices + (slice.packed_offset + row * slice.packed_stride) +
                                arguments.first_column;
        window.positions[i] = slice.mode == Mode::kMax ? static_cast<int32_t>(payload) : -1;
      }
    }
    sync_block();
  }

  // How the groups share the staged entries.
  struct Share {
    Groups groups;
    int each;
    int begin;  // of this thread's group
    int size;

    DE_DEVICE bool is_active(uint32_t tile) const {
      return size > 0 && groups.vector_in(tile) < groups.vectors;
    }
  };

  template <int V>
  DE_DEVICE Share own_share() const {
    const auto& staged = shared<Storage>().chunk;
    const Groups groups = Groups::for_row(arguments.columns_of(staged.table) / V);
    const int each =
        (((staged.size - 1) / kInFlight << groups.size_bits) / kBlockSize + 1) * kInFlight;
    const int begin = groups.own() * each;
    return {groups, each, begin, smaller(each, staged.size - begin)};
  }

  template <int V>
  DE_DEVICE void run() const {
    auto& staged = shared<Storage>().chunk;
    const auto run_goes_on_after = [&](int entry) {
      return !(staged.entry_flags[entry] & kEndsRun);
    };
    Share own = own_share<V>();
    for (uint32_t tile = 0; tile < own.groups.tiles(); ++tile) {
      const int column = own.groups.vector_in(tile) * V;
      bool is_carrying = own.is_active(tile) &&
                         (own.begin == 0 ? staged.has_head : run_goes_on_after(own.begin - 1));
      Carry<V> sum = {};
      const auto leave_carry = [&](uint32_t end) {
        staged.template carry<V>(thread_index()) = sum;
        staged.carried_ends[thread_index()] = end;
      };
      const auto finish_run = [&](uint32_t end, uint32_t row) {
        const RowPart part = {row, static_cast<int32_t>(staged.first_entry + end),
                              static_cast<uint32_t>(arguments.first_column + column),
                              own.groups.lanes_in(tile)};
        destination.finish_row(staged.table, part, sum.values);
      };
      const auto take_carry = [&](int groups_on) {
        const int thread = thread_index() + groups_on * own.groups.size();
        const Carry<V> carry = staged.template carry<V>(thread);
        DE_UNROLL
        for (int v = 0; v < V; ++v) sum.values[v] += carry.values[v];
        return staged.carried_ends[thread];
      };

      if (own.is_active(tile)) {
        sum_entries(own.begin, own.size, column, sum.values, [&](uint32_t end, uint32_t row) {
          is_carrying ? leave_carry(end) : finish_run(end, row);
          is_carrying = false;
        });
      }
      sync_warp();  // makes the compiler work out the share again, and not keep it
      own = own_share<V>();
      const bool leads_run =
          own.is_active(tile) && !is_carrying && run_goes_on_after(own.begin + own.size - 1);
      if (is_carrying) leave_carry(kRunGoesOn);

      // Groups that lie wholly inside a run add the carries after them, twice as far each time.
      for (int distance = 1;; distance *= 2) {
        const bool looks_on = is_carrying && own.begin + distance * own.each < staged.size;
        if (!any_in_block(looks_on)) break;
        const uint32_t end = looks_on ? take_carry(distance) : 0;
        sync_block();
        if (looks_on) leave_carry(end), is_carrying = end == kRunGoesOn;
      }

      if (leads_run) {
        const uint32_t end = own.begin + own.each < staged.size ? take_carry(1) : kRunGoesOn;
        if (end == kRunGoesOn) {
          store_values(arguments.tail_partial(staged.chunk, column), DType::kFloat32, sum.values);
        } else {
          finish_run(end, staged.windows[end / kInFlight].rows[end % kInFlight]);
        }
      }
      if (own.begin == 0 && own.is_active(tile) && staged.has_head) {
        sum = staged.template carry<V>(thread_index());
        store_values(arguments.head_partial(staged.chunk, column), DType::kFloat32, sum.values);
      }
      sync_block();  // the next tile reuses the carries
    }
  }

  // Adds `count` entries to `sum`. At the end of each run it calls `end_run(entry, row)`, and
  // starts anew.
  template <int V, class EndRun>
  DE_DEVICE void sum_entries(uint32_t first, int count, uint32_t column, float (&sum)[V],
                             const EndRun& end_run) const {
    const auto& staged = shared<Storage>().chunk;
    const EntryWindow<kUsesMax>* window = staged.windows + first / kInFlight;
    DE_NO_UNROLL
    for (const uint32_t end = first + count; first < end; first += kInFlight, ++window) {
      const Window<const char*> sources = window->sources;
      VectorOf<kDType, V> loaded[kInFlight];
      DE_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = load_vector<kDType, V>(sources[i] + uint64_t{column} * size_of(kDType));
      if constexpr (kUsesMax) zero_unchosen<V>(*window, column, loaded);
      // Or AMD's compiler widens between the loads, or keeps more of a table than registers hold.
      if constexpr (kDType != DType::kFloat32 || !Destination::kIsAligned) hold_loads_in_place();

      uint32_t flags = *reinterpret_cast<const uint32_t*>(staged.entry_flags + first);
      if (flags & kEndsRun * 0x01010101u) {
        const auto prefetch_row = destination.row_prefetcher(arguments.first_column + column);
        const Window<uint32_t> rows = window->rows;
        DE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (flags & kEndsRun << 8 * i) prefetch_row(rows[i]);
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
        const uint32_t last = (31u - leading_zeros(in_run)) / 8;
        end_run(first + last, window->rows[last]);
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
    const int columns = smaller(table.vector_columns, most_columns);
    if (table.width <= arguments.first_column || !destination.wants_table(table, columns)) return;
    if (thread_index() == 0) destination.begin_table(number);  // the merge has the barrier
    with_vector_columns<kMostColumns>(columns, *this, table, key - table.first_key, chunk,
                                      end - chunk);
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
class RunSummer {
 public:
  // The two launches that finish a panel's part of each row that has a run.
  struct Panel {
    const RunSummer& summer;
    RunArguments arguments;

    // With `zero_blocks` blocks more, it zeroes all the other rows.
    template <class Destination>
    void sum_runs(const Destination& destination, int64_t zero_blocks = 0) const {
      const Lookup& lookup = summer.lookup_;
      const int64_t blocks = (summer.chunks_ << summer.part_bits_) + zero_blocks;
      const uint64_t zero_share =
          blocks == 0 ? 0 : ((static_cast<uint64_t>(zero_blocks) << 32) + blocks - 1) / blocks;
      const auto launch_as = [&](auto kernel) {
        kernel = {arguments,          destination,       lookup.sample_weights,
                  lookup.max_indices, summer.part_bits_, zero_share};
        launch(kernel, blocks, summer.context_);
      };
      with_dtype(lookup.pooled_dtype, [&](auto dtype) {
        constexpr DType kDType = decltype(dtype)::value;
        if constexpr (!Destination::kIsAligned) {
          if (lookup.max_indices) return launch_as(SumRuns<kDType, true, Destination>{});
        }
        launch_as(SumRuns<kDType, false, Destination>{});
      });
    }

    template <class Destination>
    void join_runs(const Destination& destination) const {
      launch(JoinRuns<Destination>{arguments, destination, summer.most_columns_},
             summer.chunks_ - 1, summer.context_);
    }
  };

  // `most_columns` is that of each destination.
  RunSummer(const Lookup& lookup, const GradientSources& sources, int most_columns,
            Context& context)
      : lookup_(lookup),
        context_(context),
        arguments_{sources, 0, 0, 0, nullptr},
        most_columns_(std::min(most_columns, kMaxVectorBytes / size_of(lookup.pooled_dtype))) {
    for (const Table& table : lookup.tables) {
      if (table.rows > 0) widest_ = std::max<int64_t>(widest_, table.width);
    }
    const int64_t ids = sources.sorted.count;
    const int full = full_chunk(most_columns_, lookup.max_indices);
    arguments_.chunk_size = ids < kMinFullChunks * full ? kSmallChunk : full;
    chunks_ = ceil_div(ids, arguments_.chunk_size);
    const int64_t most_tables = std::min<int64_t>(sources.tables.count, ids);
    part_bits_ = chunks_ == 0 ? 0 : bits_to_hold(ceil_div(most_tables, chunks_) - 1);
    const int64_t partials = 2 * std::max<int64_t>(chunks_, 1);
    const int64_t widest_panel =
        (kFixedPartialBytes + kPartialBytesPerId * ids) / (partials * sizeof(float));
    arguments_.panel = static_cast<int32_t>(
        ceil_div(std::min(widest_, widest_panel), kMaxVectorColumns) * kMaxVectorColumns);
    if (chunks_ > 1) arguments_.partials = context.workspace<float>(partials * arguments_.panel);
  }

  int32_t chunk_size() const { return arguments_.chunk_size; }

  template <class Body>
  void for_panels(const Body& body) const {
    Panel panel = {*this, arguments_};
    for (int64_t column = 0; column < widest_; column += arguments_.panel) {
      panel.arguments.first_column = static_cast<int32_t>(column);
      body(panel);
    }
  }

  template <class Destination>
  void send_rows_to(const Destination& destination, int64_t zero_blocks = 0) const {
    for_panels([&](const Panel& panel) {
      panel.sum_runs(destination, panel.arguments.first_column == 0 ? zero_blocks : 0);
      panel.join_runs(destination);
    });
  }

 private:
  const Lookup& lookup_;
  Context& context_;
  RunArguments arguments_;
  int32_t most_columns_;
  int32_t part_bits_ = 0;
  int64_t widest_ = 1;
  int64_t chunks_ = 0;
};

}  // namespace dense_emb::gpu
