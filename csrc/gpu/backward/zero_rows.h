// Zeroes the rows of a dense gradient that no id names, so that each row is written once.
#pragma once

#include "gpu/backward/table_gradient.h"

namespace dense_emb::gpu {

constexpr int kMostRowsToZero = 8 * kBlockSize;  // by one block

constexpr uint32_t rows_per_zero_block(int64_t row_bytes) {
  constexpr uint32_t kBytes = 256 << 10;
  return row_bytes >= kBytes
             ? 1
             : smaller<uint32_t>(kBytes / static_cast<uint32_t>(row_bytes), kMostRowsToZero);
}

// Returns the number of blocks.
inline int64_t assign_zero_blocks(std::vector<KeyedTable>& tables, DType dtype) {
  int64_t blocks = 0;
  for (KeyedTable& table : tables) {
    table.first_zero_block = blocks;
    blocks += ceil_div(table.rows, rows_per_zero_block(int64_t{table.width} * size_of(dtype)));
  }
  return blocks;
}

// A block takes consecutive rows of one table. First a thread for each row looks for it among the
// sorted keys. Then each thread takes every kBlockSize-th vector of the rows.
struct ZeroUnusedRows {
  struct Flags {
    bool is_used[kMostRowsToZero];
  };

  const GradientSources& sources;
  DType dtype;
  Flags& flags;  // in shared memory

  DE_DEVICE void operator()(int64_t block) const {
    const KeyedTable table = sources.tables[sources.tables.find(
        block, [](const KeyedTable& each) { return each.first_zero_block; })];
    const int64_t row_bytes = int64_t{table.width} * size_of(dtype);
    const uint32_t most = rows_per_zero_block(row_bytes);
    const uint32_t first = (block - table.first_zero_block) * most;
    const int rows = smaller(table.rows - first, most);

    const SortedIds& sorted = sources.sorted;
    const uint32_t first_key = table.first_key + first;
    // Even lanes find where the rows' keys begin, and odd ones where they end.
    const uint32_t bound =
        sorted.lower_bound(0, sorted.count, first_key + thread_index() % 2 * rows);
    const int32_t begin = shuffle(bound, 0), end = shuffle(bound, 1);
    for (int row = thread_index(); row < rows; row += kBlockSize) {
      const int32_t found = sorted.lower_bound(begin, end, first_key + row);
      flags.is_used[row] = found < end && load(sorted.keys + found) == first_key + row;
    }
    sync_block();

    // In units of two bytes, whatever the dtype.
    char* const memory = table.gradient + first * row_bytes;
    const int units = vector_columns(reinterpret_cast<uintptr_t>(memory), row_bytes, 0, 2);
    with_vector_columns<kMaxVectorColumns>(units, *this, memory, rows, row_bytes);
  }

  template <int kUnits>
  DE_DEVICE void run(char* memory, int rows, int64_t row_bytes) const {
    const uint32_t vectors = row_bytes / (2 * kUnits);  // in a row
    const uint32_t row_step = kBlockSize / vectors, vector_step = kBlockSize % vectors;
    auto* next = reinterpret_cast<Vector<2 * kUnits>*>(memory) + thread_index();
    uint32_t vector = thread_index() % vectors;
    for (int row = thread_index() / vectors; row < rows; row += row_step, next += kBlockSize) {
      if (!flags.is_used[row]) store_streaming(next, {});
      vector += vector_step;
      if (vector >= vectors) vector -= vectors, ++row;
    }
  }
};

}  // namespace dense_emb::gpu
