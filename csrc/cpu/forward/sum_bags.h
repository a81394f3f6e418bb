// The forward's fast kernel, which reads and checks each id as it goes.
#pragma once

#include "cpu/forward/quantized_tiling.h"

namespace dense_emb::cpu::DE_INSTRUCTION_SET {

// A prefetch that misses the TLB stalls, and short bags of wide rows leave so many instructions
// between prefetches that the misses do not overlap. So their rows are touched first, in bursts.
constexpr int64_t kMostIdsInShortBag = 4;
constexpr int64_t kBurst = 16;

constexpr int64_t kPrefetchedOutputRows = 8;
constexpr int64_t kPrefetchedIdBytes = 768;

template <class Tiling>
DE_INLINE bool is_one_tile(const Tiling& tiling) {
  int64_t column = 0;
  return !tiling.advance(column);
}

// With kPlain, there are no sample weights, and no row is for padding.
template <bool kPlain, class Tiling, class Id>
__attribute__((noinline)) int32_t sum_bags_as(const Tiling tiling, const Id* const ids,
                                              const BagRun& given) {
  const BagRun run = given;  // a copy that no store can change stays in registers
  const Id* const later_ids = ids + run.prefetch_distance;
  const auto later_row = [&](const char* table, int64_t position) {
    return address(table) + static_cast<uint64_t>(later_ids[position]) * run.row_stride;
  };
  const int64_t first = run.offsets[0], last = run.offsets[run.bags];
  // A narrow row's prefetch costs no more than the branch around it would.
  const bool prefetch_rows = !Tiling::kIsWide || run.prefetch_distance > 0;
  const bool in_bursts = prefetch_rows && last - first <= kMostIdsInShortBag * run.bags;
  int64_t next_burst = in_bursts ? first : INT64_MAX;
  // The hardware prefetcher covers the output only if its rows are close together.
  const bool prefetch_output = run.pooled_stride > 2 * kCacheLine && !run.destination.bypass_cache;
  const int64_t prefetching_bags = prefetch_output ? run.bags - kPrefetchedOutputRows : 0;

  // A narrow row takes fewer instructions than a bag's loop does.
  if (kPlain && !Tiling::kIsWide && run.one_id_each && is_one_tile(tiling)) {
    char* pooled = run.pooled;
    for (int64_t bag = 0; bag < run.bags; ++bag, pooled += run.pooled_stride) {
      if (bag < prefetching_bags) {
        tiling.prefetch_output(pooled + kPrefetchedOutputRows * run.pooled_stride, 0);
      }
      tiling.prefetch_input(later_row(run.table, first + bag), 0);
      const uint64_t id = ids[first + bag];
      auto tile = tiling.new_tile();
      if (DE_UNLIKELY(id >= run.rows)) {
        if (!is_raw_id_without_row(id, given.padding)) return bag;
      } else {
        tiling.add(tile, run.table + id * run.row_stride, 0, 1);
      }
      tiling.store(tile, pooled, 0, run.destination);
    }
    return run.bags;
  }

  for (int64_t bag = 0; bag < run.bags; ++bag) {
    char* const pooled = run.pooled + bag * run.pooled_stride;
    const int64_t begin = run.offsets[bag], end = run.offsets[bag + 1];
    if (DE_UNLIKELY(end - begin > kPieceRows)) return bag;
    if (Tiling::kIsWide && DE_UNLIKELY(begin >= next_burst)) {
      next_burst = begin + kBurst;
      for (int64_t i = begin; i < next_burst && i < last; ++i) prefetch(later_row(run.table, i));
    }
    int64_t column = 0;
    do {
      auto tile = tiling.new_tile();
      if (bag < prefetching_bags) {
        tiling.prefetch_output(pooled + kPrefetchedOutputRows * run.pooled_stride, column);
      }
      const char* const columns = run.table + tiling.bytes_before(column);
      int64_t count = end - begin;
      for (int64_t i = begin; i < end; ++i) {
        if (prefetch_rows) {
          tiling.prefetch_input(later_row(columns, i), column);
          // A late id would hold up every prefetch after it.
          if (Tiling::kPrefetchesIds) prefetch(address(ids + i) + kPrefetchedIdBytes);
        }
        const uint64_t id = ids[i];
        if (DE_UNLIKELY(id >= run.rows)) {
          if (!is_raw_id_without_row(id, given.padding)) return bag;
          --count;
          continue;
        }
        if (!kPlain && id == run.padding) {
          --count;
          continue;
        }
        const float scale = !kPlain && run.sample_weights ? run.sample_weights[i] : 1;
        tiling.add(tile, columns + id * run.row_stride, column, scale);
      }
      if (run.destination.divide) tile.divide(count > 1 ? count : 1);
      tiling.store(tile, pooled, column, run.destination);
    } while (tiling.advance(column));
  }
  return run.bags;
}

// Plain float32 rows need no register but for their totals, so their tiles can be twice as wide.
constexpr int kMaxPlainVectors = 2 * kMaxTileVectors;
using WidestTiling = Tiling<DType::kFloat32, kNativeLanes, kMaxPlainVectors, true>;

template <class Id>
int32_t sum_bags_of(const Id* ids, const BagRun& run, const RowFormat& format) {
  const int64_t first = run.offsets[0], last = run.offsets[run.bags];
  const int early = run.prefetch_distance > 0 ? run.prefetch_distance : kPrefetchDistance;
  for (int64_t i = first; i < first + early && i < last; ++i) {
    const uint64_t id = ids[i];
    if (id < run.rows) prefetch_early_row(run.table + id * run.row_stride, format);
  }
  const bool is_plain = !run.sample_weights && run.padding >= run.rows;
  const auto is_regular = [&](const auto& tiling) {
    return tiling.is_regular(run.table, run.row_stride, run.destination.dtype);
  };
  const bool is_plain_float32 = is_plain && format.encoding == Encoding::kPlain &&
                                format.dtype == DType::kFloat32 &&
                                has_adjacent_columns<DType::kFloat32>(format);
  if (const WidestTiling tiling(format); is_plain_float32 && is_regular(tiling)) {
    return sum_bags_as<true>(tiling, ids, run);
  }
  int32_t summed = -1;
  with_forward_tiling(format, [&](auto tiling) {
    if (is_plain && is_regular(tiling)) {
      summed = sum_bags_as<true>(typename decltype(tiling)::Regular(format), ids, run);
    } else if (!is_plain_float32) {
      summed = sum_bags_as<false>(tiling, ids, run);
    }
  });
  if (summed >= 0) return summed;
  with_tiling_of<DType::kFloat32, kNativeLanes, kMaxPlainVectors>(
      format, [&](auto tiling) { summed = sum_bags_as<true>(tiling, ids, run); });
  return summed;
}

inline int32_t sum_bags(const BagRun& run, RowFormat format) {
  const int32_t summed =
      with_elements(run.ids, [&](auto* ids) { return sum_bags_of(ids, run, format); });
  if (run.destination.bypass_cache) finish_streaming();
  return summed;
}

}  // namespace dense_emb::cpu::DE_INSTRUCTION_SET
