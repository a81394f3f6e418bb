// XXH64 with seed 0, as in https://github.com/Cyan4973/xxHash/blob/dev/doc/xxhash_spec.md.
// Trained tables depend on every bit of it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace dense_emb {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// From an address of any alignment.
template <class T>
T load_unaligned(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

inline uint64_t xxh64(std::string_view bytes) {
  constexpr uint64_t kPrime1 = 0x9e3779b185ebca87, kPrime2 = 0xc2b2ae3d27d4eb4f,
                     kPrime3 = 0x165667b19e3779f9, kPrime4 = 0x85ebca77c2b2ae63,
                     kPrime5 = 0x27d4eb2f165667c5;
  const auto rotate = [](uint64_t bits, int by) { return bits << by | bits >> (64 - by); };
  const auto round = [&](uint64_t sum, uint64_t word) {
    return rotate(sum + word * kPrime2, 31) * kPrime1;
  };
  const char* next = bytes.data();
  size_t left = bytes.size();

  uint64_t hash = kPrime5;
  if (left >= 32) {
    uint64_t sums[] = {kPrime1 + kPrime2, kPrime2, 0, 0 - kPrime1};
    for (; left >= 32; left -= 32, next += 32) {
      for (int i = 0; i < 4; ++i) sums[i] = round(sums[i], load_unaligned<uint64_t>(next + 8 * i));
    }
    hash = rotate(sums[0], 1) + rotate(sums[1], 7) + rotate(sums[2], 12) + rotate(sums[3], 18);
    for (const uint64_t sum : sums) hash = (hash ^ round(0, sum)) * kPrime1 + kPrime4;
  }
  hash += bytes.size();

  for (; left >= 8; left -= 8, next += 8) {
    hash = rotate(hash ^ round(0, load_unaligned<uint64_t>(next)), 27) * kPrime1 + kPrime4;
  }
  for (; left >= 4; left -= 4, next += 4) {
    hash = rotate(hash ^ load_unaligned<uint32_t>(next) * kPrime1, 23) * kPrime2 + kPrime3;
  }
  for (; left >= 1; left -= 1, next += 1) {
    hash = rotate(hash ^ load_unaligned<uint8_t>(next) * kPrime5, 11) * kPrime1;
  }

  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

}  // namespace dense_emb
