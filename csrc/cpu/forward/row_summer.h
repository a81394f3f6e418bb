// Gathers rows, scales them, adds them in float32, and stores the total at the end of a segment,
// which may be of any length. It works in windows, so the kernel can prefetch across segments.
#pragma once

#include <vector>

#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {

class RowSummer {
 public:
  RowSummer(RowFormat format, Destination destination)
      : kernels_(row_kernels()), format_(format), destination_(destination) {}

  void add(const char* row, float scale) {
    if (row_count_ == kWindow) make_room();
    rows_[row_count_] = row;
    scales_[row_count_++] = scale;
  }

  // Ends a segment.
  void finish(char* destination, float divisor) {
    if (!carried_.empty()) return finish_long_segment(destination, divisor);
    segments_[segment_count_++] = {destination, 0, row_count_, {divisor}};
    if (segment_count_ == kWindow) flush();
  }

  // Computes every segment finished so far.
  void flush();

 private:
  static constexpr int kWindow = kPieceRows;

  void make_room();
  void carry();
  void finish_long_segment(char* destination, float divisor);
  void run(const Segment* segments, int count, Destination destination);

  const RowKernels& kernels_;
  const RowFormat format_;
  const Destination destination_;
  int row_count_ = 0;
  int segment_count_ = 0;
  std::vector<float> carried_;  // a long segment's total so far, then room for one piece
  const char* rows_[kWindow + kPrefetchDistance];
  float scales_[kWindow];
  Segment segments_[kWindow];
};

}  // namespace dense_emb::cpu
