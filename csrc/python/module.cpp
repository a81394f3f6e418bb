// dense_emb._C: the only code that knows Python. Tensors go through the operators instead.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "core/message.h"
#include "cpu/common/block_cache.h"
#include "cpu/common/row_kernels.h"
#include "python/readers.h"
#include "torch/backends.h"
#include "torch/memory.h"
#include "torch/plan.h"
#include "torch/registration.h"
#include "torch/update_tables.h"

using namespace dense_emb;

namespace {

// `number` is a place in KERNEL_DTYPES, of _core/dtypes.py.
ScalarType scalar_type(size_t number) {
  return std::array{ScalarType::Float, ScalarType::Half, ScalarType::BFloat16}.at(number);
}

void bind_plan(py::module_& module) {
  py::class_<RegisteredPlan>(module, "Plan")
      .def(py::init([](Sizes table_shapes, Sizes feature_tables, Sizes feature_modes,
                       Sizes feature_padding, Sizes batch_sizes, Sizes row_shards, bool flat,
                       bool spare_indices, size_t table_dtype, size_t output_dtype, int bits,
                       bool include_last_offset, bool report_faults, std::string feature_names) {
        Layout layout({std::move(table_shapes), std::move(feature_tables), std::move(feature_modes),
                       std::move(feature_padding), std::move(batch_sizes), std::move(row_shards),
                       flat, spare_indices});
        return std::make_unique<RegisteredPlan>(
            Plan{std::move(layout),
                 scalar_type(table_dtype),
                 scalar_type(output_dtype),
                 bits == 0 ? Encoding::kPlain : encoding_of(bits),
                 include_last_offset,
                 {report_faults, std::move(feature_names)}});
      }))
      .def_readonly("handle", &RegisteredPlan::handle);
}

// The type that training loops catch, to try a smaller batch.
struct PythonOutOfMemoryError : py::builtin_exception {
  using builtin_exception::builtin_exception;

  void set_error() const override {
    PyErr_SetString(py::module_::import("torch").attr("OutOfMemoryError").ptr(), what());
  }
};

void translate_exception() {
  try {
    throw;
  } catch (const TypeError& error) {
    throw py::type_error(error.what());
  } catch (const OutOfMemoryError& error) {
    throw PythonOutOfMemoryError(error.what());
  }
}

void bind_exceptions(py::module_& module) {
  // An operator's exception leaves through torch's module, where a translator of ours has no say.
  set_exception_translator(translate_exception);
  module.def("set_allocation_diagnosis", [](py::function function) {
    // Never released, since the interpreter ends before this library's statics do.
    set_allocation_diagnosis([kept = function.release()](int64_t bytes, const std::string& device) {
      const py::gil_scoped_acquire gil;
      auto [out_of_memory, text] = kept(bytes, device).cast<std::pair<bool, std::string>>();
      return AllocationError{out_of_memory, std::move(text)};
    });
  });
}

void bind_simulator(py::module_& module) {
  py::class_<SimulatorEvent>(module, "SimulatorEvent")
      .def_readonly("name", &SimulatorEvent::name)
      .def_readonly("blocks", &SimulatorEvent::blocks)
      .def_readonly("bytes", &SimulatorEvent::bytes)
      .def_readonly("row_loads", &SimulatorEvent::row_loads)
      .def_readonly("lane_slots", &SimulatorEvent::lane_slots)
      .def_readonly("loading_threads", &SimulatorEvent::loading_threads)
      .def_readonly("most_row_loads", &SimulatorEvent::most_row_loads);
  module.def("configure_simulator", [](const std::string& path, int warp_width, uint32_t seed,
                                       int64_t max_grid, uint32_t capturing, bool counting) {
    load_simulator(path).configure({warp_width, seed, max_grid, capturing, counting});
  });
  module.def("take_simulator_events",
             [](const std::string& path) { return load_simulator(path).take_events(); });
  module.def("send_cpu_tensors_to_simulator", send_cpu_tensors_to_simulator);
}

// The portable path finds its faults in Python, and gets its messages here.
void bind_faults(py::module_& module) {
  module.def("raise_bad_id", [](int32_t feature, int64_t position, int64_t id, int64_t rows,
                                const std::string& feature_names) {
    raise({Fault::kBadId, feature, position, id, rows}, feature_names);
  });
  module.def("raise_bad_offset", [](int64_t entry, int64_t previous, int64_t value, int32_t bags,
                                    int32_t ids, bool spare_ids) {
    raise(check_offset({{}, bags, ids, spare_ids}, entry, previous, value), "");
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = DE_COMPILER;
  module.def("cpu_instruction_sets", cpu::instruction_sets);
  module.def("cpu_instruction_set", cpu::instruction_set);
  module.def("use_cpu_instruction_set", cpu::use_instruction_set);
  module.def("load_gpu_backend", load_gpu_backend);
  module.def("current_capture", current_capture);
  module.def("finish_queued_updates", [](bool write) {
    try {
      const py::gil_scoped_release release;
      finish_queued_updates(write);
    } catch (...) {
      translate_exception();
    }
  });
  module.def("check_errors", check_errors, py::call_guard<py::gil_scoped_release>());

  module.def("empty_cache", cpu::BlockCache::release_all);
  module.def("cached_bytes", cpu::BlockCache::total_kept_bytes);
  module.def("set_cache_limit", cpu::BlockCache::set_limit);
  module.def("prefer_huge_pages", cpu::prefer_huge_pages);
  module.def("poison_fresh_memory", poison_fresh_memory);
  module.def("allocated_bytes", allocated_bytes);

  bind_plan(module);
  bind_exceptions(module);
  bind_simulator(module);
  bind_faults(module);
  bind_columns(module);
}
