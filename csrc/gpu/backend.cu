// The library's entry point, and the host's side of the fault record.
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "gpu/backward/sample_weight_gradient.h"
#include "gpu/backward/table_gradient.h"
#include "gpu/checksums/row_checksums.h"
#include "gpu/forward/pool.h"
#include "gpu/ids/vocabulary.h"
#include "gpu/routing/route_ids.h"

namespace dense_emb::gpu {
namespace {

class GpuBackend final : public Backend {
 public:
  Fault pool(const Lookup& lookup, bool record_faults, Context& context) override {
    use_device(context.device);
    launch_pool(lookup, record_faults ? recorder_of(context.device) : FaultRecorder{}, context);
    return {};
  }

  Fault table_gradient(const Lookup& lookup, const GradientDestination& destination,
                       Context& context) override {
    use_device(context.device);
    launch_table_gradient(lookup, destination, context);
    return {};
  }

  Fault sample_weight_gradient(const Lookup& lookup, const FloatArray& result,
                               Context& context) override {
    use_device(context.device);
    launch_sample_weight_gradient(lookup, result, context);
    return {};
  }

  Fault route_ids(const Routing& routing, Context& context) override {
    use_device(context.device);
    launch_route_ids(routing, context);
    return {};
  }

  void row_checksums(const RowChecksums& job, Context& context) override {
    use_device(context.device);
    launch_row_checksums(job, context);
  }

  Fault find_ids(const IdSearch& search, Context& context) override {
    use_device(context.device);
    launch_find_ids(search, context);
    return {};
  }

  void insert_ids(const IdInsertion& insertion, Context& context) override {
    use_device(context.device);
    launch_insert_ids(insertion, context);
  }

  void draw_rows(const RowDrawing& drawing, Context& context) override {
    use_device(context.device);
    launch_draw_rows(drawing, context);
  }

  Fault take_fault(bool wait, Context& context) override {
    volatile Mailbox* mailbox = mailbox_of(context.device);
    if (!mailbox || (!wait && mailbox->posted == mailbox->taken)) return {};
    use_device(context.device);
    if (is_capturing(context.stream)) return {};
    // Also with a fault in hand: the rest of its call must not record it a second time.
    wait_for_device();

    const std::lock_guard lock(mutex_);
    const uint32_t posted = mailbox->posted;
    if (posted == mailbox->taken) return {};
    std::atomic_thread_fence(std::memory_order_acquire);
    Fault fault;
    std::memcpy(static_cast<void*>(&fault), const_cast<int64_t*>(mailbox->words), sizeof(Fault));
    std::atomic_thread_fence(std::memory_order_release);
    mailbox->taken = posted;
    return fault;
  }

  std::vector<int> devices_that_keep_faults() override {
    const std::lock_guard lock(mutex_);
    std::vector<int> devices;
    for (const auto& record : records_) devices.push_back(record.first);
    return devices;
  }

  uint64_t current_capture(Context& context) override {
    use_device(context.device);
    return capture_id(context.stream);
  }

 private:
  struct Record {
    uint32_t* claim_word;
    MappedMemory mailbox;
  };

  FaultRecorder recorder_of(int device) {
    const std::lock_guard lock(mutex_);
    if (!records_.count(device)) {
      records_[device] = {fault_claim_word(), allocate_mapped(sizeof(Mailbox))};
    }
    const Record& record = records_.at(device);
    return {reinterpret_cast<Mailbox*>(record.mailbox.device), record.claim_word};
  }

  Mailbox* mailbox_of(int device) {
    const std::lock_guard lock(mutex_);
    if (!records_.count(device)) return nullptr;
    return reinterpret_cast<Mailbox*>(records_.at(device).mailbox.host);
  }

  std::mutex mutex_;
  std::map<int, Record> records_;
};

}  // namespace
}  // namespace dense_emb::gpu

dense_emb::Backend* dense_emb_backend() {
  static auto* const backend = new dense_emb::gpu::GpuBackend;
  return backend;
}
