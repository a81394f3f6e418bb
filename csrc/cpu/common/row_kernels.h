// The vectorised loops. Tasks, threads and the reporting of faults are their callers' job.
#pragma once

#include <string>
#include <vector>

#include "core/backend.h"

namespace dense_emb::cpu {

constexpr int kCacheLine = 64;

// How far ahead in a list of rows the kernels prefetch. A list ends in this many spare entries.
constexpr int kPrefetchDistance = 32;

// A longer sum is made in pieces of this many rows, counted from its own start.
constexpr int kPieceRows = 1024;

// Larger results are evicted before anything reads them, so they use non-temporal stores. On
// smaller ones those stores are quicker too, but the next layer then loses more than that.
constexpr int64_t kBypassCacheBytes = 16 << 20;

struct RowFormat {
  int64_t width;
  int64_t column_stride;
  DType dtype;
  Encoding encoding = Encoding::kPlain;  // only `sum`, `sum_bags` and `update_max` take another
};

// Static, since a copy compiled for AVX-512 must never serve another instruction set.
static constexpr int64_t row_bytes(const RowFormat& format) {
  return format.encoding == Encoding::kPlain ? format.width * size_of(format.dtype)
                                             : quantized_row_bytes(format.encoding, format.width);
}

// The rows from the previous segment's `end` to this one's.
struct Segment {
  char* destination;
  int64_t gap;  // bytes before the destination, to be zeroed
  int32_t end;
  float divisor;
};

// Where a bucket's ids are grouped. Each array has an entry for each id, and spare ones.
struct GroupingArrays {
  static constexpr int kSpareEntries = 64;

  uint32_t* id_rows;  // by position
  int32_t* payloads;  // by position
  uint64_t* bitmap;
  uint32_t* slots;   // by position
  uint32_t* rows;    // by slot
  int32_t* cursors;  // by slot
  int32_t* ends;     // by group
  int32_t* grouped_payloads;
};

// The terms of some whole rows of a table gradient.
struct RowWindow {
  RowFormat format;
  const uint32_t* rows;
  const int32_t* ends;  // of each row's terms, plus `first_term`
  int32_t first_term;
  int32_t row_count;
  bool terms_are_sums;  // each row has one, in float32 and with a scale of 1
  const char* terms[kPieceRows + kPrefetchDistance];
  float scales[kPieceRows + kPrefetchDistance];
};

// Finished rows of a table gradient, in float32. Both lists end in spare entries.
struct SummedRows {
  static constexpr int kMostAtOnce = 16;

  const uint32_t* rows;
  const char* const* sums;
  int count;
};

// Sums wait for their consumer in a buffer, with this many floats from one row to the next.
static constexpr int64_t buffer_stride(int64_t width) { return (width + 15) / 16 * 16; }

// Narrow rows are summed in memory, each in its slot. None crosses more cache lines than it must.
constexpr int kWidestInSlots = 32;
static constexpr int64_t slot_stride(int64_t width) {
  return width == 1 ? 1 : 2 << (31 - __builtin_clz(width - 1));
}

// How many rows a consumer works on at once: about 32 cache lines of sums.
static constexpr int rows_at_once(int64_t width) {
  const int64_t rows = 512 / buffer_stride(width);
  return rows < 1 ? 1 : rows < SummedRows::kMostAtOnce ? rows : SummedRows::kMostAtOnce;
}

// Takes the rows of a table gradient, a few at a time, in place of a store.
struct RowConsumer {
  using Take = void (*)(RowConsumer& self, const SummedRows& rows);

  Take take;
  int32_t width;
};

struct RowUpdater : RowConsumer {
  Table table;
  TableUpdate update;
  StepFactors factors;
  int prefetch_distance;  // in rows of the table and its state
};

struct RowNorm : RowConsumer {
  double total = 0;  // the sum of the magnitudes or of their squares, or the largest magnitude
};

struct Destination {
  DType dtype;
  bool divide;
  bool bypass_cache;
};

// Neighbouring bags of one slice, whose table is not sharded.
struct BagRun {
  const char* table;
  int64_t row_stride;
  uint64_t rows;
  uint64_t padding;
  IndexArray ids;
  const float* sample_weights;  // or null
  const int32_t* offsets;       // checked
  int32_t bags;
  bool one_id_each;
  int32_t prefetch_distance;  // at least this many ids follow the last bag
  char* pooled;
  int64_t pooled_stride;
  Destination destination;
};

struct ForwardKernels {
  // destination = sum(scale * row) / divisor, for each segment. The backward's stores use it too.
  void (*sum)(const char* const* rows, const float* scales, const Segment* segments, int count,
              RowFormat format, Destination destination);

  // The same sums, straight from the ids. It stops at a bag with a bad id or with more than
  // kPieceRows ids, and returns the number of bags before that one.
  int32_t (*sum_bags)(const BagRun& run, RowFormat format);

  // Where `row` exceeds `best`, or is the bag's first, keeps its value and its position.
  void (*update_max)(const char* row, RowFormat format, int32_t position, float* best,
                     int32_t* max_indices);

  void (*store)(const float* values, int64_t width, char* destination, DType dtype);
  void (*zero)(char* begin, int64_t bytes, bool bypass_cache);
};

struct BackwardKernels {
  // Fills `slots` and `rows` from `id_rows`, and returns the number of slots.
  int32_t (*assign_slots)(const GroupingArrays& arrays, int32_t count, uint32_t first_row,
                          uint32_t end_row);

  // Adds each of the window's first `count` terms to its slot's row of `sums`, in turn.
  void (*add_to_slots)(const RowWindow& window, const uint32_t* slots, int count, float* sums,
                       int64_t stride);

  // The sums that `sum` would give, for `consumer`.
  void (*sum_and_consume)(const RowWindow& window, RowConsumer& consumer, float* buffer);

  // results[i] = dot(rows[i], gradients[i])
  void (*dot)(const char* const* rows, const char* const* gradients, int count, RowFormat format,
              DType gradient_dtype, float* results);

  // total += scale * row, where `max_indices` equals `position`; everywhere, if it is null.
  void (*add_at_max)(const char* row, RowFormat format, float scale, int32_t position,
                     const int32_t* max_indices, float* total);

  // The `take` of a RowUpdater, and of a RowNorm.
  RowConsumer::Take (*updater)(Rule rule, DType table_dtype);
  RowConsumer::Take (*norm)(GradientNorms::Order order);
};

struct RowKernels : ForwardKernels, BackwardKernels {};

const RowKernels& row_kernels();

// For the kernels that go through a row column by column, without tiles. On a narrow row that
// AVX-512's vectors do not fill, its loops for the remainder cost more than those vectors save.
const RowKernels& column_kernels(int64_t width);

// The sets that this processor has, slowest first. The last is in use, until another is chosen.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace dense_emb::cpu
