// Each of these fills a `Column` from one kind of container.
#pragma once

#include <pybind11/pybind11.h>

#include "python/column.h"

namespace dense_emb {

namespace py = pybind11;

// A list or tuple, of values or of bags. `to_builtin` is called for an entry of any unknown type.
// If that gives floats as ids, `float_bytes_of` is asked how wide they were in the entry.
void read_list(Column& column, py::handle list, py::handle to_builtin, py::handle float_bytes_of);

// A `decimal.Decimal`.
void add_decimal(Column& column, py::handle decimal);

// A 1-D or 2-D buffer. `mask` is None, or a buffer of the same shape that is true at each null.
// These two return false, having added nothing, unless the buffer holds numbers or strings.
bool read_array(Column& column, py::handle array, py::handle mask);
bool read_array_as_bag(Column& column, py::handle array);

// An object with `__arrow_c_array__`, or for `read_arrow` with `__arrow_c_stream__`.
void read_arrow(Column& column, py::handle array);
void read_arrow_as_bag(Column& column, py::handle array);

// Adds `Column` and its functions to dense_emb._C.
void bind_columns(py::module_& module);

}  // namespace dense_emb
