// Arrays with Python's buffer protocol, such as NumPy's.
#include <cmath>
#include <string>

#include "core/message.h"
#include "core/xxh64.h"
#include "python/readers.h"

namespace dense_emb {
namespace {

// Null if the object gives no buffer, as NumPy's dates do not.
std::shared_ptr<Py_buffer> buffer_of(py::handle array) {
  struct Held : Py_buffer {
    ~Held() { PyBuffer_Release(this); }
  };
  auto buffer = std::make_shared<Held>();
  if (PyObject_GetBuffer(array.ptr(), buffer.get(), PyBUF_RECORDS_RO) == 0) return buffer;
  PyErr_Clear();
  return nullptr;
}

void append_utf8(std::string& text, uint32_t code) {
  require(code < 0xd800 || (0xe000 <= code && code < 0x110000), "holds invalid Unicode");
  const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  constexpr uint32_t kLeadingBits[] = {0, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLeadingBits[more] | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

// One row of an array: a source for `Column`.
class Row {
 public:
  Row(const Column& column, std::shared_ptr<Py_buffer> values, std::shared_ptr<Py_buffer> mask)
      : values_(values.get()), owner_(std::move(values)), mask_(std::move(mask)) {
    if (values_ == nullptr || values_->ndim == 0) return;
    // A format is a byte order, a string's length and a letter, of which only the last is needed.
    const std::string_view format = values_->format;
    if (format.find_first_not_of("@=<0123456789") == format.size() - 1) letter_ = format.back();
    kind_ = 'd' <= letter_ && letter_ <= 'f' ? Numbers::kFloat
            : letter_ >= 'a'                 ? Numbers::kSigned
                                             : Numbers::kUnsigned;
    nan_is_null_ = column.nan_is_null() && kind_ == Numbers::kFloat;
  }

  bool is_readable() const { return is_one_of("bhilqBHILQefdsw"); }
  int dimensions() const { return values_->ndim; }
  int64_t rows() const { return values_->shape[0]; }
  int64_t length() const { return values_->shape[values_->ndim - 1]; }
  void move_to(int64_t row) { row_ = row; }

  bool has_nulls() const { return mask_ != nullptr || nan_is_null_; }
  bool is_null(int64_t i) const {
    return (mask_ != nullptr && *address(*mask_, i) != 0) ||
           (nan_is_null_ && std::isnan(numbers(i, i + 1).real(0)));
  }
  // Whether entries past the end of one row are those of the next.
  bool rows_are_adjacent() const { return PyBuffer_IsContiguous(values_, 'C') && length() > 1; }

  void add(Column& column, int64_t start, int64_t end) const {
    if (letter_ == 's' || letter_ == 'w') {
      for (int64_t i = start; i < end; ++i) column.add_text(text(address(*values_, i)));
      return;
    }
    column.add_numbers(numbers(start, end), owner_);
  }

 private:
  Numbers numbers(int64_t start, int64_t end) const {
    return {kind_, values_->itemsize, address(*values_, start), stride(*values_), end - start};
  }

  // ctypes gives no strides.
  static int64_t stride(const Py_buffer& buffer) {
    return buffer.strides ? buffer.strides[buffer.ndim - 1] : buffer.itemsize;
  }

  const char* address(const Py_buffer& buffer, int64_t i) const {
    const int64_t row_start = row_ == 0 ? 0 : row_ * buffer.strides[0];
    return static_cast<const char*>(buffer.buf) + row_start + i * stride(buffer);
  }

  bool is_one_of(std::string_view letters) const { return letters.find(letter_) != letters.npos; }

  // NumPy pads its strings with zeros, and keeps a `str` as 32-bit code points.
  std::string_view text(const char* item) const {
    size_t size = values_->itemsize;
    while (size > 0 && item[size - 1] == 0) --size;
    if (letter_ == 's') return {item, size};
    utf8_.clear();
    for (size_t i = 0; i < size; i += 4) append_utf8(utf8_, load_unaligned<uint32_t>(item + i));
    return utf8_;
  }

  const Py_buffer* values_;
  std::shared_ptr<void> owner_;
  std::shared_ptr<Py_buffer> mask_;
  char letter_ = '?';
  Numbers::Kind kind_ = Numbers::kSigned;
  bool nan_is_null_ = false;
  int64_t row_ = 0;
  mutable std::string utf8_;
};

}  // namespace

bool read_array(Column& column, py::handle array, py::handle mask) {
  Row row(column, buffer_of(array), mask.is_none() ? nullptr : buffer_of(mask));
  if (!row.is_readable()) return false;
  require(row.dimensions() <= 2, "has ", row.dimensions(), " dimensions");
  if (row.dimensions() == 1) {
    column.add_bag_for_each(row, row.length());
    return true;
  }
  column.nested = true;
  require_within_limit(std::max(row.rows(), row.rows() * row.length()));
  if (row.rows_are_adjacent() && !row.has_nulls()) {
    row.add(column, 0, row.rows() * row.length());
    column.end_alike_bags(row.rows(), row.length());
    return true;
  }
  for (int64_t bag = 0; bag < row.rows(); ++bag) {
    row.move_to(bag);
    column.add_bag(row, 0, row.length());
  }
  return true;
}

bool read_array_as_bag(Column& column, py::handle array) {
  const Row row(column, buffer_of(array), nullptr);
  if (!row.is_readable()) return false;
  require(row.dimensions() == 1, "holds an array of ", row.dimensions(), " dimensions as a bag");
  column.add_bag(row, 0, row.length());
  return true;
}

}  // namespace dense_emb
