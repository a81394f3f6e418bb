// Reads and writes single elements of arrays whose type is known only at run time.
#pragma once

#include "core/lookup.h"
#include "core/number_formats.h"

namespace dense_emb::cpu {

inline int64_t read(const IndexArray& array, int64_t i) {
  const char* address = array.data + i * array.stride;
  return array.is_64_bit ? *reinterpret_cast<const int64_t*>(address)
                         : *reinterpret_cast<const int32_t*>(address);
}

inline int64_t read_offset(const Bags& bags, int64_t entry) {
  return bags.is_implied(entry) ? bags.implied_offset(entry) : read(bags.offsets, entry);
}

inline float sample_weight(const float* weights, int64_t position) {
  return weights ? weights[position] : 1;
}

inline void write(const FloatArray& array, int64_t i, float value) {
  char* address = array.data + i * size_of(array.dtype);
  if (array.dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<uint16_t*>(address) = array.dtype == DType::kFloat16
                                                ? round_to_float16<uint32_t>(value)
                                                : round_to_bfloat16(bit_cast<uint32_t>(value));
  }
}

}  // namespace dense_emb::cpu
