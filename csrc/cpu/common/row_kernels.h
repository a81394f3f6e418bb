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

// Larger results are evicted before anything reads them, so they use non-temporal stores.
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
  union {
    float divisor;
    uint32_t row;  // of a table gradient, which is never divided
  };
};

// Finished rows of a table gradient, in float32. Any gap between two of them holds zeros.
struct SummedRows {
  static constexpr int kMostRows = 16;

  const Segment* segments;  // for their row numbers
  int count;
  const float* sums;
  int64_t stride;  // in floats
};

// Takes the rows of a table gradient, a few at a time, in place of a store.
struct RowConsumer {
  // An array with a row for each of the table's.
  struct Rows {
    const char* data;
    int64_t stride;
    int64_t bytes;
  };
  using Take = void (*)(RowConsumer& self, const SummedRows& rows);

  Take take;
  int32_t width;
  int prefetch_distance = 0;  // in rows
  int touched_count = 0;
  Rows touched[3] = {};  // what `take` reads, to be prefetched
};

// Where sums wait for a consumer. It starts as zeros.
struct SumBuffer {
  float* sums;
  int64_t stride;  // in floats
  int rows;        // at most SummedRows::kMostRows
};

struct RowUpdater : RowConsumer {
  Table table;
  TableUpdate update;
  StepFactors factors;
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
  int32_t prefetch_distance;  // at least this many ids follow the last bag
  char* pooled;
  int64_t pooled_stride;
  Destination destination;
};

struct Term {
  float* total;
  const char* row;
  float scale;
};

struct RowKernels {
  // destination = sum(scale * row) / divisor, for each segment.
  void (*sum)(const char* const* rows, const float* scales, const Segment* segments, int count,
              RowFormat format, Destination destination);

  // The same sums, without the division, for `consumer`.
  void (*sum_and_consume)(const char* const* rows, const float* scales, const Segment* segments,
                          int count, RowFormat format, RowConsumer& consumer, SumBuffer buffer);

  // The same sums, straight from the ids. It stops at a bag with a bad id or with more than
  // kPieceRows ids, and returns the number of bags before that one.
  int32_t (*sum_bags)(const BagRun& run, RowFormat format);

  // total += scale * row, for each term in turn.
  void (*scatter)(const Term* terms, int count, RowFormat format);

  // results[i] = dot(rows[i], gradients[i])
  void (*dot)(const char* const* rows, const char* const* gradients, int count, RowFormat format,
              DType gradient_dtype, float* results);

  // Where `row` exceeds `best`, or is the bag's first, keeps its value and its position.
  void (*update_max)(const char* row, RowFormat format, int32_t position, float* best,
                     int32_t* max_indices);

  // total += scale * row, where `max_indices` equals `position`; everywhere, if it is null.
  void (*add_at_max)(const char* row, RowFormat format, float scale, int32_t position,
                     const int32_t* max_indices, float* total);

  void (*store)(const float* values, int64_t width, char* destination, DType dtype);
  void (*zero)(char* begin, int64_t bytes, bool bypass_cache);

  // The `take` of a RowUpdater, and of a RowNorm.
  RowConsumer::Take (*updater)(Rule rule, DType table_dtype);
  RowConsumer::Take (*norm)(GradientNorms::Order order);
};

const RowKernels& row_kernels();

// For the kernels that go through a row column by column, without tiles. On a narrow row that
// AVX-512's vectors do not fill, its loops for the remainder cost more than those vectors save.
const RowKernels& column_kernels(int64_t width);

// The sets that this processor has, slowest first. The last is in use, until another is chosen.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace dense_emb::cpu
