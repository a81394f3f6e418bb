// One wide multiplication takes 16 bytes, which keeps up with memory without vector instructions.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "core/checksum.h"

namespace dense_emb::cpu {

constexpr int64_t kChecksumPrefetchBytes = 2048;

// To load a key takes fewer instructions than to compute it.
constexpr int kTabledPlaces = 64;
inline constexpr auto kKeys = [] {
  std::array<ChecksumKeys, kTabledPlaces> keys = {};
  for (int place = 0; place < kTabledPlaces; ++place) keys[place] = checksum_keys(place);
  return keys;
}();

template <class T>
uint64_t read_word(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

// The first 8 of `bytes` bytes, or all of them. Two reads that overlap agree where they do.
inline uint64_t read_up_to_8(const char* address, int64_t bytes) {
  if (bytes >= 8) return read_word<uint64_t>(address);
  if (bytes >= 4) {
    return read_word<uint32_t>(address) | read_word<uint32_t>(address + bytes - 4)
                                              << 8 * (bytes - 4);
  }
  if (bytes >= 2) {
    return read_word<uint16_t>(address) | read_word<uint16_t>(address + bytes - 2)
                                              << 8 * (bytes - 2);
  }
  return read_word<uint8_t>(address);
}

__attribute__((always_inline)) inline uint64_t checksum_of(const char* row, int64_t bytes) {
  const auto term = [&](ChecksumKeys keys, int64_t place) {
    const char* const piece = row + place * kChecksumPieceBytes;
    return checksum_term(keys, read_word<uint64_t>(piece), read_word<uint64_t>(piece + 8));
  };
  const int64_t whole = bytes / kChecksumPieceBytes, rest = bytes % kChecksumPieceBytes;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(row) + kChecksumPrefetchBytes;
  uint64_t sum = 0;
  int64_t place = 0;
  for (; place + 4 <= std::min<int64_t>(whole, kTabledPlaces); place += 4) {
    __builtin_prefetch(reinterpret_cast<char*>(ahead + place * kChecksumPieceBytes));
    for (int i = 0; i < 4; ++i) sum += term(kKeys[place + i], place + i);
  }
  for (; place < whole; ++place) {
    __builtin_prefetch(reinterpret_cast<char*>(ahead + place * kChecksumPieceBytes));
    sum += term(checksum_keys(place), place);
  }
  if (rest == 0) return sum;
  const char* const last = row + bytes - rest;
  const uint64_t second = rest > 8 ? read_up_to_8(last + 8, rest - 8) : 0;
  return sum + checksum_term(checksum_keys(whole), read_up_to_8(last, rest), second);
}

}  // namespace dense_emb::cpu
