// The simulator's controls, for tests and for reports.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dense_emb {

struct SimulatorSettings {
  int warp_width = 32;
  uint32_t seed = 0;       // not 0: blocks, warps and lanes run in shuffled order, and interleave
  int64_t max_grid = 0;    // above 0: a smaller grid cap, which splits a kernel into launches
  uint32_t capturing = 0;  // acts as under the graph capture of this number, where nothing may wait
  bool counting = false;   // log an event for each launch
};

// A launch, a sort, a memset, or a wait for the device.
struct SimulatorEvent {
  std::string name;
  int64_t blocks = 0;
  int64_t bytes = 0;       // 32-byte sectors, once for each block that reads or writes them
  int64_t row_loads = 0;   // loads of a piece of a row, over all threads
  int64_t lane_slots = 0;  // as many as if each lane made as many as its warp's busiest
  int64_t loading_threads = 0;
  int64_t most_row_loads = 0;  // by one thread
};

class Simulator {
 public:
  virtual void configure(const SimulatorSettings& settings) = 0;
  virtual std::vector<SimulatorEvent> take_events() = 0;

 protected:
  ~Simulator() = default;
};

}  // namespace dense_emb

extern "C" __attribute__((visibility("default"))) dense_emb::Simulator* dense_emb_simulator();
