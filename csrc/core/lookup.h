// What a lookup is. A back end sees these descriptors and raw pointers, and nothing of torch.
// Functions are constexpr so that GPU code can call them too.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace dense_emb {

constexpr int64_t kMaxIds = INT32_MAX;  // also the most bags, and the widest row
constexpr int64_t kMaxRows = UINT32_MAX - 1;

// The two row numbers above every real one.
constexpr uint32_t kAbsent = UINT32_MAX;         // padding or a bad id: not summed, not counted
constexpr uint32_t kElsewhere = UINT32_MAX - 1;  // in another shard: counted, but not summed

// The padding id of a dynamic table, for a raw id without a row. It lies beyond every table.
constexpr uint32_t kNoRow = kMaxRows;
constexpr bool is_raw_id_without_row(int64_t id, uint64_t padding) {
  return id == kNoRow && padding == kNoRow;
}

constexpr int32_t kNoMaxIndex = -1;

enum class Mode : int32_t { kSum, kMean, kMax, kUnpooled };
enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How a table's rows are stored. A quantized row is its codes, low bits first, then a scale and a
// bias: float32 for 8 bits, float16 for 4. An element is `scale * code + bias`. Such rows have no
// alignment, and only the forward reads them.
enum class Encoding : int32_t { kPlain, kRowwise8, kRowwise4 };

// Of a quantized row.
constexpr int64_t code_bytes(Encoding encoding, int64_t width) {
  return encoding == Encoding::kRowwise4 ? ceil_div(width, 2) : width;
}
constexpr int factor_bytes(Encoding encoding) { return encoding == Encoding::kRowwise4 ? 4 : 8; }
constexpr int64_t quantized_row_bytes(Encoding encoding, int64_t width) {
  return code_bytes(encoding, width) + factor_bytes(encoding);
}

constexpr int bits_to_hold(uint64_t value) {
  int bits = 0;
  for (; value != 0; value >>= 1) ++bits;
  return bits;
}

// Calls `body` with `dtype` as a compile-time constant.
template <class Body>
void with_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(std::integral_constant<DType, DType::kFloat32>());
    case DType::kFloat16:
      return body(std::integral_constant<DType, DType::kFloat16>());
    case DType::kBFloat16:
      return body(std::integral_constant<DType, DType::kBFloat16>());
  }
}

// The same for an encoding other than kPlain.
template <class Body>
void with_quantized(Encoding encoding, const Body& body) {
  if (encoding == Encoding::kRowwise8) {
    body(std::integral_constant<Encoding, Encoding::kRowwise8>());
  } else {
    body(std::integral_constant<Encoding, Encoding::kRowwise4>());
  }
}

// Every stride is in bytes, unless it says otherwise.
struct IndexArray {
  const char* data;
  int64_t stride;
  bool is_64_bit;
};

// Calls `body` with a typed pointer to a packed array.
template <class Body>
auto with_elements(const IndexArray& array, const Body& body) {
  if (array.is_64_bit) return body(reinterpret_cast<const int64_t*>(array.data));
  return body(reinterpret_cast<const int32_t*>(array.data));
}

// Packed.
struct FloatArray {
  char* data;
  DType dtype;
};

// Bag b holds the ids at positions [offsets[b], offsets[b + 1]).
struct Bags {
  IndexArray offsets;
  int32_t count;
  int32_t id_count;
  bool spare_ids;  // the last bag may end before the last id
  // How many of the last offsets are not in memory: none, the closing one, or all of them. They
  // count back from `id_count`, in steps of `implied_length`.
  uint32_t implied_offsets = 0;
  int32_t implied_length = 0;

  static constexpr Bags of_one_id(int32_t ids) { return {{}, ids, ids, false, ids + 1u, 1}; }

  constexpr bool is_implied(uint32_t entry) const { return count - entry < implied_offsets; }
  constexpr int32_t implied_offset(uint32_t entry) const {
    return id_count - static_cast<int32_t>(count - entry) * implied_length;
  }
};

// A window on a weight tensor or on its gradient. It holds rows [first_row, first_row + rows) of a
// table of `id_limit` rows: all of them, unless the table is sharded.
struct Table {
  char* data;
  int64_t row_stride;
  int64_t column_stride;
  int32_t width;
  uint32_t rows;
  uint32_t first_row;
  uint32_t id_limit;

  constexpr bool is_beyond(int64_t id) const { return static_cast<uint64_t>(id) >= id_limit; }
  constexpr bool rejects(int64_t id, uint32_t padding) const {
    return is_beyond(id) && !is_raw_id_without_row(id, padding);
  }

  // The row of this window that `id` names, or kAbsent, or kElsewhere.
  constexpr uint32_t row_of(int64_t id, uint32_t padding) const {
    const bool absent = is_beyond(id) | (static_cast<uint32_t>(id) == padding);
    const uint32_t row = static_cast<uint32_t>(id) - first_row;
    return absent ? kAbsent : row < rows ? row : kElsewhere;
  }

  constexpr char* row(uint32_t number) const { return data + number * row_stride; }
};

// The bags of one feature from one rank. A fixed batch differs from a variable one only in strides.
struct Slice {
  // One row a bag, with adjacent columns: the output, or in a backward its gradient. If unpooled,
  // one row an id, from the call's first on: only the offsets tell which ids are this slice's.
  char* pooled;
  int64_t pooled_stride;
  // The same rows in a packed output, in elements. `max_indices` has this layout.
  int64_t packed_offset;
  int64_t packed_stride;
  int32_t first_bag;
  int32_t bags;
  int32_t feature;
  int32_t table;
  uint32_t padding;  // kAbsent: none
  Mode mode;

  constexpr char* pooled_row(int32_t bag) const {
    return pooled + (bag - first_bag) * pooled_stride;
  }
  constexpr int64_t packed_row(int32_t bag) const {
    return packed_offset + (bag - first_bag) * packed_stride;
  }
};

struct Lookup {
  std::vector<Table> tables;
  std::vector<Slice> slices;  // in bag order; none is empty
  IndexArray ids;             // packed
  Bags bags;
  const float* sample_weights;  // or null
  int32_t* max_indices;         // MAX: for each output element, the position of the id that gave it
  DType table_dtype;
  DType pooled_dtype;
  // If the rows are quantized, `table_dtype` is kFloat32, and every `column_stride` is 1.
  Encoding encoding = Encoding::kPlain;

  // In a forward all slices have it or none. A sum of several backwards may mix them.
  bool has_unpooled_slices() const {
    return std::any_of(slices.begin(), slices.end(),
                       [](const Slice& slice) { return slice.mode == Mode::kUnpooled; });
  }
};

}  // namespace dense_emb
