// The optimizers' rules, once for the CPU and the GPU. `Float` and `Bits` are float and uint32_t,
// or vectors of them.
//
// Functions are constexpr so that GPU code can call them, and static for the reason given in
// number_formats.h.
#pragma once

#include "core/lookup.h"
#include "core/number_formats.h"

namespace dense_emb {

enum class Rule : int32_t { kSgd, kAdagrad, kRowwiseAdagrad, kSparseAdam };

// One table's state and options. Pointers are to the table's device, so that a step can be
// captured.
struct TableUpdate {
  // Contiguous. Adagrad: the sums, [rows, width]. Row-wise: the sums, [rows]. Adam: both averages.
  float* state[2];
  int64_t* step;                 // the steps so far, to which the back end adds this one
  const double* gradient_scale;  // multiplies the summed gradient; or null
  const float* lr_in_memory;     // takes the place of `lr`; or null
  double lr;
  double lr_decay;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  uint64_t seed;  // another one for each parameter
  // Where a shard starts in its whole table. Only the random bits go by these.
  uint32_t first_row;
  uint32_t first_column;
  bool decoupled_weight_decay;
  bool stochastic_rounding;
};

// What one step needs of a TableUpdate, the same for all rows.
struct StepFactors {
  // The scale is the product of these two. The first is 1, unless no float can hold the scale.
  float gradient_prescale;
  float gradient_scale;
  float weight_decay;  // of the weight, added to the gradient
  float weight_scale;  // decoupled decay
  float step_size;
  float eps;
  float one_minus_beta1;
  float one_minus_beta2;
  uint32_t random_key;
};

static constexpr double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

// MurmurHash3's finalizer.
template <class Bits>
static constexpr Bits mix_bits(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// Counts the step. A back end calls it once for each table, even one with no rows.
template <class Sqrt>
static constexpr StepFactors begin_step(Rule rule, const TableUpdate& table, const Sqrt& sqrt) {
  const int64_t step = ++*table.step;
  const double lr = table.lr_in_memory ? *table.lr_in_memory : table.lr;
  double step_size = lr / (1 + (step - 1) * table.lr_decay);
  if (rule == Rule::kSparseAdam) {
    step_size *= sqrt(1 - power(table.beta2, step)) / (1 - power(table.beta1, step));
  }
  const bool decoupled = table.decoupled_weight_decay;
  const uint32_t seed_key =
      mix_bits(mix_bits<uint32_t>(table.seed >> 32) + static_cast<uint32_t>(table.seed));
  const double scale = table.gradient_scale ? *table.gradient_scale : 1;
  const double size = scale < 0 ? -scale : scale;
  const double prescale = size > 0x1.fffffep127 ? 0x1p126 : size < 0x1p-126 ? 0x1p-126 : 1;
  return {static_cast<float>(prescale),
          static_cast<float>(scale / prescale),
          static_cast<float>(decoupled ? 0 : table.weight_decay),
          static_cast<float>(decoupled ? 1 - lr * table.weight_decay : 1),
          static_cast<float>(step_size),
          static_cast<float>(table.eps),
          static_cast<float>(1 - table.beta1),
          static_cast<float>(1 - table.beta2),
          mix_bits(seed_key ^ mix_bits(static_cast<uint32_t>(step)))};
}

// A row is updated in this order:
//   1. `scaled`, in each column of its summed gradient. If that gives all zeros, it is left alone.
//   2. `with_weight_decay`, in each column.
//   3. For the row-wise rule only, `rowwise_step_size`.
//   4. `updated_weight`, in each column; and for a 16-bit table, `rounded_stochastically`.

// The power of two comes first: it is exact, unless the result is out of range too.
template <class Float>
static constexpr Float scaled(const StepFactors& factors, Float sum) {
  return factors.gradient_scale * (factors.gradient_prescale * sum);
}

template <class Float>
static constexpr Float with_weight_decay(const StepFactors& factors, Float gradient, Float weight) {
  return factors.weight_decay == 0 ? gradient : gradient + factors.weight_decay * weight;
}

// Adds the mean of the row's squared gradients to its `sum`.
template <class Sqrt>
static constexpr float rowwise_step_size(const StepFactors& factors, float squares, int32_t width,
                                         float& sum, const Sqrt& sqrt) {
  sum += squares / width;
  return factors.step_size / (sqrt(sum) + factors.eps);
}

// How many arrays of state a rule has with a value for each column.
static constexpr int column_states(Rule rule) {
  return rule == Rule::kSparseAdam ? 2 : rule == Rule::kAdagrad ? 1 : 0;
}

// Also updates the rule's column states. `step_size` is the factors', or the row-wise rule's own.
template <class Float, class Sqrt>
static constexpr Float updated_weight(Rule rule, const StepFactors& factors, float step_size,
                                      Float weight, Float gradient, Float (&state)[2],
                                      const Sqrt& sqrt) {
  Float direction = gradient;
  if (rule == Rule::kAdagrad) {
    state[0] += gradient * gradient;
    direction = gradient / (sqrt(state[0]) + factors.eps);
  } else if (rule == Rule::kSparseAdam) {
    state[0] += (gradient - state[0]) * factors.one_minus_beta1;
    state[1] += (gradient * gradient - state[1]) * factors.one_minus_beta2;
    direction = state[0] / (sqrt(state[1]) + factors.eps);
  }
  return weight * factors.weight_scale - step_size * direction;
}

// Rows and columns are those of the whole table, so that shards and replicas agree.
static constexpr uint32_t random_key_of_row(const StepFactors& factors, uint32_t row) {
  return mix_bits(factors.random_key ^ mix_bits(row));
}

template <class Bits>
static constexpr Bits random_bits(uint32_t row_key, Bits column) {
  return mix_bits<Bits>(row_key + column * 0x9e3779b9u);
}

// One of the two neighbours of `value` in a 16-bit `dtype`, and the nearer one more often.
template <class Float, class Bits>
static constexpr Float rounded_stochastically(DType dtype, Float value, Bits random) {
  const Bits bits = bit_cast<Bits>(value), magnitude = bits & 0x7fffffffu;
  Bits rounded = (magnitude + (random >> 16)) & 0xffff0000u;
  if (dtype == DType::kFloat16) {
    // Below 2^-14 a float16 has the spacing that it has just above, so such values go there and
    // back.
    const Float shift = bit_cast<Float>(magnitude < 0x38800000u ? Bits{} + 0x38800000u : Bits{});
    const Bits shifted = bit_cast<Bits>(bit_cast<Float>(magnitude) + shift);
    rounded = bit_cast<Bits>(bit_cast<Float>((shifted + (random >> 19)) & 0xffffe000u) - shift);
  }
  return bit_cast<Float>(magnitude < 0x7f800000u ? rounded | (bits & 0x80000000u) : bits);
}

}  // namespace dense_emb
