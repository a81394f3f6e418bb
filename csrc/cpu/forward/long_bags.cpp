#include "cpu/forward/long_bags.h"

#include <algorithm>

#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {
namespace {

constexpr int32_t kWidestInPieces = 8192;  // whose sums take 32 bytes an id

// Pieces are counted in rows that are summed, so only such a bag can be cut without reading it.
bool sums_every_id(const Slice& slice, const Table& table) {
  return slice.mode != Mode::kMax && slice.padding == kAbsent && table.rows > 0 &&
         table.rows == table.id_limit;
}

}  // namespace

LongBags::LongBags(const Lookup& lookup, BagPlan& plan, Context& context) : lookup_(lookup) {
  if (lookup.max_indices || plan.cost <= 2 * kTaskCost) return;
  const int64_t most_cost = std::max(2 * kTaskCost, plan.cost / (2 * context.thread_count()));
  for (BagTask& task : plan.tasks) {
    const Slice& slice = lookup.slices[task.slice];
    const Table& table = lookup.tables[slice.table];
    // A bag that is a task's worth of work ends its task.
    const int32_t begin = plan.offsets[task.end_bag - 1], end = plan.offsets[task.end_bag];
    const int32_t length = end - begin;
    if (length <= kPieceRows || table.width > kWidestInPieces || !sums_every_id(slice, table) ||
        length * cost_of_an_id(lookup, slice.table) <= most_cost) {
      continue;
    }
    float* sums = context.workspace<float>(ceil_div(length, kPieceRows) * table.width);
    bags_.push_back({task.slice, --task.end_bag, length, sums});
    for (int64_t first = begin; first < end; first += kPieceRows, sums += table.width) {
      const int32_t last = std::min<int64_t>(first + kPieceRows, end);
      pieces_.push_back({task.slice, {static_cast<int32_t>(first), last}, sums});
    }
  }
}

void LongBags::join() const {
  for (const auto& [number, bag, length, sums] : bags_) {
    const Slice& slice = lookup_.slices[number];
    const int64_t width = lookup_.tables[slice.table].width;
    for (int64_t piece = 1; piece < ceil_div(length, kPieceRows); ++piece) {
      for (int64_t column = 0; column < width; ++column)
        sums[column] += sums[piece * width + column];
    }
    const float divisor = slice.mode == Mode::kMean ? length : 1;
    for (int64_t column = 0; column < width; ++column) sums[column] /= divisor;
    row_kernels().store(sums, width, slice.pooled_row(bag), lookup_.pooled_dtype);
  }
}

}  // namespace dense_emb::cpu
