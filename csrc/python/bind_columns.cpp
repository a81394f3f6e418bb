// `Column`, as the files of _data/ use it.
#include <pybind11/stl.h>

#include "core/message.h"
#include "python/readers.h"

namespace dense_emb {
namespace {

py::bytearray to_bytes(const std::vector<int64_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int64_t)};
}

// The values of all the columns' bags, then their offsets. Of two blocks this large, freed
// together, glibc would return the pages to the system, and faulting them in again costs 40 times
// the copy.
py::bytearray join_columns(const std::vector<const Column*>& columns) {
  int64_t size = 0, bags = 0;
  for (const Column* column : columns) {
    size += column->size();
    bags += column->bags();
  }
  py::bytearray joined(nullptr, (size + bags + 1) * sizeof(int64_t));
  int64_t* values = reinterpret_cast<int64_t*>(PyByteArray_AS_STRING(joined.ptr()));
  int64_t* offsets = values + size;
  *offsets = 0;
  for (const Column* column : columns) {
    column->write_values(values + *offsets);
    column->write_ends(offsets + 1, *offsets);
    offsets += column->bags();
  }
  return joined;
}

}  // namespace

void bind_columns(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
  py::class_<Column>(module, "Column")
      .def(py::init([](bool holds_weights, int64_t hashed_rows, int64_t padding, bool dynamic) {
        if (hashed_rows == 0) return Column(holds_weights, dynamic, std::nullopt);
        require(hashed_rows > (padding >= 0), "has no row to hash ids to");
        return Column(holds_weights, true, HashedTable{hashed_rows, padding});
      }))
      .def("read_list", read_list)
      .def("read_array", read_array)
      .def("read_arrow", read_arrow)
      .def("regroup", &Column::regroup)
      .def("as_lengths",
           [](const Column& column, int64_t values) { return to_bytes(column.as_lengths(values)); })
      .def_property_readonly("nulls", [](const Column& column) { return to_bytes(column.nulls()); })
      .def_property_readonly("size", &Column::size)
      .def_property_readonly("bags", &Column::bags)
      .def_property_readonly("float_bytes", &Column::float_bytes)
      .def_property_readonly("holds_empty_string", &Column::holds_empty_string)
      .def_readonly("nested", &Column::nested);
  module.def("join_columns", join_columns);
}

}  // namespace dense_emb
