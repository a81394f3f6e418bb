// The host's side of the simulator. Work is done as it is queued.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/message.h"
#include "gpu/platform/sim/counts.h"
#include "gpu/platform/sim/scheduler.h"

namespace dense_emb::gpu {
namespace {

using sim::state;

// As in CUB 3 on sm_90.
constexpr int kBitsPerSortPass = 8;
constexpr int kMostPairsInOneTile = 256 * 19;

// What CUB puts on the stream.
void log_sort(int64_t count, int bits) {
  const int64_t key_bytes = count * sizeof(uint32_t);
  if (count <= kMostPairsInOneTile) return sim::log_event("sort: one tile", 4 * key_bytes);
  sim::log_event("sort: memset", 0);
  sim::log_event("sort: memset", 0);
  sim::log_event("sort: histogram", key_bytes);
  sim::log_event("sort: scan", 0);
  for (int shift = 0; shift < bits; shift += kBitsPerSortPass) {
    sim::log_event("sort: memset", 0);
    sim::log_event("sort: pass", 4 * key_bytes);
  }
}

class Controls final : public Simulator {
  void configure(const SimulatorSettings& settings) override {
    if (settings.warp_width != 32 && settings.warp_width != 64) {
      throw ValueError(
          message("the warp width is ", settings.warp_width, ", but must be 32 or 64"));
    }
    const auto lock = sim::lock_device();
    state.settings = settings;
  }

  std::vector<SimulatorEvent> take_events() override {
    const auto lock = sim::lock_device();
    return sim::take_events();
  }
};

}  // namespace

void use_device(int /*device*/) {}

uint64_t capture_id(void* /*stream*/) { return state.settings.capturing; }

int64_t max_grid_size() { return state.settings.max_grid > 0 ? state.settings.max_grid : kMaxGrid; }

void fill_zero(void* address, int64_t bytes, void* /*stream*/) {
  const auto lock = sim::lock_device();
  sim::log_event("memset", bytes);
  std::memset(address, 0, bytes);
}

void wait_for_device() {
  const auto lock = sim::lock_device();
  if (state.settings.capturing) throw std::logic_error("the simulator found a wait during capture");
  sim::log_event("wait", 0);
}

void copy_to_host(void* host, const void* device, int64_t bytes, void* /*stream*/) {
  wait_for_device();
  std::memcpy(host, device, bytes);
}

MappedMemory allocate_mapped(int64_t bytes) {
  char* const host = new char[bytes]();
  return {host, host};
}

uint32_t* fault_claim_word() {
  static uint32_t word = 0;
  return &word;
}

// As on hardware, the passes go back and forth, and what is left in the spare buffers is garbage.
void sort_pairs(Pairs& pairs, Pairs& spare, int32_t count, int bits, Context& /*context*/) {
  const auto lock = sim::lock_device();
  if (count < 1 || bits < 1 || bits > 32)
    throw std::logic_error("the simulator found an empty sort");
  if (bits_to_hold(*std::max_element(pairs.keys, pairs.keys + count)) > bits) {
    throw std::logic_error("the simulator found a sort with too few key bits");
  }
  for (int shift = 0; shift < bits; shift += kBitsPerSortPass) {
    const auto digit = [&](int32_t i) {
      return pairs.keys[i] >> shift & ((1 << kBitsPerSortPass) - 1);
    };
    int32_t cursors[(1 << kBitsPerSortPass) + 1] = {};
    for (int32_t i = 0; i < count; ++i) ++cursors[digit(i) + 1];
    std::partial_sum(std::begin(cursors), std::end(cursors), cursors);
    for (int32_t i = 0; i < count; ++i) {
      const int32_t place = cursors[digit(i)]++;
      spare.keys[place] = pairs.keys[i];
      spare.payloads[place] = pairs.payloads[i];
    }
    std::swap(pairs, spare);
  }
  std::fill_n(spare.keys, count, UINT32_MAX);
  std::fill_n(spare.payloads, count, UINT32_MAX);
  log_sort(count, bits);
}

}  // namespace dense_emb::gpu

dense_emb::Simulator* dense_emb_simulator() {
  static dense_emb::gpu::Controls controls;
  return &controls;
}
