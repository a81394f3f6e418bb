// The operators, each in a file of its name: check, allocate, describe, and call a back end.
// registration.cpp connects them to torch's dispatcher.
#pragma once

#include <memory>

#include "core/backend.h"
#include "torch/request.h"

namespace dense_emb {

struct FaultOptions {
  bool report;                // false: neither record a fault on a GPU, nor raise an earlier one
  std::string feature_names;  // for messages: a name a line, or empty
};

struct Pooled {
  Tensor output;
  std::optional<Tensor> max_indices;  // if a feature has mode MAX
};

Pooled pool(const Layout& layout, const Inputs& inputs, const Tensors& weights,
            ScalarType output_dtype, const FaultOptions& faults,
            Encoding encoding = Encoding::kPlain);

struct TableGradientArguments {
  Tensor output_gradient;
  std::optional<Tensor> max_indices;
  std::optional<Sizes> wanted;  // which weights get a gradient, in order; by default all
  ScalarType dtype;
};

struct SparseGradients {
  Tensors rows;
  Tensors values;
};

Tensors table_gradient(const Layout& layout, const Inputs& inputs,
                       const TableGradientArguments& arguments);
SparseGradients sparse_table_gradient(const Layout& layout, const Inputs& inputs,
                                      const TableGradientArguments& arguments);

// Has the shape of the indices.
Tensor sample_weight_gradient(const Layout& layout, const Inputs& inputs,
                              const Tensor& output_gradient, const Tensors& weights,
                              ScalarType dtype);

// The backwards of one or more lookups, with their batches end to end. A source with spare indices
// is followed by one more bag, which holds those, unless it is the last source.
struct GradientSources {
  Inputs inputs;
  std::optional<Tensor> max_indices;  // those of every source, end to end, if any has mode MAX
  std::vector<std::shared_ptr<const Layout>> layouts;
  Tensors output_gradients;
  Sizes tables;  // for each table of each layout: its place in `weights`, or -1
};

// `TableUpdate` and `UpdateOptions` in _ops/rules.py say what each means.
struct TableUpdates {
  static constexpr size_t kOptions = 8;  // the fields of UpdateOptions, with two for the betas
  static constexpr size_t kSettings = 6;

  Rule rule;
  Tensors weights;
  Tensors state;  // table after table
  Tensors steps;
  std::vector<double> options;  // kOptions for each group of tables
  // For each table: its group, seed, first_row and first_column; then the places of its `lr` and
  // its `gradient_scale` in `scalars`, or -1.
  Sizes settings;
  Tensors scalars;
};

enum class Writes {
  kNow,
  kLater,           // in this thread's next `finish_queued_updates`
  kByPortablePath,  // only checks shapes, dtypes and devices, of any device and of float64 too
};

void update_tables(const GradientSources& sources, const TableUpdates& updates, Writes writes);

// A step has a call for each dtype and device. None of them writes until all have been checked and
// have their workspace, so that a step that fails changes nothing. Without `write`, it drops them.
void finish_queued_updates(bool write);

// One float64 for each of `weights`, whose values are not read.
Tensor gradient_norms(const GradientSources& sources, const Tensors& weights, double order);

}  // namespace dense_emb
