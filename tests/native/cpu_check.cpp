// Holds the CPU kernels against double precision, without torch or Python, so that it can be
// cross-compiled and run in an emulator. scripts/check-other-cpus does that.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>
#include <thread>

#include "cpu/backend.h"
#include "cpu/common/row_kernels.h"

namespace dense_emb {
namespace {

std::mt19937 generator;

int64_t random_below(int64_t limit) { return generator() % limit; }

// Numbers of one dtype. They are decoded here from IEEE 754's definition, not by the kernels' code.
class Numbers {
 public:
  // All NaN, so that whatever a kernel forgets to write shows.
  Numbers(DType dtype, int64_t count)
      : dtype_(dtype),
        fraction_bits_(dtype == DType::kFloat32 ? 23 : (dtype == DType::kFloat16 ? 10 : 7)),
        bias_(dtype == DType::kFloat16 ? 15 : 127),
        lines_(count * size_of(dtype) / sizeof(Line) + 1) {
    std::memset(data(), 0xff, count * size_of(dtype));
  }

  // From 2^-15, which is subnormal in float16, to 2.
  static Numbers random(DType dtype, int64_t count) {
    Numbers numbers(dtype, count);
    for (int64_t i = 0; i < count; ++i) {
      numbers.set(i, random_below(2), numbers.bias_ - random_below(16), generator());
    }
    return numbers;
  }

  void set_infinity(int64_t index) { set(index, 0, 2 * bias_ + 1, 0); }
  void set_nan(int64_t index) { set(index, 0, 2 * bias_ + 1, 1); }

  double operator[](int64_t index) const {
    uint32_t bits = 0;
    std::memcpy(&bits, reinterpret_cast<const char*>(lines_.data()) + index * size_of(dtype_),
                size_of(dtype_));
    const int exponent = (bits >> fraction_bits_) & (2 * bias_ + 1);
    const double fraction = std::ldexp(bits & ((1u << fraction_bits_) - 1), -fraction_bits_);
    const double sign = bits >> (8 * size_of(dtype_) - 1) ? -1 : 1;
    if (exponent == 2 * bias_ + 1) return fraction == 0 ? sign * INFINITY : NAN;
    return sign * std::ldexp(fraction + (exponent > 0), std::max(exponent, 1) - bias_);
  }

  // The most that rounding `value` to this dtype can move it.
  double half_step(double value) const {
    return std::ldexp(1.0, std::max(std::ilogb(value), 1 - bias_) - fraction_bits_ - 1);
  }

  char* data() { return reinterpret_cast<char*>(lines_.data()); }
  FloatArray array() { return {data(), dtype_}; }

 private:
  // Aligned as torch's tensors are, which the leanest loops need.
  struct alignas(cpu::kCacheLine) Line {
    char bytes[cpu::kCacheLine];
  };

  void set(int64_t index, uint32_t sign, uint32_t exponent, uint32_t fraction) {
    const uint32_t bits = sign << (8 * size_of(dtype_) - 1) | exponent << fraction_bits_ |
                          (fraction & ((1u << fraction_bits_) - 1));
    std::memcpy(data() + index * size_of(dtype_), &bits, size_of(dtype_));
  }

  DType dtype_;
  int fraction_bits_;
  int bias_;
  std::vector<Line> lines_;
};

// An exact result, and what bounds the error of adding its terms in float32.
struct Sum {
  double value = 0;
  double magnitude = 0;
  int terms = 0;

  void add(double term) {
    value += term;
    magnitude += std::abs(term);
    ++terms;
  }
};

bool matches(const char* name, const Numbers& actual, const std::vector<Sum>& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto [value, magnitude, terms] = expected[i];
    // A term is rounded up to three times before it is added: the count, the weight, the product.
    const double summing = (terms + 3) * std::ldexp(magnitude, -24);
    const double allowed = terms ? summing + actual.half_step(std::abs(value) + summing) : 0;
    if (std::isfinite(value) ? std::abs(actual[i] - value) <= allowed
                             : actual[i] == value || (std::isnan(value) && std::isnan(actual[i]))) {
      continue;
    }
    std::printf("%s[%zu] is %.9g, but must be %.9g\n", name, i, actual[i], value);
    return false;
  }
  return true;
}

class TwoThreads final : public Context {
 public:
  int thread_count() const override { return 2; }
  void run_on_threads(int64_t threads, const std::function<void(int64_t)>& work) override {
    if (threads < 2) return work(0);
    std::thread other(work, threads / 2);
    work(0);
    other.join();
  }

 private:
  void* allocate(int64_t bytes) override { return regions_.emplace_back(bytes, '\xff').data(); }

  std::list<std::vector<char>> regions_;
};

struct Case {
  DType table_dtype;
  DType pooled_dtype;
  Mode mode;
  bool weighted;
  int32_t width;
  uint32_t padding = 2;
  uint32_t rows = 23;
  int32_t bags = 9;
  Encoding encoding = Encoding::kPlain;
};

// Random inputs for one feature. They hold an empty bag, an infinity and a NaN.
struct Inputs {
  explicit Inputs(const Case& c)
      : table(Numbers::random(c.table_dtype, int64_t{c.rows} * c.width)),
        gradient(Numbers::random(c.pooled_dtype, int64_t{c.bags} * c.width)),
        weights(DType::kFloat32, 0) {
    table.set_infinity(0);
    table.set_nan(2 * c.width - 1);
    for (int32_t bag = 1; bag < c.bags; ++bag) {
      for (int64_t n = random_below(bag == 1 ? 70 : 6); n >= 0; --n) {
        ids.push_back(random_below(c.rows));
      }
      offsets.push_back(ids.size());
    }
    weights = Numbers::random(DType::kFloat32, ids.size());
  }

  Numbers table, gradient, weights;
  std::vector<int64_t> ids;
  std::vector<int32_t> offsets = {0, 0};
};

// Those of the bag's ids that are not padding.
std::vector<int32_t> positions_in(int32_t bag, const Case& c, const Inputs& in) {
  std::vector<int32_t> present;
  for (int32_t position = in.offsets[bag]; position < in.offsets[bag + 1]; ++position) {
    if (in.ids[position] != c.padding) present.push_back(position);
  }
  return present;
}

struct Expected {
  std::vector<Sum> output, table_gradient, weight_gradient;
};

Expected reference(const Case& c, const Inputs& in) {
  Expected expected = {std::vector<Sum>(c.bags * c.width), std::vector<Sum>(c.rows * c.width),
                       std::vector<Sum>(in.ids.size())};
  for (int32_t bag = 0; bag < c.bags; ++bag) {
    const std::vector<int32_t> present = positions_in(bag, c, in);
    const double share = c.mode == Mode::kMean ? 1.0 / present.size() : 1;
    for (int32_t column = 0; column < c.width; ++column) {
      const auto element = [&](int32_t position) { return in.ids[position] * c.width + column; };
      std::vector<int32_t> pooled = present;
      if (c.mode == Mode::kMax && !present.empty()) {
        pooled = {*std::max_element(present.begin(), present.end(), [&](int32_t a, int32_t b) {
          const double x = in.table[element(a)], y = in.table[element(b)];
          return x < y || (std::isnan(y) && !std::isnan(x));
        })};
      }
      const double gradient = in.gradient[bag * c.width + column];
      for (const int32_t position : pooled) {
        const double value = in.table[element(position)];
        const double scale = share * (c.weighted ? in.weights[position] : 1);
        expected.output[bag * c.width + column].add(scale * value);
        expected.table_gradient[element(position)].add(scale * gradient);
        expected.weight_gradient[position].add(share * value * gradient);
      }
    }
  }
  return expected;
}

// The table after Adagrad's first step, with a rate of 1 and sums that start at 1.
std::vector<Sum> after_adagrad(const Numbers& table, const std::vector<Sum>& gradient) {
  std::vector<Sum> updated;
  for (const auto [value, magnitude, terms] : gradient) {
    const double weight = table[updated.size()];
    updated.push_back({weight - value / std::sqrt(1 + value * value), std::abs(weight) + magnitude,
                       terms > 0 ? terms + 4 : 0});
  }
  return updated;
}

Lookup describe_lookup(const Case& c, Inputs& in, const Table& table, Numbers& pooled,
                       std::vector<int32_t>& max_indices) {
  return {{table},
          {{pooled.data(), c.width * size_of(c.pooled_dtype), 0, c.width, 0, c.bags, 0, 0,
            c.padding, c.mode}},
          {reinterpret_cast<char*>(in.ids.data()), sizeof(int64_t), true},
          {{reinterpret_cast<char*>(in.offsets.data()), sizeof(int32_t), false},
           c.bags,
           static_cast<int32_t>(in.ids.size()),
           false},
          c.weighted ? reinterpret_cast<float*>(in.weights.data()) : nullptr,
          max_indices.data(),
          c.table_dtype,
          c.pooled_dtype,
          c.encoding};
}

// Bytes that end where an unreadable page starts, so that a read past them is fatal.
class FencedBytes {
 public:
  explicit FencedBytes(size_t count) {
    const size_t page = sysconf(_SC_PAGESIZE), readable = (count / page + 1) * page;
    size_ = readable + page;
    pages_ = mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages_ == MAP_FAILED || mprotect(pages_, readable, PROT_READ | PROT_WRITE)) std::abort();
    data = static_cast<char*>(pages_) + readable - count;
  }
  FencedBytes(const FencedBytes&) = delete;
  ~FencedBytes() { munmap(pages_, size_); }

  char* data;

 private:
  void* pages_;
  size_t size_;
};

// Only the forward reads quantized rows. The last row is in a bag, and ends at the fence.
bool passes_quantized(const Case& c) {
  const int bits = c.encoding == Encoding::kRowwise8 ? 8 : 4;
  const DType factor_dtype = bits == 8 ? DType::kFloat32 : DType::kFloat16;
  const int64_t codes = (c.width * bits + 7) / 8, stride = codes + 2 * size_of(factor_dtype);
  Inputs in(c);
  in.ids.front() = in.ids.back() = c.rows - 1;
  const FencedBytes table(c.rows * stride);
  Numbers factors = Numbers::random(factor_dtype, 2 * c.rows);
  for (int64_t row = 0; row < c.rows; ++row) {
    std::generate_n(table.data + row * stride, codes, [] { return random_below(256); });
    std::memcpy(table.data + row * stride + codes, factors.data() + row * (stride - codes),
                stride - codes);
  }

  std::vector<Sum> expected(c.bags * c.width);
  for (int32_t bag = 0; bag < c.bags; ++bag) {
    const std::vector<int32_t> present = positions_in(bag, c, in);
    const double share = c.mode == Mode::kMean ? 1.0 / present.size() : 1;
    for (int32_t column = 0; column < c.width; ++column) {
      Sum& output = expected[bag * c.width + column];
      for (const int32_t position : present) {
        const int64_t row = in.ids[position];
        const uint8_t byte = table.data[row * stride + column * bits / 8];
        const int code = byte >> column * bits % 8 & ((1 << bits) - 1);
        const double scale = share * (c.weighted ? in.weights[position] : 1);
        Sum element;
        Sum& sum = c.mode == Mode::kMax ? element : output;
        sum.add(scale * factors[2 * row] * code);
        sum.add(scale * factors[2 * row + 1]);
        if (c.mode == Mode::kMax && (!output.terms || sum.value > output.value)) output = element;
      }
    }
  }

  Numbers output(c.pooled_dtype, expected.size());
  std::vector<int32_t> max_indices(expected.size());
  const Table stored = {table.data, stride, 1, c.width, c.rows, 0, c.rows};
  TwoThreads context;
  return !cpu::CpuBackend().pool(describe_lookup(c, in, stored, output, max_indices), true,
                                 context) &&
         matches("output", output, expected);
}

bool passes(const Case& c) {
  if (c.encoding != Encoding::kPlain) return passes_quantized(c);
  Inputs in(c);
  const Expected expected = reference(c, in);
  Numbers output(c.pooled_dtype, expected.output.size());
  Numbers table_gradient(c.table_dtype, expected.table_gradient.size());
  Numbers weight_gradient(c.table_dtype, in.ids.size());
  std::vector<int32_t> max_indices(expected.output.size());

  const int64_t element_size = size_of(c.table_dtype);
  const auto describe = [&](Numbers& table, Numbers& pooled) {
    const Table stored = {table.data(), c.width * element_size, element_size, c.width, c.rows, 0,
                          c.rows};
    return describe_lookup(c, in, stored, pooled, max_indices);
  };

  cpu::CpuBackend backend;
  TwoThreads context;
  if (backend.pool(describe(in.table, output), true, context) ||
      !matches("output", output, expected.output) ||
      backend.table_gradient(describe(table_gradient, in.gradient), DenseGradient{}, context) ||
      !matches("table gradient", table_gradient, expected.table_gradient)) {
    return false;
  }
  if (c.weighted && (backend.sample_weight_gradient(describe(in.table, in.gradient),
                                                    weight_gradient.array(), context) ||
                     !matches("weight gradient", weight_gradient, expected.weight_gradient))) {
    return false;
  }

  const std::vector<Sum> updated = after_adagrad(in.table, expected.table_gradient);
  std::vector<float> sums(updated.size(), 1);
  int64_t step = 0;
  TableUpdate update = {};
  update.state[0] = sums.data();
  update.step = &step;
  update.lr = 1;
  return !backend.table_gradient(describe(in.table, in.gradient),
                                 OptimizerStep{Rule::kAdagrad, {update}}, context) &&
         matches("updated table", in.table, updated);
}

std::vector<Case> all_cases() {
  const auto dtypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  std::vector<Case> cases;
  for (const DType table : dtypes) {
    for (const DType pooled : dtypes) {
      for (const int32_t width :
           {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 127, 256, 261}) {
        cases.push_back({table, pooled, Mode::kMax, false, width});
        cases.push_back({table, pooled, Mode::kSum, false, width, kAbsent});
        cases.push_back({table, pooled, Mode::kMean, false, width, kAbsent});
        for (const bool weighted : {false, true}) {
          cases.push_back({table, pooled, Mode::kSum, weighted, width});
          cases.push_back({table, pooled, Mode::kMean, weighted, width});
        }
      }
    }
  }
  for (Case c : std::vector(cases)) {
    if (c.table_dtype != DType::kFloat32) continue;
    for (const Encoding encoding : {Encoding::kRowwise8, Encoding::kRowwise4}) {
      c.encoding = encoding;
      cases.push_back(c);
    }
  }
  // Enough work for two threads, and a gradient so large that it is written past the cache.
  cases.push_back({DType::kFloat32, DType::kFloat32, Mode::kMean, true, 67, 2, 70'000, 3'000});
  return cases;
}

}  // namespace
}  // namespace dense_emb

int main() {
  using namespace dense_emb;
  int passed = 0, failed = 0;
  for (const std::string& set : cpu::instruction_sets()) {
    cpu::use_instruction_set(set);
    std::printf("instruction set %s\n", set.c_str());
    for (const Case& c : all_cases()) {
      if (passes(c)) {
        ++passed;
        continue;
      }
      ++failed;
      std::printf("  failed: dtypes %d and %d, encoding %d, mode %d, weighted %d, width %d\n",
                  static_cast<int>(c.table_dtype), static_cast<int>(c.pooled_dtype),
                  static_cast<int>(c.encoding), static_cast<int>(c.mode), c.weighted, c.width);
    }
  }
  std::printf("cpu_check: %d passed, %d failed\n", passed, failed);
  return failed != 0;
}
