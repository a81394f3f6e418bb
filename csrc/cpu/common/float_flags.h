// Each thread has flags that set the rounding mode and flush subnormal numbers to zero.
// `torch.set_flush_denormal` changes only its caller's, so bits would depend on who ran a task.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace dense_emb::cpu {

// Gives this thread other flags, for as long as it lives.
class FloatFlagsGuard {
 public:
  // The default is IEEE 754's: round to nearest, keep subnormal numbers, and trap on nothing.
  explicit FloatFlagsGuard(uint64_t flags = kDefault) : before(read()), changed_(flags != before) {
    if (changed_) write(flags);
  }
  FloatFlagsGuard(const FloatFlagsGuard&) = delete;
  FloatFlagsGuard& operator=(const FloatFlagsGuard&) = delete;
  ~FloatFlagsGuard() {
    if (changed_) write(before);
  }

  const uint64_t before;

 private:
#if defined(__x86_64__)
  static constexpr uint32_t kDefault = 0x1f80, kStatus = 0x3f;
  static uint64_t read() { return _mm_getcsr() & ~kStatus; }
  static void write(uint64_t flags) { _mm_setcsr(flags | (_mm_getcsr() & kStatus)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0;
  static uint64_t read() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
#else  // torch cannot flush on other processors
  static constexpr uint64_t kDefault = 0;
  static uint64_t read() { return kDefault; }
  static void write(uint64_t) {}
#endif

  const bool changed_;
};

}  // namespace dense_emb::cpu
