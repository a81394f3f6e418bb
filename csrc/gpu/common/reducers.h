// What a thread keeps of a bag while it reads the bag's rows. All zeros is an empty bag.
#pragma once

#include "gpu/common/vectors.h"

namespace dense_emb::gpu {

// One correction step is as good as a division, in a fraction of the code and the registers.
template <int V>
DE_DEVICE void divide(float (&values)[V], uint32_t count) {
  if (count < 2) return;
  const float divisor = static_cast<float>(count), reciprocal = rough_reciprocal(divisor);
  DE_UNROLL
  for (int v = 0; v < V; ++v) {
    const float estimate = values[v] * reciprocal;
    const float rest = fmaf(-estimate, divisor, values[v]);
    values[v] = rest == rest ? fmaf(rest, reciprocal, estimate) : estimate;
  }
}

template <int V>
struct Sum {
  float values[V];
  uint32_t count;

  DE_DEVICE void count_rows(int rows) { count += rows; }

  template <class Vector>
  DE_DEVICE void add(const Vector& vector, float weight, uint32_t /*position*/) {
    DE_UNROLL
    for (int v = 0; v < V; ++v) values[v] = fmaf(weight, vector[v], values[v]);
  }

  DE_DEVICE void merge(const Sum& other) {
    DE_UNROLL
    for (int v = 0; v < V; ++v) values[v] += other.values[v];
    count += other.count;
  }

  DE_DEVICE void finish(Mode mode) {
    if (mode == Mode::kMean) divide(values, count);
  }

  DE_DEVICE int32_t max_index(int /*v*/) const { return kNoMaxIndex; }
};

template <int V>
struct Max {
  float values[V];
  uint32_t ends[V];  // one past the position of the id that gave the value; 0 for none

  // A NaN beats any number, and nothing beats a NaN.
  DE_DEVICE static bool beats(float value, float held) { return held == held && !(value <= held); }

  DE_DEVICE void count_rows(int /*rows*/) {}

  // Positions rise, so a tie stays with the first.
  template <class Vector>
  DE_DEVICE void add(const Vector& vector, float /*weight*/, uint32_t position) {
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      const float value = vector[v];
      if (ends[v] == 0 || beats(value, values[v])) take(v, value, position + 1);
    }
  }

  DE_DEVICE void merge(const Max& other) {
    DE_UNROLL
    for (int v = 0; v < V; ++v) {
      if (other.ends[v] == 0) continue;
      const bool wins = other.ends[v] < ends[v] ? !beats(values[v], other.values[v])
                                                : ends[v] == 0 || beats(other.values[v], values[v]);
      if (wins) take(v, other.values[v], other.ends[v]);
    }
  }

  DE_DEVICE void finish(Mode /*mode*/) {}

  DE_DEVICE int32_t max_index(int v) const {
    static_assert(kNoMaxIndex == -1);
    return ends[v] - 1;
  }

  DE_DEVICE void take(int v, float value, uint32_t end) {
    values[v] = value;
    ends[v] = end;
  }
};

// No reducer is larger than this, for each column that it holds.
constexpr int kReducerBytesPerColumn = 8;

}  // namespace dense_emb::gpu
