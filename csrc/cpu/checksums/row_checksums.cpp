// One multiplication takes 16 bytes, which keeps up with memory without vector instructions.
#include <algorithm>
#include <cstring>

#include "core/checksum.h"
#include "cpu/backend.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kPrefetchBytes = 2048;

template <class T>
uint64_t read(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

// The first 8 of `bytes` bytes, or all of them. Two reads that overlap agree where they do.
inline uint64_t read_up_to_8(const char* address, int64_t bytes) {
  if (bytes >= 8) return read<uint64_t>(address);
  if (bytes >= 4) {
    return read<uint32_t>(address) | read<uint32_t>(address + bytes - 4) << 8 * (bytes - 4);
  }
  if (bytes >= 2) {
    return read<uint16_t>(address) | read<uint16_t>(address + bytes - 2) << 8 * (bytes - 2);
  }
  return read<uint8_t>(address);
}

__attribute__((always_inline)) inline uint64_t checksum_of(const char* row, int64_t bytes) {
  uint64_t sum = 0, place = 0;
  const auto add_piece = [&] {
    sum += checksum_term(place++, read<uint64_t>(row), read<uint64_t>(row + 8));
    row += kChecksumPieceBytes;
    bytes -= kChecksumPieceBytes;
  };
  const auto prefetch = [&] {
    __builtin_prefetch(reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(row) + kPrefetchBytes));
  };
  while (bytes >= 4 * kChecksumPieceBytes) {
    prefetch();
    for (int i = 0; i < 4; ++i) add_piece();
  }
  if (bytes > 0) prefetch();
  while (bytes >= kChecksumPieceBytes) add_piece();
  if (bytes == 0) return sum;
  const uint64_t second = bytes > 8 ? read_up_to_8(row + 8, bytes - 8) : 0;
  return sum + checksum_term(place, read_up_to_8(row, bytes), second);
}

// With kBytes, the length of a row, its loops unroll and its keys are constants.
template <int kBytes = 0>
void check_rows(const RowChecksums job, int64_t first, int64_t end) {
  for (int64_t row = first; row < end; ++row) {
    const uint64_t checksum =
        checksum_of(job.rows + row * job.row_stride, kBytes ? kBytes : job.row_bytes);
    if (job.known) {
      job.differs[row] = checksum != job.known[row];
    } else {
      job.checksums[row] = checksum;
    }
  }
}

}  // namespace

void CpuBackend::row_checksums(const RowChecksums& job, Context& context) {
  const auto check = job.row_bytes == 16   ? check_rows<16>
                     : job.row_bytes == 32 ? check_rows<32>
                     : job.row_bytes == 64 ? check_rows<64>
                                           : check_rows<>;
  const int64_t row_cost = job.row_bytes + sizeof(uint64_t), rows = ceil_div(kTaskCost, row_cost);
  run_tasks(ceil_div(job.count, rows), job.count * row_cost, context,
            [&](int64_t task) { check(job, task * rows, std::min((task + 1) * rows, job.count)); });
}

}  // namespace dense_emb::cpu
