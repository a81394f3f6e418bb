// Loads and stores of rows. A thread holds V adjacent columns: 16 bytes, where alignment allows.
#pragma once

#include <cmath>

#include "core/number_formats.h"
#include "gpu/platform/platform.h"

namespace dense_emb::gpu {

constexpr int kMaxVectorBytes = 16;
constexpr int kMaxVectorColumns = kMaxVectorBytes / 2;

// In a call with MAX, a thread also holds an int32 index for each column.
constexpr int most_columns(bool uses_max) {
  return uses_max ? kMaxVectorBytes / sizeof(int32_t) : kMaxVectorColumns;
}

// Row loads that a thread issues before it waits for the first.
constexpr int kInFlight = 4;

// One value for each row in flight, which a single instruction moves.
template <class T>
struct alignas(16) Window {
  T values[kInFlight];

  DE_DEVICE T& operator[](int i) { return values[i]; }
  DE_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class To, class From>
DE_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <DType kDType, int V>
using VectorOf = Vector<V * size_of(kDType)>;

template <DType kDType, int V>
DE_DEVICE VectorOf<kDType, V> load_vector(const char* address) {
  return load(reinterpret_cast<const VectorOf<kDType, V>*>(address));
}

template <DType kDType, int kBytes>
DE_DEVICE float element(const Vector<kBytes>& vector, int v) {
  if constexpr (kDType == DType::kFloat32) {
    return same_bits<float>(vector.words[v]);
  } else {
    // For sm_100, nvcc would widen all of a thread's rows ahead of their loop, and spill them.
    const uint32_t pair = not_hoisted(vector.words[v / 2]);
    if (kDType == DType::kFloat16) return from_float16(v % 2 ? pair >> 16 : pair & 0xffff);
    return same_bits<float>(v % 2 ? pair & 0xffff0000 : pair << 16);
  }
}

// An odd width misaligns the features after it in the output. They keep their wide loads of table
// rows, and only their accesses to the output go element by element.
template <class Element, bool kIsAligned = false, int V>
DE_DEVICE void store_elements(char* address, const uint32_t (&elements)[V]) {
  constexpr int kBytes = smaller<int>(V * sizeof(Element), kMaxVectorBytes);
  constexpr int kPerVector = kBytes / sizeof(Element), kPerWord = 4 / sizeof(Element);
  if (kIsAligned || V == 1 || reinterpret_cast<uintptr_t>(address) % kBytes == 0) {
    DE_UNROLL
    for (int first = 0; first < V; first += kPerVector) {
      Vector<kBytes> vector = {};
      DE_UNROLL
      for (int v = 0; v < kPerVector; ++v) {
        vector.words[v / kPerWord] |= elements[first + v] << (v % kPerWord * 16);
      }
      store_streaming(reinterpret_cast<Vector<kBytes>*>(address) + first / kPerVector, vector);
    }
  } else {
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      store(reinterpret_cast<Element*>(address) + v, static_cast<Element>(elements[v]));
    }
  }
}

template <class Element, bool kIsAligned, int V>
DE_DEVICE void load_elements(const char* address, uint32_t (&elements)[V]) {
  constexpr int kBytes = smaller<int>(V * sizeof(Element), kMaxVectorBytes);
  constexpr int kPerVector = kBytes / sizeof(Element), kPerWord = 4 / sizeof(Element);
  if (kIsAligned || V == 1 || reinterpret_cast<uintptr_t>(address) % kBytes == 0) {
    DE_UNROLL
    for (int first = 0; first < V; first += kPerVector) {
      const auto vector =
          load(reinterpret_cast<const Vector<kBytes>*>(address) + first / kPerVector);
      DE_UNROLL
      for (int v = 0; v < kPerVector; ++v) {
        elements[first + v] =
            static_cast<Element>(vector.words[v / kPerWord] >> (v % kPerWord * 16));
      }
    }
  } else {
    DE_UNROLL
    for (int v = 0; v < V; ++v) elements[v] = load(reinterpret_cast<const Element*>(address) + v);
  }
}

// Rounds `values` to `dtype`, and stores them at any address, unless it is known to be aligned.
template <bool kIsAligned = false, int V>
DE_DEVICE void store_values(char* address, DType dtype, const float (&values)[V]) {
  uint32_t elements[V];
  DE_UNROLL
  for (int v = 0; v < V; ++v) elements[v] = same_bits<uint32_t>(values[v]);
  if (dtype == DType::kFloat32) return store_elements<uint32_t, kIsAligned>(address, elements);
  if (dtype == DType::kFloat16) {
    DE_UNROLL
    for (int v = 0; v < V; ++v) elements[v] = to_float16(values[v]);
  } else {
    DE_UNROLL
    for (int v = 0; v < V; ++v) elements[v] = to_bfloat16(values[v]);
  }
  store_elements<uint16_t, kIsAligned>(address, elements);
}

template <bool kIsAligned = false, int V>
DE_DEVICE void load_values(const char* address, DType dtype, float (&values)[V]) {
  uint32_t elements[V];
  if (dtype == DType::kFloat32) {
    load_elements<uint32_t, kIsAligned>(address, elements);
    DE_UNROLL
    for (int v = 0; v < V; ++v) values[v] = same_bits<float>(elements[v]);
    return;
  }
  load_elements<uint16_t, kIsAligned>(address, elements);
  if (dtype == DType::kFloat16) {
    DE_UNROLL
    for (int v = 0; v < V; ++v) values[v] = from_float16(elements[v]);
  } else {
    DE_UNROLL
    for (int v = 0; v < V; ++v) values[v] = same_bits<float>(elements[v] << 16);
  }
}

// The most columns that a thread can load at once, from every row of a matrix.
constexpr int vector_columns(uintptr_t address, int64_t row_stride, int32_t width, int item_size) {
  const uint64_t bytes = address | row_stride | int64_t{width} * item_size | kMaxVectorBytes;
  return static_cast<int>(bytes & -bytes) / item_size;
}

template <DType kDType>
constexpr int kFullVector = kMaxVectorBytes / size_of(kDType);

// Calls `body.run<V>(arguments...)` for the largest V that passes neither `columns` nor kMost. One
// kernel thus serves features of every alignment.
template <int kMost, class Body, class... Arguments>
DE_DEVICE void with_vector_columns(int columns, const Body& body, Arguments&&... arguments) {
  if constexpr (kMost > 1) {
    if (columns < kMost) return with_vector_columns<kMost / 2>(columns, body, arguments...);
  }
  body.template run<kMost>(arguments...);
}

}  // namespace dense_emb::gpu
