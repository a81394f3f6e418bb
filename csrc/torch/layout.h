// The tables and features of a lookup, checked and turned into descriptors. It holds no tensor, so
// one Layout can serve many calls.
#pragma once

#include "torch/tensors.h"

namespace dense_emb {

// `Layout` in _core/layout.py says what each means.
struct LayoutArguments {
  Sizes table_shapes;
  Sizes feature_tables;
  Sizes feature_modes;
  Sizes feature_padding;
  Sizes batch_sizes;
  Sizes row_shards;
  bool flat;
  bool spare_indices;
};

struct Feature {
  int32_t table;
  int32_t width;
  uint32_t padding;  // kAbsent: none
  Mode mode;
};

struct Layout {
  explicit Layout(LayoutArguments arguments);

  std::vector<Table> tables;  // without addresses and strides
  std::vector<Feature> features;
  Sizes batch_sizes;  // checked by Request, against the offsets
  int64_t total_width = 0;
  int64_t flat_size = 0;
  bool flat;
  bool spare_indices;
  bool uses_max = false;
  bool is_unpooled = false;

 private:
  void describe_tables(const LayoutArguments& arguments);
  void describe_features(const LayoutArguments& arguments);
  void check_unpooled() const;
};

}  // namespace dense_emb
