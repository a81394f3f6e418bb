// Splits each table's ids into buckets, which are ranges of its rows. A bucket is small enough for
// one core's cache, and no other holds its rows, so nothing is ever sorted across buckets.
#pragma once

#include "cpu/common/tasks.h"

namespace dense_emb::cpu {

// The ids that name rows [first_row, end_row) of one table.
struct Bucket {
  int32_t table;
  uint32_t first_row;
  uint32_t end_row;
  int32_t id_count;  // at most: padding and bad ids may still be among them
};

// An id travels with a payload, from which this finds its term: the gradient row and the scale. The
// payload is the id's bag; or its position, if sample weights or MAX need that.
struct Terms {
  struct BagSource {
    int32_t slice;
    float scale;  // MEAN's, or 1
  };

  const Slice* slices;
  const float* sample_weights;
  BagSource* bags;
  int32_t* bag_of_position;  // null if the payloads are bags

  int32_t bag(int32_t payload) const {
    return bag_of_position ? bag_of_position[payload] : payload;
  }
  const Slice& slice(int32_t bag) const { return slices[bags[bag].slice]; }
  float scale(int32_t payload, int32_t bag) const {
    return sample_weights ? bags[bag].scale * sample_weights[payload] : bags[bag].scale;
  }
};

// What the sums are for: the kinds of GradientDestination.
enum class Use { kDense, kSparse, kStep, kNorms };

class IdBuckets {
 public:
  // `read` may write this many entries after the last id.
  static constexpr int kSpareEntries = 8;

  struct TableIds {
    bool uses_max = false;
    // If just one slice reads the table, with SUM and no sample weights. `terms` then knows nothing
    // of its bags: a payload is a bag of this slice, and every scale is 1.
    const Slice* plain_slice = nullptr;
    int32_t id_count = 0;
    int32_t first_slice = 0, end_slice = 0;  // in `slices_by_table_`
    int32_t first_chunk = 0, end_chunk = 0;  // none if its one bucket reads the ids themselves
    int shift = 0;                           // row r is in the table's bucket `r >> shift`
    int32_t bucket_count = 0;
  };

  IdBuckets(const Lookup& lookup, const int32_t* offsets, Use use, Context& context);

  // By table, then by row.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const TableIds& table(int32_t number) const { return tables_[number]; }
  const Terms& terms() const { return terms_; }

  // Lists the bucket's rows and payloads in the order of their positions, and returns their number.
  int32_t read(const Bucket& bucket, uint32_t* rows, int32_t* payloads) const;

 private:
  struct Entry {
    uint32_t row;
    int32_t payload;
  };

  // Some neighbouring ids of one table. They may run on from one of its slices into the next.
  struct Chunk {
    int32_t table;
    int32_t slice;  // in `slices_by_table_`
    int32_t position;
    int32_t id_count;
    int32_t first_entry = 0;
    int64_t first_start = 0;
  };

  int32_t begin_of(int32_t slice) const;
  int32_t end_of(int32_t slice) const;
  void describe_tables();
  void cut_tables(Use use, Context& context);
  void partition(const Chunk& chunk);
  void list_buckets(Use use);
  int32_t read_chunk(const Chunk& chunk, uint32_t* rows, int32_t* payloads) const;
  int32_t read_slice(int32_t slice, int32_t begin, int32_t end, uint32_t* rows,
                     int32_t* payloads) const;

  const Lookup& lookup_;
  const int32_t* const offsets_;
  std::vector<TableIds> tables_;
  std::vector<int32_t> slices_by_table_;
  std::vector<Chunk> chunks_;
  std::vector<Bucket> buckets_;
  Terms terms_ = {};
  Entry* entries_ = nullptr;    // by chunk, then by bucket, then by position
  uint16_t* starts_ = nullptr;  // for each chunk: where each bucket starts in it, and the last ends
};

}  // namespace dense_emb::cpu
