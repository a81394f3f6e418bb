#include "torch/backends.h"

#include <dlfcn.h>

#include <atomic>

#include "core/message.h"
#include "cpu/backend.h"
#include "torch/operator_context.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

cpu::CpuBackend cpu_backend;
std::atomic<Backend*> gpu_backend = nullptr;
std::atomic<Backend*> simulator_backend = nullptr;
std::atomic<bool> simulating = false;

template <class Result>
Result* call_entry_point(const std::string& path, const char* name) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry_point = library ? dlsym(library, name) : nullptr;
  if (!entry_point) throw std::runtime_error(message("cannot load ", path, ": ", dlerror()));
  return reinterpret_cast<Result* (*)()>(entry_point)();
}

void check_errors_of(Backend* backend, int32_t device_type) {
  if (!backend) return;
  for (const int index : backend->devices_that_keep_faults()) {
    OperatorContext context({device_type, index});
    if (const Fault fault = backend->take_fault(true, context)) raise_from_earlier_call(fault);
  }
}

}  // namespace

Backend& backend_for(DeviceId device) {
  if (device.is_cpu()) return simulating ? *simulator_backend : cpu_backend;
  if (gpu_backend && device.type == aoti_torch_device_type_cuda()) return *gpu_backend;
  throw ValueError(message("there are no kernels for device ", name_of(device)));
}

void load_gpu_backend(const std::string& path) {
  gpu_backend = call_entry_point<Backend>(path, "dense_emb_backend");
  register_gpu_operators();
}

Simulator& load_simulator(const std::string& path) {
  simulator_backend = call_entry_point<Backend>(path, "dense_emb_backend");
  return *call_entry_point<Simulator>(path, "dense_emb_simulator");
}

void send_cpu_tensors_to_simulator(bool enabled) { simulating = enabled && simulator_backend; }

uint64_t current_capture(int gpu) {
  const DeviceId device = {gpu < 0 ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(),
                           gpu};
  OperatorContext context(device);
  return backend_for(device).current_capture(context);
}

void check_errors() {
  check_errors_of(gpu_backend, aoti_torch_device_type_cuda());
  check_errors_of(simulator_backend, aoti_torch_device_type_cpu());
}

}  // namespace dense_emb
