// Moves rows through the caches and does nothing else: one byte of each cache line is touched.

#include <omp.h>

#include <cstdint>

namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kLinesAhead = 64;

// The addresses of a row's first byte and of the byte after its last.
struct Row {
  int64_t begin, end;
};

int64_t NextLine(int64_t address) { return (address | (kLineBytes - 1)) + 1; }

template <bool kWrite>
void Touch(const Row* rows, int64_t count) {
  const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
  const Row* row = rows + count * thread / threads;
  const Row* const last = rows + count * (thread + 1) / threads;
  int64_t lines_ahead = 0;
  for (const Row* ahead = row; row != last; ++row) {
    for (; ahead != last && lines_ahead < kLinesAhead; ++ahead) {
      for (int64_t at = ahead->begin; at < ahead->end; at = NextLine(at), ++lines_ahead) {
        __builtin_prefetch(reinterpret_cast<const void*>(at));
      }
    }
    for (int64_t at = row->begin; at < row->end; at = NextLine(at), --lines_ahead) {
      volatile char* byte = reinterpret_cast<volatile char*>(at);
      const char value = *byte;
      if (kWrite) *byte = value;
    }
  }
}

}  // namespace

extern "C" void touch_rows(const Row* read, int64_t read_count, const Row* updated,
                           int64_t updated_count, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Touch<false>(read, read_count);
#pragma omp barrier
    Touch<true>(updated, updated_count);
  }
}
