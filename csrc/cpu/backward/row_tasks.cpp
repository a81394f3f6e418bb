#include "cpu/backward/row_tasks.h"

#include <algorithm>

#include "cpu/common/row_summer.h"

namespace dense_emb::cpu {
namespace {

// Finds what an entry adds to its row. It is a copy, so that it stays in registers.
class Terms {
 public:
  Terms(const Lookup& lookup, const SortedIds& sorted)
      : slices_(lookup.slices.data()),
        sample_weights_(lookup.sample_weights),
        bags_(sorted.bags),
        bag_of_position_(sorted.bag_of_position) {}

  int32_t bag(Entry entry) const {
    return bag_of_position_ ? bag_of_position_[entry.payload] : entry.payload;
  }
  const Slice& slice(int32_t bag) const { return slices_[bags_[bag].slice]; }
  const char* gradient(int32_t bag) const { return slice(bag).pooled_row(bag); }
  float scale(Entry entry, int32_t bag) const {
    return sample_weights_ ? bags_[bag].scale * sample_weights_[entry.payload] : bags_[bag].scale;
  }

 private:
  const Slice* slices_;
  const float* sample_weights_;
  const BagSource* bags_;
  const int32_t* bag_of_position_;
};

// The same for the usual table, which one slice reads with SUM and no sample weights.
struct PlainTerms {
  const Slice slice;

  int32_t bag(Entry entry) const { return entry.payload; }
  const char* gradient(int32_t bag) const { return slice.pooled_row(bag); }
  float scale(Entry, int32_t) const { return 1; }
};

// No branch depends on where a row ends, which cannot be predicted.
template <class AnyTerms>
void fill_window(const AnyTerms terms, const Entry* entries, int count, RowWindow& window) {
  int64_t segment = 0;
  uint32_t row = entries[0].row;
  for (int i = 0; i < count; ++i) {
    const Entry entry = entries[i];
    const int32_t bag = terms.bag(entry);
    window.terms[i] = terms.gradient(bag);
    window.scales[i] = terms.scale(entry, bag);
    segment += entry.row != row;
    window.segments[segment].row = row = entry.row;
    window.segments[segment].end = i + 1;
  }
  window.segment_count = segment + 1;
  std::fill_n(window.terms + count, kPrefetchDistance, window.terms[count - 1]);
}

void sum_long_row(const Terms terms, const Entry* begin, const Entry* end, RowFormat format,
                  float* sums) {
  RowSummer summer(format, {DType::kFloat32, false, false});
  for (const Entry* entry = begin; entry < end; ++entry) {
    const int32_t bag = terms.bag(*entry);
    summer.add(terms.gradient(bag), terms.scale(*entry, bag));
  }
  summer.finish(reinterpret_cast<char*>(sums), 1);
  summer.flush();
}

void sum_row_with_max(const Terms terms, const Entry* begin, const Entry* end, RowFormat format,
                      const int32_t* max_indices, float* sums) {
  const RowKernels& kernels = column_kernels(format.width);
  std::fill_n(sums, format.width, 0.0f);
  for (const Entry* entry = begin; entry < end; ++entry) {
    const int32_t bag = terms.bag(*entry);
    const Slice& slice = terms.slice(bag);
    kernels.add_at_max(slice.pooled_row(bag), format, terms.scale(*entry, bag), entry->payload,
                       slice.mode == Mode::kMax ? max_indices + slice.packed_row(bag) : nullptr,
                       sums);
  }
}

}  // namespace

RowPlan plan_rows(const Lookup& lookup, const SortedIds& sorted, bool dense) {
  std::vector<bool> uses_max(lookup.tables.size());
  std::vector<int> slice_counts(lookup.tables.size());
  std::vector<const Slice*> only_slices(lookup.tables.size());
  for (const Slice& slice : lookup.slices) {
    if (slice.mode == Mode::kMax) uses_max[slice.table] = true;
    only_slices[slice.table] = ++slice_counts[slice.table] == 1 ? &slice : nullptr;
  }
  RowPlan plan;
  for (size_t t = 0; t < lookup.tables.size(); ++t) {
    const Table& table = lookup.tables[t];
    const Entry* begin = sorted.entries + sorted.table_begin[t];
    const Entry* const last = sorted.entries + sorted.table_begin[t + 1];
    const int64_t row_bytes = int64_t{table.width} * size_of(lookup.table_dtype);
    const int64_t entry_cost = row_bytes + kStepCost;
    const int64_t entries_per_task = ceil_div(kTaskCost, entry_cost);
    const int64_t rows_per_task = dense ? ceil_div(kTaskCost, row_bytes) : table.rows;
    plan.cost += (last - begin) * entry_cost;
    plan.dense_bytes += dense ? table.rows * row_bytes : 0;
    for (uint32_t row = 0, end_row; row < table.rows; row = end_row) {
      end_row = static_cast<uint32_t>(std::min<int64_t>(row + rows_per_task, table.rows));
      if (last - begin > entries_per_task) {
        end_row = std::min(end_row, begin[entries_per_task].row + 1);
      }
      const Entry* end = std::partition_point(
          begin, last, [&](const Entry& entry) { return entry.row < end_row; });
      plan.tasks.push_back(
          {static_cast<int32_t>(t), row, end_row, uses_max[t], only_slices[t], begin, end});
      begin = end;
    }
  }
  plan.cost += plan.dense_bytes;
  return plan;
}

void sum_rows(const Lookup& lookup, const SortedIds& sorted, const RowTask& task,
              const std::function<void(RowWindow& window)>& sum_window,
              const std::function<void(uint32_t row, const float* sums)>& take_row) {
  const Terms terms(lookup, sorted);
  const bool is_plain =
      task.only_slice && task.only_slice->mode == Mode::kSum && !sorted.bag_of_position;
  RowWindow window;
  window.format = {lookup.tables[task.table].width, size_of(lookup.pooled_dtype),
                   lookup.pooled_dtype};
  std::vector<float> sums;
  for (const Entry *begin = task.begin, *end; begin < task.end; begin = end) {
    end = task.uses_max ? begin : task.end;
    if (end - begin > kPieceRows) {
      end = std::partition_point(begin, begin + kPieceRows, [&](const Entry& entry) {
        return entry.row < begin[kPieceRows].row;
      });
    }
    if (end > begin) {
      const int count = static_cast<int>(end - begin);
      if (is_plain) {
        fill_window(PlainTerms{*task.only_slice}, begin, count, window);
      } else {
        fill_window(terms, begin, count, window);
      }
      sum_window(window);
      continue;
    }
    end =
        std::find_if(begin, task.end, [&](const Entry& entry) { return entry.row != begin->row; });
    sums.resize(window.format.width);
    if (task.uses_max) {
      sum_row_with_max(terms, begin, end, window.format, lookup.max_indices, sums.data());
    } else {
      sum_long_row(terms, begin, end, window.format, sums.data());
    }
    take_row(begin->row, sums.data());
  }
}

}  // namespace dense_emb::cpu
