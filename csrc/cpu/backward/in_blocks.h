// Loops that store at addresses which they have just loaded, such as a counting sort's.
//
// A load may have to wait until the address of every earlier store is known. So these loops do the
// loads of several ids first, and then their stores.
//
// Everything is static: a copy compiled for AVX-512 must never serve another instruction set.
#pragma once

#include <cstdint>

namespace dense_emb::cpu {

// Calls `last(i, second(first(i)))` for each i in [0, count). Each of the three sees them in order.
template <class First, class Second, class Last>
static inline __attribute__((always_inline)) void in_blocks(int64_t count, const First& first,
                                                            const Second& second,
                                                            const Last& last) {
  constexpr int kBlock = 8;
  int64_t i = 0;
  for (; i + kBlock <= count; i += kBlock) {
    uint32_t values[kBlock];
#pragma GCC unroll 8
    for (int j = 0; j < kBlock; ++j) values[j] = first(i + j);
#pragma GCC unroll 8
    for (int j = 0; j < kBlock; ++j) values[j] = second(values[j]);
#pragma GCC unroll 8
    for (int j = 0; j < kBlock; ++j) last(i + j, values[j]);
  }
  for (; i < count; ++i) last(i, second(first(i)));
}

template <class First, class Last>
static inline __attribute__((always_inline)) void in_blocks(int64_t count, const First& first,
                                                            const Last& last) {
  in_blocks(count, first, [](uint32_t value) { return value; }, last);
}

}  // namespace dense_emb::cpu
