#include "cpu/forward/row_summer.h"

#include <algorithm>
#include <cstring>

namespace dense_emb::cpu {

void RowSummer::run(const Segment* segments, int count, Destination destination) {
  if (row_count_ > 0) std::fill_n(rows_ + row_count_, kPrefetchDistance, rows_[row_count_ - 1]);
  kernels_.sum(rows_, scales_, segments, count, format_, destination);
}

void RowSummer::flush() {
  if (segment_count_ == 0) return;
  run(segments_, segment_count_, destination_);
  const int done = segments_[segment_count_ - 1].end;
  row_count_ -= done;
  std::memmove(rows_, rows_ + done, row_count_ * sizeof(*rows_));
  std::memmove(scales_, scales_ + done, row_count_ * sizeof(*scales_));
  segment_count_ = 0;
}

void RowSummer::make_room() {
  flush();
  if (row_count_ == kWindow) carry();
}

void RowSummer::carry() {
  carried_.resize(2 * format_.width);
  float* piece = carried_.data() + format_.width;
  const Segment segment = {reinterpret_cast<char*>(piece), 0, row_count_, {1}};
  run(&segment, 1, {DType::kFloat32, false, false});
  for (int64_t column = 0; column < format_.width; ++column) carried_[column] += piece[column];
  row_count_ = 0;
}

void RowSummer::finish_long_segment(char* destination, float divisor) {
  carry();
  for (int64_t column = 0; column < format_.width; ++column) carried_[column] /= divisor;
  kernels_.store(carried_.data(), format_.width, destination, destination_.dtype);
  carried_.clear();
}

}  // namespace dense_emb::cpu
