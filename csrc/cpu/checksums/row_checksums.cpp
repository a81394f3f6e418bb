#include <algorithm>

#include "cpu/backend.h"
#include "cpu/checksums/checksum_of.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {
namespace {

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
  const auto check = job.row_bytes == 16    ? check_rows<16>
                     : job.row_bytes == 32  ? check_rows<32>
                     : job.row_bytes == 64  ? check_rows<64>
                     : job.row_bytes == 128 ? check_rows<128>
                                            : check_rows<>;
  const int64_t row_cost = job.row_bytes + sizeof(uint64_t), rows = ceil_div(kTaskCost, row_cost);
  run_tasks(ceil_div(job.count, rows), job.count * row_cost, context,
            [&](int64_t task) { check(job, task * rows, std::min((task + 1) * rows, job.count)); });
}

}  // namespace dense_emb::cpu
