// Shows that each of the simulator's rules bites, and that it lets the nearest lawful kernel pass.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "gpu/common/launch.h"

namespace dense_emb::gpu {
namespace {

using Action = std::function<void()>;

int checks = 0;
int failures = 0;

void expect(bool condition, const std::string& what) {
  ++checks;
  if (condition) return;
  ++failures;
  std::printf("FAILED at warp width %d: %s\n", warp_width(), what.c_str());
}

std::string complaint_about(const Action& action) {
  try {
    action();
  } catch (const std::logic_error& error) {
    return error.what();
  }
  return "";
}

// `lawful` comes second, which also shows that the simulator recovers.
void expect_rule(const std::string& rule, const Action& unlawful, const Action& lawful) {
  const std::string complaint = complaint_about(unlawful);
  expect(complaint.find(rule) != std::string::npos, "expected " + rule + ", got: " + complaint);
  const std::string false_alarm = complaint_about(lawful);
  expect(false_alarm.empty(), "beside " + rule + ", a false alarm: " + false_alarm);
}

void configure(uint32_t seed, int64_t max_grid = 0, bool capturing = false) {
  dense_emb_simulator()->configure({warp_width(), seed, max_grid, capturing});
}

Action grid(const Action& kernel, int64_t blocks = 1, int threads = kBlockSize,
            int64_t argument_bytes = 0) {
  return [=] { sim::run({typeid(Action), blocks, threads, argument_bytes}, kernel); };
}

class HostContext final : public Context {
  void run_on_threads(int64_t, const std::function<void(int64_t)>& work) override { work(0); }
  void* allocate(int64_t) override { throw std::bad_alloc(); }
};

template <int kBytes>
struct Bytes {
  unsigned char values[kBytes];
};

void check_barriers() {
  const auto barrier_below = [](int threads) {
    return grid([=] {
      if (thread_index() < threads) sync_block();
    });
  };
  const auto two_barriers = [](int split) {
    return grid([=] {
      if (thread_index() < split) return sync_block();
      sync_block();
    });
  };
  const char* rule = "a barrier that only some threads reach";
  expect_rule(rule, barrier_below(kBlockSize - 1), barrier_below(kBlockSize));
  expect_rule(rule, barrier_below(warp_width()), barrier_below(0));
  expect_rule(rule, two_barriers(warp_width()), two_barriers(0));
}

void check_shuffles() {
  const auto shuffle_below = [](int threads, int lane) {
    return grid([=] {
      if (thread_index() < threads) shuffle(0, lane);
    });
  };
  const auto two_shuffles = [](int split) {
    return grid([=] { return thread_index() < split ? shuffle(0, 0, 1) : shuffle(0, 0, 2); });
  };
  const int width = warp_width();
  const char* rule = "a shuffle that only some lanes reach";
  expect_rule(rule, shuffle_below(width - 1, 0), shuffle_below(width, 0));
  expect_rule(rule, two_shuffles(width / 2), two_shuffles(width));
  expect_rule("takes no part", shuffle_below(width, width), shuffle_below(width, width - 1));
  expect_rule("takes no part", shuffle_below(width, -1), shuffle_below(width, 0));

  const auto vote_below = [](int threads, Lanes lanes) {
    return grid([=] {
      if (thread_index() < threads) any_in(lanes, true);
    });
  };
  expect_rule(rule, vote_below(2, {0, 3}), vote_below(3, {0, 3}));
  expect_rule("leave out the caller", vote_below(4, {0, 3}), vote_below(3, {0, 3}));
  expect_rule("the warp's end", vote_below(1, {0, width + 1}), vote_below(width, {0, width}));
}

void check_votes() {
  std::vector<int> in_block, in_warp, in_lanes;
  grid([&] {
    const int thread = thread_index();
    if (any_in_block(thread == 70)) in_block.push_back(thread);
    if (any_in_warp(thread == 70)) in_warp.push_back(thread);
    if (any_in({thread % warp_width() / 4 * 4, 4}, thread == 70)) in_lanes.push_back(thread);
  })();
  expect(in_block.size() == kBlockSize, "a block's vote reaches all its threads");
  expect(static_cast<int>(in_warp.size()) == warp_width() && in_warp[0] == 64,
         "a warp's vote reaches only its lanes");
  expect(in_lanes == std::vector{68, 69, 70, 71}, "a vote among lanes reaches only those");
}

void check_launches() {
  const Action idle = [] {};
  expect_rule("an empty launch", grid(idle, 0), grid(idle, 1));
  expect_rule("an empty launch", grid(idle, 1, 0), grid(idle, 1, warp_width()));
  expect_rule("an oversized launch", grid(idle, (int64_t{1} << 32) / kBlockSize), grid(idle, 100));
  expect_rule("above the launch bounds", grid(idle, 1, kBlockSize + warp_width()), grid(idle));
  expect_rule("part of a warp", grid(idle, 1, warp_width() + 1), grid(idle, 1, warp_width()));
  expect_rule("kernel-argument space", grid(idle, 1, kBlockSize, 4097),
              grid(idle, 1, kBlockSize, 4096));
}

void check_memory() {
  const Action most = grid([] { shared<Bytes<48 << 10>>(); });
  expect_rule("too much shared memory", grid([] { shared<Bytes<(48 << 10) + 1>>(); }), most);
  expect_rule("too much shared memory", grid([] { shared<Bytes<48 << 10>>(), shared<Bytes<1>>(); }),
              most);

  alignas(16) char bytes[32] = {};
  const auto at = [&](int offset) { return reinterpret_cast<Vector<16>*>(bytes + offset); };
  expect_rule("a misaligned access", grid([&] { load(at(8)); }), grid([&] { load(at(16)); }));
  expect_rule("a misaligned access", grid([&] { store(at(8), {}); }),
              grid([&] { store(at(16), {}); }));

  int poisoned_blocks = 0;
  const Action read_then_write = [&] {
    if (thread_index() != 0) return;
    poisoned_blocks += std::isnan(shared<float>());
    shared<float>() = 0;
  };
  grid(read_then_write, 3)();
  expect(poisoned_blocks == 3, "each block's shared memory starts as NaN");
}

void check_host_calls() {
  const auto sort = [](int count, int bits) {
    return [=] {
      uint32_t keys[2][2] = {{256, 3}}, payloads[2][2] = {};
      Pairs pairs = {keys[0], payloads[0]}, spare = {keys[1], payloads[1]};
      HostContext context;
      sort_pairs(pairs, spare, count, bits, context);
    };
  };
  expect_rule("too few key bits", sort(2, 8), sort(2, 9));
  expect_rule("an empty sort", sort(0, 9), sort(1, 9));

  const auto wait = [](bool capturing) {
    return [=] {
      configure(0, 0, capturing);
      wait_for_device();
    };
  };
  expect_rule("a wait during capture", wait(true), wait(false));
}

// Of seeds 1 to 8.
int seeds_that_spoil(const std::function<bool()>& is_right) {
  int spoiling = 0;
  for (uint32_t seed = 1; seed <= 8; ++seed) {
    configure(seed);
    spoiling += !is_right();
  }
  configure(0);
  return spoiling;
}

bool broadcast_arrives(bool with_barrier) {
  bool arrived = true;
  grid([&] {
    if (thread_index() == 0) shared<int>() = 7;
    if (with_barrier) sync_block();
    arrived &= shared<int>() == 7;
  })();
  return arrived;
}

bool every_thread_is_counted(bool atomically) {
  int32_t count = 0;
  grid([&] {
    if (atomically) {
      atomic_add(&count, 1);
    } else {
      store(&count, load(&count) + 1);
    }
  })();
  return count == kBlockSize;
}

void check_races() {
  expect(seeds_that_spoil([] { return broadcast_arrives(false); }) > 4, "a missing barrier shows");
  expect(seeds_that_spoil([] { return broadcast_arrives(true); }) == 0, "a barrier is enough");
  expect(seeds_that_spoil([] { return every_thread_is_counted(false); }) == 8,
         "an update that is not atomic shows");
  expect(seeds_that_spoil([] { return every_thread_is_counted(true); }) == 0,
         "an atomic update is enough");
}

void check_orders() {
  const auto rises = [](int64_t blocks, int threads, int (*place)()) {
    return [=] {
      std::vector<int> places;
      grid([&] { places.push_back(place()); }, blocks, threads)();
      return std::is_sorted(places.begin(), places.end());
    };
  };
  const auto warp_index = [] { return thread_index() / warp_width(); };
  expect(seeds_that_spoil(rises(8, kBlockSize, block_index)) > 4, "a seed shuffles blocks");
  expect(seeds_that_spoil(rises(1, kBlockSize, warp_index)) > 4, "a seed shuffles warps");
  expect(seeds_that_spoil(rises(1, warp_width(), thread_index)) > 4, "a seed shuffles lanes");
}

void check_grid_cap() {
  std::vector<int> worker_of_block(5, -1);
  HostContext context;
  configure(0, 2);
  launch([&](int64_t block) { worker_of_block.at(block) = block_index(); }, 5, context);
  configure(0);
  expect(worker_of_block == std::vector{0, 1, 0, 1, 0},
         "under a grid cap, launches share the blocks");
}

}  // namespace
}  // namespace dense_emb::gpu

int main() {
  using namespace dense_emb::gpu;
  for (const int width : {32, 64}) {
    dense_emb_simulator()->configure({width});
    check_barriers();
    check_shuffles();
    check_votes();
    check_launches();
    check_memory();
    check_host_calls();
    check_races();
    check_orders();
    check_grid_cap();
  }
  std::printf("%d of %d checks of the simulator passed\n", checks - failures, checks);
  return failures != 0;
}
