// Page faults on a fresh gradient cost more than computing it. So large blocks are mapped with huge
// pages, and kept for reuse once their last tensor is gone.
#pragma once

#include <cstdint>

namespace dense_emb::cpu {

// Asks for huge pages, where whole ones fit, when this memory is first touched. Only a hint.
void prefer_huge_pages(uintptr_t address, int64_t bytes);

// For each kind, kept and live blocks together never exceed the peak of the live ones.
struct BlockCache {
  // Kinds share no blocks, since one is often freed just before the other is allocated.
  enum Kind { kGradients, kWorkspace, kKinds };

  struct Block {
    void* data;  // null: ask another allocator
    int64_t bytes;
    Kind kind;
  };

  static Block take(Kind kind, int64_t bytes);
  static void give_back(Block block);

  // Releases all if an rlimit would fail another allocator's request. Afterwards is too late: when
  // glibc's malloc fails, it takes 64 MiB of address space for a new arena.
  static void make_room(int64_t bytes);

  // Releases the blocks that too many calls have had no use for.
  static void count_call();

  static void set_limit(int64_t bytes);  // on all that is kept; 0, the default, keeps nothing
  static void release_all();
  static int64_t total_kept_bytes();
};

}  // namespace dense_emb::cpu
