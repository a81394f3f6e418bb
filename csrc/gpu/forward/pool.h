// What the forward's two kernels share: the loop over rows, and the store of a finished bag.
#pragma once

#include "gpu/common/bag_walk.h"
#include "gpu/common/reducers.h"

namespace dense_emb::gpu {

// The length of a bag that no range of ids reaches the end of.
constexpr uint32_t kEndless = UINT32_MAX - kInFlight;

struct PoolArguments {
  BagWalk walk;
  const float* sample_weights;
  int32_t* max_indices;
  DType output_dtype;

  // Adds one vector of the rows of a group's `range`, in order. After `rows_left` of them it calls
  // `end_bag()`, which may store and empty the reducer, and returns the length of the next bag.
  // `find_end()` gives the range's end again, which spares a register. The whole warp must call it.
  template <class Loaded, class Reducer, class EndBag, class FindEnd>
  DE_DEVICE void reduce_rows(const BlockJob& job, uint32_t vector, Range range, Reducer& reducer,
                             uint32_t rows_left, const EndBag& end_bag,
                             const FindEnd& find_end) const {
    const StagedRows& staged = shared<StagedRows>();
    do {
      walk.stage_rows(job, range, sample_weights);
      const bool has_columns = vector < job.groups.vectors;
      const RowWindow* window = staged.windows + job.groups.first_thread();
      const RowFlags* next_flags = staged.flags + job.groups.first_thread();
      Loaded loaded[kInFlight] = {};
      // Even an empty range takes one window, in which its bags end.
      DE_NO_UNROLL
      for (uint32_t position = range.begin; has_columns;
           position += kInFlight, ++window, ++next_flags) {
        const Window<const char*> rows = window->rows;
        RowFlags flags = *next_flags;
        const bool is_last = flags.bytes & RowFlags::kLastWindow;
        if (flags.holds_any()) load_rows(job.table, rows, vector, loaded);
        DE_NO_UNROLL
        do {
          const Window<float> weights = window->weights;
          const RowFlags in_bag = flags.of_first(rows_left);
          reducer.count_rows(in_bag.counted());
          DE_UNROLL
          for (int i = 0; i < kInFlight; ++i) {
            if (in_bag.is_held(i)) reducer.add(loaded[i], weights[i], position + i);
          }
          if (rows_left > kInFlight) break;
          flags.bytes ^= in_bag.bytes;
          rows_left += end_bag();
        } while (flags.bytes != 0 || rows_left <= kInFlight);
        rows_left -= kInFlight;
        if (is_last) break;
      }
      range.end = find_end();
      range.begin += smaller<uint32_t>(range.size(), job.groups.size() * kInFlight);
    } while (any_in_warp(range.size() > 0));
  }

  template <bool kUsesMax, int V, class Reducer>
  DE_DEVICE void store_bag(const Slice& slice, int32_t bag, uint32_t vector,
                           Reducer& reducer) const {
    reducer.finish(slice.mode);
    const uint32_t column = vector * V;
    store_values(slice.pooled_row(bag) + uint64_t{column} * size_of(output_dtype), output_dtype,
                 reducer.values);
    if constexpr (kUsesMax) {
      uint32_t indices[V];
      DE_UNROLL
      for (int v = 0; v < V; ++v) indices[v] = reducer.max_index(v);
      store_elements<uint32_t>(
          reinterpret_cast<char*>(max_indices + slice.packed_row(bag) + column), indices);
    }
  }
};

template <class Kernel>
struct WithReducer {
  const Kernel& kernel;

  template <int V, class... Arguments>
  DE_DEVICE void run(const BlockJob& job, const Arguments&... arguments) const {
    if constexpr (Kernel::kUsesMax) {
      if (job.slice.mode == Mode::kMax) return kernel.template pool<V, Max<V>>(job, arguments...);
    }
    kernel.template pool<V, Sum<V>>(job, arguments...);
  }
};

// Calls `kernel.pool<V, Reducer>(job, arguments...)` with the job's vector width and reducer.
template <DType kDType, Encoding kEncoding, class Kernel, class... Arguments>
DE_DEVICE void with_reducer(const Kernel& kernel, const BlockJob& job,
                            const Arguments&... arguments) {
  constexpr int kMost = smaller(kFullRowVector<kDType, kEncoding>, most_columns(Kernel::kUsesMax));
  with_vector_columns<kMost>(job.vector_columns, WithReducer<Kernel>{kernel}, job, arguments...);
}

// Calls `body(dtype, uses_max, encoding)` with compile-time constants.
template <class Body>
void with_table_format(const Lookup& lookup, const Body& body) {
  const auto with_max = [&](auto dtype, auto encoding) {
    lookup.max_indices ? body(dtype, std::true_type(), encoding)
                       : body(dtype, std::false_type(), encoding);
  };
  const std::integral_constant<DType, DType::kFloat32> decoded = {};
  switch (lookup.encoding) {
    case Encoding::kPlain:
      return with_dtype(lookup.table_dtype, [&](auto dtype) {
        with_max(dtype, std::integral_constant<Encoding, Encoding::kPlain>());
      });
    case Encoding::kRowwise8:
      return with_max(decoded, std::integral_constant<Encoding, Encoding::kRowwise8>());
    case Encoding::kRowwise4:
      return with_max(decoded, std::integral_constant<Encoding, Encoding::kRowwise4>());
  }
}

// For unpooled slices: a walk whose bags are the ids. It launches the check of the offsets.
BagWalk plan_id_walk(const Lookup& lookup, FaultRecorder faults, Context& context);

void launch_pool(const Lookup& lookup, FaultRecorder faults, Context& context);
void launch_pool_long_bags(const Lookup& lookup, const PoolArguments& arguments, Context& context);

}  // namespace dense_emb::gpu
