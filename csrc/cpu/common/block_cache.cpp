#include "cpu/common/block_cache.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <list>
#include <map>
#include <mutex>

#include "core/lookup.h"

namespace dense_emb::cpu {
namespace {

using Block = BlockCache::Block;

constexpr int64_t kMinBytes = 64 << 10;  // malloc reuses smaller blocks well
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kMaxIdleCalls = 4096;  // a step of a thousand separate modules takes 2,000
constexpr int64_t kNoLimit = INT64_MAX;

const int64_t page_size = sysconf(_SC_PAGESIZE);

// Read by every call, without the lock.
std::atomic<int64_t> limit = 0;
std::atomic<int64_t> calls = 0;
std::atomic<int64_t> next_expiry = kNoLimit;

int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// Up to an eighth larger than asked, so that the next batch fits too. Pages cost only once touched.
int64_t block_size(int64_t bytes) {
  return round_up(bytes, std::max(page_size, int64_t{1} << (bits_to_hold(bytes) - 4)));
}

void* map_block(int64_t bytes) {
  const int64_t size = block_size(bytes), slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;

  const int64_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* aligned = static_cast<char*>(mapped) + head;
  if (head != 0) munmap(mapped, head);
  munmap(aligned + size, slack - head);
  prefer_huge_pages(reinterpret_cast<uintptr_t>(aligned), bytes);
  return aligned;
}

// What `ulimit -v` and `ulimit -d` would leave to the process, if `ours` were not mapped.
int64_t room_under_rlimits(int64_t ours) {
  const auto soft_limit = [](auto resource) -> int64_t {
    rlimit limits;
    return getrlimit(resource, &limits) == 0 ? std::min<rlim_t>(limits.rlim_cur, kNoLimit)
                                             : kNoLimit;
  };
  const int64_t most_mapped = soft_limit(RLIMIT_AS), most_data = soft_limit(RLIMIT_DATA);
  if (most_mapped == kNoLimit && most_data == kNoLimit) return kNoLimit;
  int64_t mapped = 0, data = 0;  // in pages
  if (std::FILE* file = std::fopen("/proc/self/statm", "re")) {
    if (std::fscanf(file, "%" SCNd64 " %*s %*s %*s %*s %" SCNd64, &mapped, &data) != 2) mapped = 0;
    std::fclose(file);
  }
  return std::min(most_mapped - mapped * page_size, most_data - data * page_size) + ours;
}

// The blocks of one kind.
struct Shelf {
  struct Kept {
    Block block;
    int64_t expiry;  // in calls
  };

  std::list<Kept> oldest_first;
  std::multimap<int64_t, std::list<Kept>::iterator> by_size;  // for each size, newest first
  int64_t kept_bytes = 0;
  int64_t live_bytes = 0;
  int64_t most_live_bytes = 0;

  int64_t expiry() const { return oldest_first.empty() ? kNoLimit : oldest_first.front().expiry; }

  void add(Block block) {
    const auto kept = oldest_first.insert(oldest_first.end(), {block, calls + kMaxIdleCalls});
    by_size.emplace_hint(by_size.lower_bound(block.bytes), block.bytes, kept);
    kept_bytes += block.bytes;
  }

  Block remove(decltype(by_size)::iterator entry) {
    const Block block = entry->second->block;
    oldest_first.erase(entry->second);
    by_size.erase(entry);
    kept_bytes -= block.bytes;
    return block;
  }

  // The newest of its size, so that spare ones grow old.
  Block take_fitting(int64_t bytes) {
    const auto fit = by_size.lower_bound(bytes);
    return fit != by_size.end() && fit->first - bytes <= bytes / 4 ? remove(fit) : Block{};
  }

  void release_oldest() {
    const Block block = remove(--by_size.upper_bound(oldest_first.front().block.bytes));
    munmap(block.data, block.bytes);
  }
};

struct Shelves {
  std::mutex mutex;
  Shelf of[BlockCache::kKinds];
  int64_t room = kNoLimit;  // under the rlimits, when a block was last mapped

  int64_t total(int64_t Shelf::* bytes) const { return of[0].*bytes + of[1].*bytes; }
  int64_t bound() const { return std::clamp<int64_t>(room / 4, 0, limit); }
  Shelf& with_oldest() { return of[1].expiry() < of[0].expiry() ? of[1] : of[0]; }

  void keep_at_most(int64_t bytes) {
    while (total(&Shelf::kept_bytes) > bytes) with_oldest().release_oldest();
    next_expiry = with_oldest().expiry();
  }
};

Shelves& shelves() {
  // Never destroyed: tensors may outlive static destructors.
  static Shelves* const all = [] {
    pthread_atfork(
        [] { shelves().mutex.lock(); }, [] { shelves().mutex.unlock(); },
        [] {
          shelves().mutex.unlock();
          BlockCache::release_all();  // or the parent would copy each page that it reuses
        });
    return new Shelves;
  }();
  return *all;
}

}  // namespace

void prefer_huge_pages(uintptr_t address, int64_t bytes) {
  const int64_t begin = round_up(address, kHugePage),
                end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

Block BlockCache::take(Kind kind, int64_t bytes) {
  if (bytes < kMinBytes || limit == 0) return {};
  Shelves& all = shelves();
  const std::lock_guard lock(all.mutex);
  Shelf& shelf = all.of[kind];
  Block block = shelf.take_fitting(bytes);
  if (!block.data) {
    all.room = room_under_rlimits(all.total(&Shelf::kept_bytes) + all.total(&Shelf::live_bytes));
    all.keep_at_most(all.bound());
    if (block_size(bytes) > all.bound()) return {};  // it could never be kept
    block = {map_block(bytes), block_size(bytes), kind};
    if (!block.data) return {};
  }
  shelf.live_bytes += block.bytes;
  shelf.most_live_bytes = std::max(shelf.most_live_bytes, shelf.live_bytes);
  while (shelf.kept_bytes > shelf.most_live_bytes - shelf.live_bytes) shelf.release_oldest();
  return block;
}

void BlockCache::give_back(Block block) {
  Shelves& all = shelves();
  const std::lock_guard lock(all.mutex);
  all.of[block.kind].live_bytes -= block.bytes;
  all.of[block.kind].add(block);
  all.keep_at_most(all.bound());
}

void BlockCache::make_room(int64_t bytes) {
  if (bytes >= kHugePage && room_under_rlimits(0) < bytes + kHugePage) release_all();
}

void BlockCache::count_call() {
  if (++calls < next_expiry) return;
  Shelves& all = shelves();
  const std::lock_guard lock(all.mutex);
  while (all.with_oldest().expiry() <= calls) {
    Shelf& shelf = all.with_oldest();
    shelf.release_oldest();
    shelf.most_live_bytes = shelf.live_bytes + shelf.kept_bytes;  // the peak is long past
  }
  next_expiry = all.with_oldest().expiry();
}

void BlockCache::set_limit(int64_t bytes) {
  limit = bytes;
  release_all();
}

void BlockCache::release_all() {
  Shelves& all = shelves();
  const std::lock_guard lock(all.mutex);
  all.keep_at_most(0);
  for (Shelf& shelf : all.of) shelf.most_live_bytes = shelf.live_bytes;
}

int64_t BlockCache::total_kept_bytes() {
  const std::lock_guard lock(shelves().mutex);
  return shelves().total(&Shelf::kept_bytes);
}

}  // namespace dense_emb::cpu
