#include "core/checksum.h"
#include "gpu/checksums/row_checksums.h"
#include "gpu/common/launch.h"

namespace dense_emb::gpu {
namespace {

// A row gets 2^lane_bits lanes of a warp, which take its pieces in turn. Each load moves kBytes.
template <int kBytes>
struct ChecksumRows {
  RowChecksums job;
  int lane_bits;

  DE_DEVICE uint64_t term(const char* row, int64_t place) const {
    const int64_t start = place * kChecksumPieceBytes;
    uint32_t words[4] = {};
    DE_UNROLL
    for (int byte = 0; byte < kChecksumPieceBytes; byte += kBytes) {
      if (start + byte >= job.row_bytes) continue;
      const auto part = load(reinterpret_cast<const Vector<kBytes>*>(row + start + byte));
      DE_UNROLL
      for (int i = 0; i < (kBytes + 3) / 4; ++i) {
        words[byte / 4 + i] |= uint32_t{part.words[i]} << byte % 4 * 8;
      }
    }
    return checksum_term(checksum_keys(place), uint64_t{words[1]} << 32 | words[0],
                         uint64_t{words[3]} << 32 | words[2]);
  }

  DE_DEVICE void operator()(int64_t block) const {
    const int lanes = 1 << lane_bits, rank = thread_index() & (lanes - 1);
    const int64_t row = global_thread(block) >> lane_bits;
    const int64_t pieces = row < job.count ? ceil_div(job.row_bytes, kChecksumPieceBytes) : 0;
    uint64_t sum = 0;
    for (int64_t place = rank; place < pieces; place += lanes) {
      sum += term(job.rows + row * job.row_stride, place);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      const int other = (thread_index() % warp_width()) ^ distance;
      const uint32_t low = shuffle(static_cast<uint32_t>(sum), other);
      sum += uint64_t{shuffle(static_cast<uint32_t>(sum >> 32), other)} << 32 | low;
    }
    if (row >= job.count || rank > 0) return;
    if (job.known) {
      store(job.differs + row, uint8_t{sum != load(job.known + row)});
    } else {
      store(job.checksums + row, sum);
    }
  }
};

}  // namespace

void launch_row_checksums(const RowChecksums& job, Context& context) {
  int lane_bits = 0;
  while (1 << lane_bits < kMinWarpWidth && kChecksumPieceBytes << lane_bits < job.row_bytes) {
    ++lane_bits;
  }
  const int64_t blocks = blocks_for(job.count << lane_bits);
  const uint64_t alignment = reinterpret_cast<uintptr_t>(job.rows) | job.row_stride | job.row_bytes;
  if (alignment % 16 == 0) return launch(ChecksumRows<16>{job, lane_bits}, blocks, context);
  if (alignment % 4 == 0) return launch(ChecksumRows<4>{job, lane_bits}, blocks, context);
  launch(ChecksumRows<1>{job, lane_bits}, blocks, context);
}

}  // namespace dense_emb::gpu
