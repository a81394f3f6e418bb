#include "python/column.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <type_traits>

#include "core/message.h"
#include "core/number_formats.h"
#include "core/xxh64.h"

namespace dense_emb {
namespace {

// A shorter run is cheaper to copy twice than to remember.
constexpr int64_t kShortestBorrowedRun = 256;

struct Float16 {
  uint16_t bits;
  operator double() const { return widen_float16<float>(uint32_t{bits}); }
};

// Calls `function` with a zero of the numbers' type.
template <class Function>
auto with_integer_type(const Numbers& numbers, Function function) {
  const bool is_signed = numbers.kind == Numbers::kSigned;
  if (numbers.bytes == 8) return is_signed ? function(int64_t{}) : function(uint64_t{});
  if (numbers.bytes == 4) return is_signed ? function(int32_t{}) : function(uint32_t{});
  if (numbers.bytes == 2) return is_signed ? function(int16_t{}) : function(uint16_t{});
  return is_signed ? function(int8_t{}) : function(uint8_t{});
}

template <class Function>
auto with_type(const Numbers& numbers, Function function) {
  if (numbers.kind != Numbers::kFloat) return with_integer_type(numbers, function);
  if (numbers.bytes == 8) return function(double{});
  return numbers.bytes == 4 ? function(float{}) : function(Float16{});
}

// `numbers` is a copy, so that the compiler sees that writing to `out` cannot change it.
template <class T, class Function>
void transform(const Numbers numbers, int64_t* out, Function function) {
  const auto loop = [&](auto stride) {
    for (int64_t i = 0; i < numbers.count; ++i) {
      out[i] = function(load_unaligned<T>(numbers.data + i * stride));
    }
  };
  // Only a constant stride is vectorised.
  using Adjacent = std::integral_constant<int64_t, sizeof(T)>;
  numbers.stride == Adjacent::value ? loop(Adjacent{}) : loop(numbers.stride);
}

int64_t exact_integer(double value, int64_t bytes) {
  const int digits = bytes == 8 ? 53 : bytes == 4 ? 24 : 11;
  if (!std::isfinite(value) || value != std::trunc(value)) {
    throw TypeError(
        message("holds floats, and ", std::setprecision(17), value, " is not a whole number"));
  }
  // The limit itself is also what the next integer rounds to.
  if (std::abs(value) >= static_cast<double>(int64_t{1} << digits)) {
    throw TypeError(message(
        "holds floats, and ", std::setprecision(17), value, " may be a rounded id: float",
        8 * bytes, " is exact only below 2^", digits,
        ". Read the column as integers. pandas makes floats of integers if some are missing, "
        "unless it is given dtype='Int64' or dtype_backend='pyarrow'"));
  }
  return static_cast<int64_t>(value);
}

}  // namespace

void require_within_limit(int64_t count) {
  if (count > std::numeric_limits<int32_t>::max()) {
    throw ValueError(message("has ", count, " ids or bags, but a batch takes at most 2^31 - 1"));
  }
}

int64_t Numbers::integer(int64_t index) const {
  return with_integer_type(*this, [&](auto zero) -> int64_t {
    return load_unaligned<decltype(zero)>(data + index * stride);
  });
}

double Numbers::real(int64_t index) const {
  return with_type(*this, [&](auto zero) -> double {
    return load_unaligned<decltype(zero)>(data + index * stride);
  });
}

int64_t HashedTable::row(std::string_view id) const {
  if (padding < 0) return xxh64(id) % rows;
  const int64_t row = xxh64(id) % (rows - 1);
  return row + (row >= padding);
}

// Inlined throughout, the hash of eight bytes has no branch.
[[gnu::flatten]] int64_t HashedTable::row(uint64_t id) const {
  return row({reinterpret_cast<const char*>(&id), sizeof(id)});
}

void Column::add_signed(int64_t value) {
  if (holds_weights_) return add_float(static_cast<double>(value), 8);
  append(table_ ? table_->row(value) : value);
}

void Column::add_unsigned(uint64_t value) {
  if (holds_weights_) return add_float(static_cast<double>(value), 8);
  if (!holds_raw_ids_) require_fits(value);
  add_signed(static_cast<int64_t>(value));
}

void Column::add_float(double value, int64_t bytes) {
  holds_weights_ ? append(bit_cast<int64_t>(value)) : add_signed(exact_integer(value, bytes));
}

void Column::add_text(std::string_view text) {
  if (!holds_raw_ids_) {
    throw ValueError(holds_weights_ ? "holds strings, but must hold numbers"
                                    : "holds strings, which only a table with hashed=True or "
                                      "dynamic=True takes");
  }
  append(table_ ? table_->row(text) : xxh64(text));
  ++strings_;
  holds_empty_string_ |= text.empty();
}

void Column::add_numbers(const Numbers& numbers, const std::shared_ptr<void>& owner) {
  if (numbers.count == 0) return;
  require_within_limit(size_ + numbers.count);
  if (numbers.kind == Numbers::kFloat) {
    if (!holds_weights_) {
      for (int64_t i = 0; i < numbers.count; ++i) add_float(numbers.real(i), numbers.bytes);
      return;
    }
    float_bytes_ = std::max(float_bytes_, numbers.bytes);
  } else if (numbers.kind == Numbers::kUnsigned && numbers.bytes == 8 && !holds_weights_ &&
             !holds_raw_ids_) {
    for (int64_t i = 0; i < numbers.count; ++i) {
      require_fits(load_unaligned<uint64_t>(numbers.data + i * numbers.stride));
    }
  }
  const size_t converted = converted_.size();
  if (numbers.count >= kShortestBorrowedRun) {
    borrowed_.push_back({converted, numbers, owner});
  } else {
    converted_.resize(converted + numbers.count);
    convert(numbers, converted_.data() + converted);
  }
  size_ += numbers.count;
}

void Column::end_bag(int64_t length) {
  list_alike_bags();
  lengths_.push_back(length);
}

int32_t* Column::end_bags(int64_t count) {
  require_within_limit(bags() + count);
  list_alike_bags();
  lengths_.resize(lengths_.size() + count);
  return lengths_.data() + lengths_.size() - count;
}

void Column::end_alike_bags(int64_t count, int64_t length) {
  require_within_limit(bags() + count);
  if (length != alike_length_) list_alike_bags();
  alike_bags_ += count;
  alike_length_ = length;
}

std::vector<int64_t> Column::as_lengths(int64_t values) const {
  require(!nested && nulls_.empty(), "needs 1-D lengths, none of them null");
  std::vector<int64_t> lengths(size_);
  write_values(lengths.data());
  // Unchecked, a feature's ids could slide into its neighbour's bags.
  int64_t sum = 0;
  for (const int64_t length : lengths) {
    if (length < 0 || length > values) {
      throw ValueError(message("has ", values, " values, but a length of ", int64_t{length}));
    }
    sum += length;
  }
  require(sum == values, "has ", values, " values, but its lengths add up to ", int64_t{sum});
  return lengths;
}

void Column::regroup(const Column& lengths) {
  const std::vector<int64_t> entries = lengths.as_lengths(bags());
  lengths_.assign(entries.begin(), entries.end());
  alike_bags_ = 0;
  int64_t bag = 0, start = 0;
  for (int64_t& null : nulls_) {
    const int64_t position = null >> 32;
    while (position >= start + entries[bag]) start += entries[bag++];
    null = bag << 32 | (position - start);
    --lengths_[bag];
  }
  nested = true;
}

void Column::write_values(int64_t* out) const {
  auto next = converted_.begin();
  for (const Borrowed& run : borrowed_) {
    const auto end = converted_.begin() + run.converted_before;
    out = std::copy(next, end, out);
    next = end;
    convert(run.numbers, out);
    out += run.numbers.count;
  }
  std::copy(next, converted_.end(), out);
}

void Column::write_ends(int64_t* out, int64_t first) const {
  for (const int32_t length : lengths_) *out++ = first += length;
  const int64_t count = alike_bags_, length = alike_length_;
  // With one id a bag this is half the work, and GCC does not vectorise it.
  using Two = int64_t __attribute__((vector_size(16)));
  Two ends = {first + length, first + 2 * length};
#pragma GCC unroll 4
  for (int64_t i = 0; i < count / 2; ++i, ends += 2 * length) {
    std::memcpy(out + 2 * i, &ends, sizeof(ends));
  }
  if (count % 2 != 0) out[count - 1] = first + count * length;
}

void Column::list_alike_bags() {
  if (alike_bags_ == 0) return;
  lengths_.insert(lengths_.end(), alike_bags_, alike_length_);
  alike_bags_ = 0;
}

void Column::append(int64_t bits) {
  require_within_limit(size_ + 1);
  converted_.push_back(bits);
  ++size_;
}

void Column::convert(const Numbers& numbers, int64_t* out) const {
  if (holds_weights_) {
    return with_type(numbers, [&](auto zero) {
      transform<decltype(zero)>(numbers, out,
                                [](double value) { return bit_cast<int64_t>(value); });
    });
  }
  with_integer_type(numbers, [&](auto zero) {
    using T = decltype(zero);
    if (table_) {
      transform<T>(numbers, out, [table = *table_](uint64_t id) { return table.row(id); });
    } else if (sizeof(T) == 8 && numbers.stride == 8) {
      std::memcpy(out, numbers.data, 8 * numbers.count);
    } else {
      transform<T>(numbers, out, [](int64_t id) { return id; });
    }
  });
}

void Column::require_fits(uint64_t value) const {
  require(static_cast<int64_t>(value) >= 0, "holds ", value,
          ", which is past int64. Only a table with hashed=True or dynamic=True takes such ids");
}

}  // namespace dense_emb
