// Groups each bucket's ids by row, and hands the groups on while they are in the cache, whatever
// the destination of their sums.
#pragma once

#include "cpu/backward/id_buckets.h"
#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {

// A bucket's ids, with a group for each row. Group g has terms [ends[g - 1], ends[g]), in the order
// of their positions. For a dense or a sparse gradient the groups are in the order of their rows.
struct RowGroups {
  uint32_t* rows;  // and then spare entries
  const int32_t* ends;
  const int32_t* payloads;
  int32_t count;
  int32_t singles;  // this many groups, from the first, are known to have one term each
  const float* slot_sums = nullptr;  // if so, these are the terms, and there are no payloads
  float* piece_sums = nullptr;  // if so, the pieces of long rows are summed beforehand, into here

  int32_t begin_of(int32_t group) const { return group > 0 ? ends[group - 1] : 0; }
};

// Some neighbouring groups of one bucket.
struct RowTask {
  int64_t number;  // by bucket, and the same at any thread count
  int64_t bucket;
  int32_t table;
  RowGroups groups;
  int32_t first_group;
  int32_t end_group;
  // For a dense gradient, a bucket's tasks share its rows out, and these are this task's.
  uint32_t first_row;
  uint32_t end_row;
  float* buffer;  // for sums; no other running task has it
};

// Takes all its memory when it is made, so nothing fails once rows are being written.
class RowTasks {
 public:
  RowTasks(const Lookup& lookup, const int32_t* offsets, Use use, Context& context);

  const std::vector<Bucket>& buckets() const { return ids_.buckets(); }
  // A bucket's tasks have the numbers from this one to the next bucket's.
  int64_t first_task(int64_t bucket) const { return first_tasks_[bucket]; }

  // For each bucket. Needs Use::kSparse.
  std::vector<int32_t> count_rows();

  void run(FunctionRef<void(const RowTask& task)> body);

  // Goes through a task's groups in order. Most go to `sum_window`, which is to sum them. A row
  // with MAX, or with more terms than a window holds, is summed into the task's buffer for
  // `take_row`.
  void sum_rows(const RowTask& task, FunctionRef<void(const RowWindow& window)> sum_window,
                FunctionRef<void(const uint32_t* row)> take_row) const;

 private:
  int64_t parts_of(int64_t bucket) const { return first_task(bucket + 1) - first_task(bucket); }
  void choose_leaders(int64_t cost);
  void allocate_scratch();
  void for_buckets(FunctionRef<void(int64_t bucket, int64_t leader)> body);
  void for_crowded_tasks(FunctionRef<void(const RowTask& task)> body);
  GroupingArrays arrays_of(int64_t leader) const;
  RowGroups group(const Bucket& bucket, GroupingArrays arrays, float* buffer) const;
  bool fits_in_slots(int32_t table, const int32_t* uses, int32_t slots) const;
  void sum_in_slots(int32_t table, const GroupingArrays& arrays, int32_t ids, int32_t slots,
                    float* sums) const;
  int64_t ids_per_task(const Bucket& bucket) const;
  RowTask make_task(int64_t bucket, const RowGroups& groups, int64_t part, float* buffer) const;
  RowFormat format_of_terms(int32_t table) const;
  void list_terms(int32_t table, const int32_t* payloads, int32_t count, int32_t left,
                  RowWindow& window) const;
  void fill_window(const RowTask& task, int32_t begin, int32_t end, RowWindow& window) const;
  void sum_piece(const RowTask& task, int32_t group, int32_t begin, RowWindow& window,
                 float* sums) const;
  void sum_pieces(const RowTask& task) const;
  void sum_long_row(const RowTask& task, int32_t group, RowWindow& window) const;
  void sum_row_with_max(const RowTask& task, int32_t group, RowFormat format) const;

  const Lookup& lookup_;
  const Use use_;
  Context& context_;
  const IdBuckets ids_;
  std::vector<int64_t> first_tasks_;
  int64_t threads_ = 1;
  // The buckets with the most ids, most first. Each has arrays of just its own size. After one for
  // each crowded bucket, which threads share, comes one for each thread, which fits all the rest.
  std::vector<int64_t> leaders_;
  std::vector<int64_t> first_entries_;
  std::vector<RowGroups> crowded_;
  std::vector<float*> piece_sums_;  // for each crowded bucket; or null
  TaskClaims claims_;
  GroupingArrays arrays_ = {};
  float* buffers_ = nullptr;
  int64_t buffer_floats_ = 0;
};

}  // namespace dense_emb::cpu
