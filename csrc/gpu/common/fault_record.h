// How a kernel tells the host of a fault, with no wait and no device assert.
#pragma once

#include "gpu/platform/platform.h"

namespace dense_emb::gpu {

// In host memory that the device can reach. It holds a fault while the two counts differ.
struct Mailbox {
  int64_t words[sizeof(Fault) / sizeof(int64_t)];
  uint32_t posted;  // written by the device
  uint32_t taken;   // written by the host
};

struct FaultRecorder {
  volatile Mailbox* mailbox;  // null: record nothing
  uint32_t* claimed;          // in device memory, since atomics on host memory depend on the link

  // Only the first thread to come since the host took the last fault gets to write.
  DE_DEVICE void record(const Fault& fault) const {
    if (!mailbox) return;
    const uint32_t taken = mailbox->taken;
    if (atomic_compare_exchange(claimed, taken, taken + 1) != taken) return;
    int64_t words[sizeof(Fault) / sizeof(int64_t)];
    __builtin_memcpy(words, &fault, sizeof(Fault));
    DE_UNROLL
    for (size_t i = 0; i < sizeof(Fault) / sizeof(int64_t); ++i) mailbox->words[i] = words[i];
    fence_for_host();
    mailbox->posted = taken + 1;
  }
};

}  // namespace dense_emb::gpu
