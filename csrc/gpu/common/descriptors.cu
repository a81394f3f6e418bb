// An upload goes through a staging buffer in pinned memory, which a kernel reads. That kernel also
// marks the buffer as free again, so the host needs no event and never waits.
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "gpu/common/descriptors.h"

namespace dense_emb::gpu {
namespace {

struct alignas(16) Piece {
  uint32_t words[4];
};

constexpr int64_t kPageBytes = kBlockSize * sizeof(Piece);

// A block for each page, and a thread for each 16 bytes.
struct CopyPages {
  const Piece* source;
  Piece* destination;
  volatile uint32_t* is_unread;  // for each page

  DE_DEVICE void operator()(int64_t block) const {
    store(destination + global_thread(block), load(source + global_thread(block)));
    sync_block();
    if (thread_index() == 0) is_unread[block] = 0;
  }
};

// The pages, and then a flag for each.
struct StagingBuffer {
  MappedMemory memory;
  int64_t pages;

  volatile uint32_t* flags(char* base) const {
    return reinterpret_cast<uint32_t*>(base + pages * kPageBytes);
  }

  bool is_free() const {
    const volatile uint32_t* is_unread = flags(memory.host);
    return std::none_of(is_unread, is_unread + pages, [](uint32_t flag) { return flag != 0; });
  }
};

class StagingPool {
 public:
  StagingBuffer take(int device, int64_t least_pages) {
    const int64_t pages = int64_t{1} << bits_to_hold(least_pages - 1);
    {
      const std::lock_guard lock(mutex_);
      const auto [begin, end] = buffers_.equal_range({device, pages});
      const auto found = std::find_if(begin, end, [](auto& each) { return each.second.is_free(); });
      if (found != end) return buffers_.extract(found).mapped();
    }
    return {allocate_mapped(pages * (kPageBytes + sizeof(uint32_t))), pages};
  }

  // The buffer may still be waiting for its kernel.
  void give_back(int device, const StagingBuffer& buffer) {
    const std::lock_guard lock(mutex_);
    buffers_.insert({{device, buffer.pages}, buffer});
  }

 private:
  std::mutex mutex_;
  std::multimap<std::pair<int, int64_t>, StagingBuffer> buffers_;  // oldest first, for each key
};

}  // namespace

const char* upload(std::initializer_list<HostBytes> parts, Context& context) {
  int64_t bytes = 0;
  for (const HostBytes& part : parts) bytes += part.size;
  if (bytes == 0) return nullptr;
  const int64_t pages = ceil_div(bytes, kPageBytes);
  Piece* const destination = context.workspace<Piece>(pages * kBlockSize);

  static auto* const pool = new StagingPool;
  const StagingBuffer buffer = pool->take(context.device, pages);
  std::atomic_thread_fence(std::memory_order_acquire);
  char* next = buffer.memory.host;
  for (const HostBytes& part : parts) {
    next = std::copy_n(static_cast<const char*>(part.data), part.size, next);
  }
  std::fill_n(buffer.flags(buffer.memory.host), pages, 1);
  const auto* source = reinterpret_cast<const Piece*>(buffer.memory.device);
  launch(CopyPages{source, destination, buffer.flags(buffer.memory.device)}, pages, context);
  // A graph reads its buffer again in every replay, and so keeps it.
  if (!is_capturing(context.stream)) pool->give_back(context.device, buffer);
  return reinterpret_cast<const char*>(destination);
}

}  // namespace dense_emb::gpu
