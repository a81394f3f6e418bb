// A 64-bit checksum of each row's bytes. Published versions depend on every bit of it.
//
// A row is cut into pieces of 16 bytes, and the last is padded with zeros. Its checksum is the sum
// of a term for each piece, so any number of threads can share a row. No term is linear in its
// piece, and each place has its own keys, so edits that cancel in a plain sum do not cancel here.
#pragma once

#include <cstdint>

namespace dense_emb {

constexpr int kChecksumPieceBytes = 16;

struct ChecksumKeys {
  uint64_t first;
  uint64_t second;
};

// `place` counts a row's pieces from 0.
constexpr ChecksumKeys checksum_keys(uint64_t place) {
  return {(place + 1) * 0x9e3779b97f4a7c15, (place + 1) * 0xb7e151628aed2a6b};
}

// `first` and `second` are the piece's little-endian halves.
constexpr uint64_t checksum_term(ChecksumKeys keys, uint64_t first, uint64_t second) {
  const uint64_t a = first ^ keys.first, b = second ^ keys.second;
  return a * b ^ static_cast<uint64_t>(__uint128_t{a} * b >> 64);
}

struct RowChecksums {
  const char* rows;  // of any alignment
  int64_t count;
  int64_t row_bytes;
  int64_t row_stride;

  // Without `known`, `checksums` is filled. With it, `differs` is.
  const uint64_t* known;
  uint64_t* checksums;
  uint8_t* differs;
};

}  // namespace dense_emb
