#include "cpu/checksums/changed_rows.h"

#include <algorithm>

#include "cpu/checksums/checksum_of.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kRowsAhead = 12;
constexpr int64_t kBytesAhead = 512;  // of each, after which the processor follows by itself

uint64_t copy_rows(const RowChecksums job, const ChangedRows changed, int64_t first, int64_t end) {
  uint64_t added = 0;
  for (int64_t i = first; i < end; ++i) {
    const int64_t row = changed.numbers[i];
    const int64_t ahead = changed.numbers[std::min(i + kRowsAhead, end - 1)];
    __builtin_prefetch(job.known + ahead);
    for (int64_t byte = 0; byte < std::min(job.row_bytes, kBytesAhead); byte += 64) {
      __builtin_prefetch(job.rows + ahead * job.row_stride + byte);
    }
    char* const copy = changed.values + i * job.row_bytes;
    std::copy_n(job.rows + row * job.row_stride, job.row_bytes, copy);
    const uint64_t checksum = changed.checksums[i] = checksum_of(copy, job.row_bytes);
    added += checksum_term(kKeys[0], row, checksum) - checksum_term(kKeys[0], row, job.known[row]);
  }
  return added;
}

}  // namespace

uint64_t copy_changed_rows(const RowChecksums& job,
                           const std::function<ChangedRows(int64_t count)>& allocate,
                           Context& context) {
  std::vector<int64_t> numbers;
  for (int64_t row = 0; row < job.count; ++row) {
    const void* next = std::memchr(job.differs + row, 1, job.count - row);
    if (!next) break;
    numbers.push_back(row = static_cast<const uint8_t*>(next) - job.differs);
  }
  const int64_t count = numbers.size();
  const ChangedRows changed = allocate(count);
  std::copy(numbers.begin(), numbers.end(), changed.numbers);

  // Rows that lie apart cost more than their bytes.
  const int64_t row_cost = 4 * (job.row_bytes + kStepCost),
                rows = ceil_div(kTaskCost / 4, row_cost);
  std::atomic<uint64_t> added = 0;
  run_tasks(ceil_div(count, rows), count * row_cost, context, [&](int64_t task) {
    added += copy_rows(job, changed, task * rows, std::min((task + 1) * rows, count));
  });
  return added;
}

}  // namespace dense_emb::cpu
