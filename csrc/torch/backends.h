// Which back end serves a device. GPU back ends are libraries of their own, loaded on request.
#pragma once

#include "core/backend.h"
#include "core/simulator.h"
#include "dense_emb.h"
#include "torch/tensors.h"

namespace dense_emb {

Backend& backend_for(DeviceId device);

Simulator& load_simulator(const std::string& path);
// `Backend::current_capture` on the GPU of this number, or with -1 in the simulator.
uint64_t current_capture(int gpu);

void send_cpu_tensors_to_simulator(bool enabled);

}  // namespace dense_emb
