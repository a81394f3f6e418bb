#include "torch/layout.h"

#include "core/message.h"

namespace dense_emb {

Layout::Layout(LayoutArguments arguments)
    : batch_sizes(std::move(arguments.batch_sizes)),
      flat(arguments.flat),
      spare_indices(arguments.spare_indices) {
  describe_tables(arguments);
  describe_features(arguments);
  if (is_unpooled) check_unpooled();
}

void Layout::describe_tables(const LayoutArguments& arguments) {
  const Sizes& shapes = arguments.table_shapes;
  const Sizes& shards = arguments.row_shards;
  require(shapes.size() % 2 == 0 && (shards.empty() || shards.size() == shapes.size()),
          "table_shapes and row_shards need two entries for each table");
  int64_t total_rows = 0;
  tables.reserve(shapes.size() / 2);
  for (size_t i = 0; i < shapes.size(); i += 2) {
    const int64_t rows = shapes[i], width = shapes[i + 1];
    const int64_t first_row = shards.empty() ? 0 : shards[i];
    const int64_t id_limit = shards.empty() ? rows : shards[i + 1];
    require(rows >= 0 && width >= 1 && width <= kMaxIds, "weights[", i / 2, "] has shape [", rows,
            ", ", width, "], but a table's width must be from 1 to 2^31 - 1");
    require(rows <= kMaxRows - total_rows && id_limit <= kMaxRows,
            "weights has too many rows: a call takes at most 2^32 - 2 rows over all its tables");
    require(first_row >= 0 && id_limit >= rows && first_row <= id_limit - rows, "row_shards puts ",
            rows, " rows at row ", first_row, " of a table of ", id_limit);
    total_rows += rows;
    flat_size += rows * width;
    tables.push_back({nullptr, 0, 0, static_cast<int32_t>(width), static_cast<uint32_t>(rows),
                      static_cast<uint32_t>(first_row), static_cast<uint32_t>(id_limit)});
  }
}

void Layout::describe_features(const LayoutArguments& arguments) {
  const size_t count = arguments.feature_tables.size();
  require(count > 0, "feature_table_map is empty, but needs at least one feature");
  require(arguments.feature_modes.size() == count && arguments.feature_padding.size() == count,
          "feature_modes and feature_padding need one entry for each feature");
  features.reserve(count);
  for (size_t f = 0; f < count; ++f) {
    const int64_t number = arguments.feature_tables[f], mode = arguments.feature_modes[f];
    const int64_t padding = arguments.feature_padding[f];
    require(number >= 0 && number < static_cast<int64_t>(tables.size()), "feature ", f,
            " reads table ", number, ", but there are ", tables.size());
    require(mode >= 0 && mode <= static_cast<int>(Mode::kUnpooled), "feature ", f, " has mode ",
            mode);
    const Table& table = tables[number];
    require(padding >= -1 && (padding < table.id_limit || padding == kNoRow), "padding_idx is ",
            padding, ", but the table has ", table.id_limit, " rows");
    if (static_cast<Mode>(mode) == Mode::kMax) {
      require(table.rows == table.id_limit, "mode 'max' cannot read a table sharded by rows");
      uses_max = true;
    }
    is_unpooled |= static_cast<Mode>(mode) == Mode::kUnpooled;
    total_width += table.width;
    features.push_back({static_cast<int32_t>(number), table.width,
                        padding < 0 ? kAbsent : static_cast<uint32_t>(padding),
                        static_cast<Mode>(mode)});
  }
}

void Layout::check_unpooled() const {
  require(!spare_indices, "a lookup without pooling has no spare indices");
  for (const Feature& feature : features) {
    require(feature.mode == Mode::kUnpooled, "either all features are pooled, or none");
    require(feature.width == features[0].width, "the tables have the widths ", features[0].width,
            " and ", feature.width, ", but without pooling they must have one");
  }
}

}  // namespace dense_emb
