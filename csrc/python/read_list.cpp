// Python's lists and tuples. pybind11's wrappers would cost more than the work for each entry.
#include <cmath>
#include <cstring>
#include <utility>

#include "core/message.h"
#include "python/readers.h"

namespace dense_emb {
namespace {

bool is_list(PyObject* object) { return PyList_Check(object) || PyTuple_Check(object); }

// By name, since NumPy is optional.
bool type_starts_with(PyObject* object, std::string_view prefix) {
  return std::strncmp(Py_TYPE(object)->tp_name, prefix.data(), prefix.size()) == 0;
}

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

constexpr const char* kTooLarge = "holds an integer of more than 64 bits";

[[gnu::always_inline]] inline void add_integer(Column& column, PyObject* value) {
  if (PyBool_Check(value) && !column.holds_weights()) {
    throw TypeError("holds a bool, but must hold integers");
  }
  int overflow = 0;
  const int64_t small = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow == 0) return column.add_signed(small);
  const uint64_t large = PyLong_AsUnsignedLongLong(value);
  if (PyErr_Occurred()) {
    PyErr_Clear();
    throw ValueError(kTooLarge);
  }
  column.add_unsigned(large);
}

double to_double(PyObject* value) {
  return PyFloat_AS_DOUBLE(checked(PyNumber_Float(value)).ptr());
}

class ListReader {
 public:
  ListReader(Column& column, py::handle to_builtin, py::handle float_bytes_of)
      : column_(column), to_builtin_(to_builtin), float_bytes_of_(float_bytes_of) {}

  void read(PyObject* list) {
    for_each(list, [&](PyObject* entry, int64_t) {
      if (!try_entry(entry)) convert(entry, [&](PyObject* builtin) { return try_entry(builtin); });
    });
    // Only a list can hold both.
    require(!column_.mixes_numbers_and_strings(),
            "mixes numbers with strings, and 5 is hashed to another row than '5'. pandas reads a "
            "long CSV file so, unless it is given dtype=str for the column");
    require(!(column_.nested && has_single_values_), "mixes bags with single values");
  }

 private:
  // `to_builtin` runs Python code, which may change the list.
  template <class Function>
  static void for_each(PyObject* list, Function function) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(list); ++i) {
      function(py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(list, i)).ptr(), i);
    }
  }

  template <class Try>
  [[gnu::noinline]] void convert(PyObject* unknown, Try try_builtin) {
    PyObject* outer = std::exchange(converted_from_, unknown);
    if (!try_builtin(to_builtin_(py::handle(unknown)).ptr())) {
      throw ValueError(
          message("holds a ", Py_TYPE(unknown)->tp_name, " in place of a single value"));
    }
    converted_from_ = outer;
  }

  bool try_entry(PyObject* entry) {
    const int64_t before = column_.size();
    if (is_list(entry)) {
      column_.nested = true;
      for_each(entry, [&](PyObject* value, int64_t place) {
        if (try_value(value, place)) return;
        convert(value, [&](PyObject* builtin) { return try_value(builtin, place); });
      });
    } else if (try_value(entry, 0)) {
      has_single_values_ |= column_.size() > before;
    } else {
      return try_array(entry);
    }
    column_.end_bag(column_.size() - before);
    return true;
  }

  bool try_array(PyObject* entry) {
    // Not a subclass, whose buffer may not tell all: a masked array's lacks the mask.
    if (type_starts_with(entry, "numpy.ndarray")) {
      if (!read_array_as_bag(column_, entry)) return false;
    } else if (py::hasattr(entry, "__arrow_c_array__")) {
      read_arrow_as_bag(column_, entry);
    } else {
      return false;
    }
    column_.nested = true;
    return true;
  }

  bool try_value(PyObject* value, int64_t place) {
    if (!PyLong_Check(value)) return try_other_value(value, place);
    add_integer(column_, value);
    return true;
  }

  // Apart, so that `try_value` is inlined into the loops.
  [[gnu::noinline]] bool try_other_value(PyObject* value, int64_t place) {
    if (PyUnicode_Check(value)) {
      add_string(value);
    } else if (value == Py_None) {
      column_.add_null(place);
    } else if (PyFloat_Check(value)) {
      const bool asks = converted_from_ != nullptr && !column_.holds_weights();
      const int64_t bytes = asks ? float_bytes_of_(py::handle(converted_from_)).cast<int64_t>() : 8;
      add_float(PyFloat_AS_DOUBLE(value), bytes, place);
    } else if (PyBytes_Check(value)) {
      column_.add_text({PyBytes_AS_STRING(value), static_cast<size_t>(PyBytes_GET_SIZE(value))});
    } else if (type_starts_with(value, "numpy.int") || type_starts_with(value, "numpy.uint")) {
      add_integer(column_, checked(PyNumber_Index(value)).ptr());
    } else if (type_starts_with(value, "numpy.float")) {  // float64 is one of Python's floats
      add_float(to_double(value), type_starts_with(value, "numpy.float16") ? 2 : 4, place);
    } else if (type_starts_with(value, "decimal.Decimal")) {
      const bool is_null = column_.nan_is_null() && std::isnan(to_double(value));
      is_null ? column_.add_null(place) : add_decimal(column_, value);
    } else {
      return false;
    }
    return true;
  }

  void add_float(double value, int64_t bytes, int64_t place) {
    if (column_.nan_is_null() && std::isnan(value)) return column_.add_null(place);
    column_.add_float(value, bytes);
  }

  void add_string(PyObject* value) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (text == nullptr) throw py::error_already_set();
    column_.add_text({text, static_cast<size_t>(size)});
  }

  Column& column_;
  py::handle to_builtin_, float_bytes_of_;
  PyObject* converted_from_ = nullptr;
  bool has_single_values_ = false;
};

}  // namespace

void read_list(Column& column, py::handle list, py::handle to_builtin, py::handle float_bytes_of) {
  if (!is_list(list.ptr())) throw TypeError("is not a list");
  ListReader(column, to_builtin, float_bytes_of).read(list.ptr());
}

void add_decimal(Column& column, py::handle decimal) {
  const double rounded = to_double(decimal.ptr());
  if (column.holds_weights()) return column.add_float(rounded, 8);
  require(std::abs(rounded) < 1e20, kTooLarge);  // before 1e999999 is written out
  const py::object whole = checked(PyNumber_Long(decimal.ptr()));
  if (!whole.equal(decimal)) {
    throw TypeError(
        message("holds ", std::string(py::str(decimal)), ", which is not a whole number"));
  }
  add_integer(column, whole.ptr());
}

}  // namespace dense_emb
