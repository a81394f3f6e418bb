// Arrow arrays, through https://arrow.apache.org/docs/format/CDataInterface.html, which needs no
// Arrow library.
#include <cmath>
#include <cstdio>
#include <string>

#include "core/message.h"
#include "core/xxh64.h"
#include "python/readers.h"

namespace dense_emb {
namespace {

// The interface fixes the layout of these three.

struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const char** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

struct ArrowArrayStream {
  int (*get_schema)(ArrowArrayStream*, ArrowSchema*);
  int (*get_next)(ArrowArrayStream*, ArrowArray*);
  const char* (*get_last_error)(ArrowArrayStream*);
  void (*release)(ArrowArrayStream*);
  void* private_data;
};

template <class T>
struct Owned : T {
  Owned() : T{} {}
  Owned(const Owned&) = delete;
  ~Owned() {
    if (this->release) this->release(this);
  }
};

template <class T>
T& inside(py::handle capsule, const char* name) {
  void* pointer = PyCapsule_GetPointer(capsule.ptr(), name);
  if (pointer == nullptr) throw py::error_already_set();
  return *static_cast<T*>(pointer);
}

// Which of an array's own entries are null.
struct Validity {
  const ArrowArray& array;

  bool has_nulls() const {
    return array.null_count != 0 && array.n_buffers > 0 && array.buffers[0];
  }
  bool is_null(int64_t i) const {
    const int64_t bit = array.offset + i;
    return has_nulls() && !(array.buffers[0][bit >> 3] >> (bit & 7) & 1);
  }
};

// A buffer of offsets or sizes: int64 if `large`, or else int32.
class Sizes {
 public:
  Sizes(const ArrowArray& array, int buffer, bool large)
      : data_(array.buffers[buffer] + array.offset * (large ? 8 : 4)), large_(large) {}

  int64_t operator[](int64_t i) const {
    return large_ ? load_unaligned<int64_t>(data_ + 8 * i) : load_unaligned<int32_t>(data_ + 4 * i);
  }

 private:
  const char* data_;
  bool large_;
};

bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

std::optional<Numbers> numbers_of(const ArrowSchema& schema, const ArrowArray& array) {
  constexpr std::string_view kFormats = "csilCSIL efg";  // by kind, then by size
  const std::string_view format = schema.format;
  const size_t number = format.size() == 1 ? kFormats.find(format) : format.npos;
  if (number == format.npos) return std::nullopt;
  const int64_t bytes = 1 << number % 4;
  const Numbers all = {Numbers::Kind(number / 4), bytes, array.buffers[1], bytes, 0};
  return all.slice(array.offset, array.offset + array.length);
}

// A dictionary or run-end encoding, where each entry stands for one of an inner array.
class Encoded {
 public:
  static std::optional<Encoded> of(const ArrowSchema& schema, const ArrowArray& array) {
    if (schema.dictionary) {
      return Encoded(*schema.dictionary, *array.dictionary, numbers_of(schema, array).value(), {});
    }
    if (!starts_with(schema.format, "+r")) return std::nullopt;
    const Numbers run_ends = numbers_of(*schema.children[0], *array.children[0]).value();
    return Encoded(*schema.children[1], *array.children[1], run_ends, array.offset);
  }

  int64_t inner_index(int64_t i) const {
    const int64_t index = start_in_runs_ ? run_at(*start_in_runs_ + i) : numbers_.integer(i);
    require(0 <= index && index < inner.length, "points outside its dictionary or its runs");
    return index;
  }

  const ArrowSchema& inner_schema;
  const ArrowArray& inner;

 private:
  Encoded(const ArrowSchema& inner_schema, const ArrowArray& inner, const Numbers& numbers,
          std::optional<int64_t> start_in_runs)
      : inner_schema(inner_schema),
        inner(inner),
        numbers_(numbers),
        start_in_runs_(start_in_runs) {}

  int64_t run_at(int64_t position) const {
    int64_t low = 0, high = numbers_.count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      numbers_.integer(middle) <= position ? low = middle + 1 : high = middle;
    }
    return low;
  }

  Numbers numbers_;  // the dictionary's codes, or where the runs end
  std::optional<int64_t> start_in_runs_;
};

// Adds `integer / 10^scale`, given the integer's little-endian bytes.
void add_wide_number(Column& column, std::string_view bytes, bool is_signed, int scale) {
  if (scale == 0 && bytes.size() > 8) {
    const int64_t low = load_unaligned<int64_t>(bytes.data());
    const auto rest_is = [&](char byte) { return bytes.find_first_not_of(byte, 8) == bytes.npos; };
    if (rest_is('\0')) return column.add_unsigned(low);
    if (is_signed && low < 0 && rest_is('\xff')) return column.add_signed(low);
  }
  const py::object integer = py::type::of(py::int_())
                                 .attr("from_bytes")(py::bytes(bytes.data(), bytes.size()),
                                                     "little", py::arg("signed") = is_signed);
  const py::str text = py::str("{}e{}").format(integer, -scale);
  add_decimal(column, py::module_::import("decimal").attr("Decimal")(text));
}

// An array of numbers or strings: a source for `Column`.
class Values {
 public:
  Values(const Column& column, const ArrowSchema& schema, const ArrowArray& array,
         const std::shared_ptr<void>& owner)
      : array_(array), owner_(owner), encoded_(Encoded::of(schema, array)) {
    const std::string_view format = schema.format;
    int bits = 128;
    if (encoded_) {
      encoding_ = kIndirect;
      inner_ = std::make_unique<Values>(column, encoded_->inner_schema, encoded_->inner, owner);
    } else if (const auto numbers = numbers_of(schema, array)) {
      numbers_ = *numbers;
      nan_is_null_ = column.nan_is_null() && numbers_.kind == Numbers::kFloat;
    } else if (format == "u" || format == "z") {
      encoding_ = kText;
    } else if (format == "U" || format == "Z") {
      encoding_ = kLargeText;
    } else if (format == "vu" || format == "vz") {
      encoding_ = kTextViews;
    } else if (format == "n") {
      encoding_ = kOnlyNulls;
    } else if (std::sscanf(schema.format, "w:%d", &width_) == 1) {  // a UUID is 16 of these bytes
      encoding_ = kFixedText;
    } else if (std::sscanf(schema.format, "d:%*d,%d,%d", &scale_, &bits) >= 1 ||
               format == "_pli128" || format == "_plu128") {  // decimals, and Polars' own integers
      encoding_ = format == "_plu128" ? kWideUnsigned : kWideSigned;
      width_ = bits / 8;
    } else {
      throw TypeError("holds values that are neither numbers nor strings");
    }
    has_nulls_ = encoding_ == kOnlyNulls || nan_is_null_ || Validity{array_}.has_nulls() ||
                 (inner_ && inner_->has_nulls());
  }

  bool has_nulls() const { return has_nulls_; }

  bool is_null(int64_t i) const {
    if (Validity{array_}.is_null(i)) return true;
    if (encoding_ == kNumbers) return nan_is_null_ && std::isnan(numbers_.real(i));
    return encoding_ == kOnlyNulls || (inner_ && inner_->is_null(encoded_->inner_index(i)));
  }

  void add(Column& column, int64_t start, int64_t end) const {
    if (encoding_ == kNumbers) {
      column.add_numbers(numbers_.slice(start, end), owner_);
    } else if (encoding_ == kIndirect) {
      for (int64_t i = start; i < end; ++i) {
        const int64_t entry = encoded_->inner_index(i);
        inner_->add(column, entry, entry + 1);
      }
    } else if (encoding_ == kWideSigned || encoding_ == kWideUnsigned) {
      for (int64_t i = start; i < end; ++i) {
        add_wide_number(column, fixed_bytes(i), encoding_ == kWideSigned, scale_);
      }
    } else {
      for (int64_t i = start; i < end; ++i) column.add_text(text(i));
    }
  }

  int64_t length() const { return array_.length; }

 private:
  enum Encoding {
    kNumbers,
    kIndirect,
    kWideSigned,
    kWideUnsigned,
    kText,
    kLargeText,
    kTextViews,
    kFixedText,
    kOnlyNulls
  };

  std::string_view fixed_bytes(int64_t i) const {
    return {array_.buffers[1] + (array_.offset + i) * width_, static_cast<size_t>(width_)};
  }

  std::string_view text(int64_t i) const {
    if (encoding_ == kFixedText) return fixed_bytes(i);
    if (encoding_ == kTextViews) {
      // A view is a size, then a short string itself, or else a prefix, a buffer and an offset.
      const char* view = array_.buffers[1] + 16 * (array_.offset + i);
      const auto field = [&](int number) { return load_unaligned<uint32_t>(view + 4 * number); };
      return {field(0) <= 12 ? view + 4 : array_.buffers[2 + field(2)] + field(3), field(0)};
    }
    const Sizes offsets(array_, 1, encoding_ == kLargeText);
    const int64_t start = offsets[i], end = offsets[i + 1];
    require(start <= end, "has offsets that fall");
    return {array_.buffers[2] + start, static_cast<size_t>(end - start)};
  }

  const ArrowArray& array_;
  const std::shared_ptr<void>& owner_;
  Encoding encoding_ = kNumbers;
  Numbers numbers_ = {};
  int width_ = 0, scale_ = 0;  // of wide numbers, and the width of fixed text
  bool nan_is_null_ = false, has_nulls_ = false;
  std::optional<Encoded> encoded_;
  std::unique_ptr<Values> inner_;
};

// `bounds(bag)` gives where a bag starts and ends in `values`.
template <class Lists, class Bounds>
void read_lists(Column& column, const Lists& lists, int64_t count, const Values& values,
                Bounds bounds) {
  const auto checked_bounds = [bounds, size = values.length()](int64_t bag) {
    const auto [start, end] = bounds(bag);
    if (start < 0 || start > end || end > size) throw ValueError("has invalid list offsets");
    return std::pair{start, end};
  };
  std::pair<int64_t, int64_t> pending;  // bags that lie back to back are added together
  const auto add_bags = [&](int64_t first, int64_t last) {
    if (values.has_nulls()) {
      for (int64_t bag = first; bag < last; ++bag) {
        const auto [start, end] = checked_bounds(bag);
        column.add_bag(values, start, end);
      }
      return;
    }
    int32_t* lengths = column.end_bags(last - first);
    for (int64_t bag = first; bag < last; ++bag) {
      const auto [start, end] = checked_bounds(bag);
      if (start != pending.second) {
        values.add(column, pending.first, pending.second);
        pending.first = start;
      }
      pending.second = end;
      *lengths++ = end - start;
    }
  };
  for_each_run(lists, 0, count, add_bags, [&](int64_t) { column.add_null_bag(); });
  values.add(column, pending.first, pending.second);
}

bool holds_lists(const ArrowSchema& schema) {
  const std::string_view format = schema.format;
  return format == "+l" || format == "+L" || format == "+vl" || format == "+vL" ||
         starts_with(format, "+w:");
}

// Calls `function(values, bounds)` with what `read_lists` needs of an array of lists.
template <class Function>
void with_lists(const Column& column, const ArrowSchema& schema, const ArrowArray& array,
                const std::shared_ptr<void>& owner, Function function) {
  const std::string_view format = schema.format;
  const Values values(column, *schema.children[0], *array.children[0], owner);
  if (starts_with(format, "+w:")) {
    const int64_t length = std::stoll(schema.format + 3);
    return function(values, [&](int64_t bag) {
      return std::pair{(array.offset + bag) * length, (array.offset + bag + 1) * length};
    });
  }
  const bool has_views = format[1] == 'v', large = format.back() == 'L';
  const Sizes starts(array, 1, large), sizes(array, has_views ? 2 : 1, large);
  function(values, [=](int64_t bag) {
    return std::pair{starts[bag], has_views ? starts[bag] + sizes[bag] : starts[bag + 1]};
  });
}

// Which entries of an encoded array of lists are null.
struct EncodedValidity {
  const ArrowArray& array;
  const Encoded& encoded;

  bool has_nulls() const { return true; }
  bool is_null(int64_t i) const {
    return Validity{array}.is_null(i) || Validity{encoded.inner}.is_null(encoded.inner_index(i));
  }
};

void read_chunk(Column& column, const ArrowSchema& schema, const ArrowArray& array,
                const std::shared_ptr<void>& owner) {
  const std::optional<Encoded> encoded = Encoded::of(schema, array);
  if (!holds_lists(encoded ? encoded->inner_schema : schema)) {
    return column.add_bag_for_each(Values(column, schema, array, owner), array.length);
  }
  column.nested = true;
  if (!encoded) {
    return with_lists(column, schema, array, owner, [&](const Values& values, auto bounds) {
      read_lists(column, Validity{array}, array.length, values, bounds);
    });
  }
  const auto read_encoded = [&](const Values& values, auto bounds) {
    read_lists(column, EncodedValidity{array, *encoded}, array.length, values,
               [&](int64_t bag) { return bounds(encoded->inner_index(bag)); });
  };
  with_lists(column, encoded->inner_schema, encoded->inner, owner, read_encoded);
}

// Calls `function(schema, array, owner)`.
template <class Function>
void with_exported(py::handle array, Function function) {
  const auto capsules = std::make_shared<py::tuple>(array.attr("__arrow_c_array__")());
  function(inside<ArrowSchema>((*capsules)[0], "arrow_schema"),
           inside<ArrowArray>((*capsules)[1], "arrow_array"), std::shared_ptr<void>(capsules));
}

}  // namespace

void read_arrow(Column& column, py::handle array) {
  if (py::hasattr(array, "__arrow_c_array__")) {
    return with_exported(array, [&](const auto&... parts) { read_chunk(column, parts...); });
  }
  const py::object capsule = array.attr("__arrow_c_stream__")();
  auto& stream = inside<ArrowArrayStream>(capsule, "arrow_array_stream");
  const auto check = [&](int error) {
    if (error == 0) return;
    const char* reason = stream.get_last_error(&stream);
    throw ValueError(message("could not be read: ", reason ? reason : std::strerror(error)));
  };
  Owned<ArrowSchema> schema;
  check(stream.get_schema(&stream, &schema));
  while (true) {
    const auto chunk = std::make_shared<Owned<ArrowArray>>();
    check(stream.get_next(&stream, chunk.get()));
    if (chunk->release == nullptr) return;
    read_chunk(column, schema, *chunk, chunk);
  }
}

void read_arrow_as_bag(Column& column, py::handle array) {
  with_exported(array, [&](const auto&... parts) {
    const Values values(column, parts...);
    column.add_bag(values, 0, values.length());
  });
}

}  // namespace dense_emb
