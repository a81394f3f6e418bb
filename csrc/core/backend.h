// The seam between the operators and the kernels.
#pragma once

#include <functional>
#include <variant>

#include "core/fault.h"
#include "core/lookup.h"
#include "core/routing.h"
#include "core/update.h"
#include "core/vocabulary.h"

namespace dense_emb {

struct RowChecksums;

// What a back end borrows from its caller for the length of one call.
class Context {
 public:
  int device = 0;
  void* stream = nullptr;

  // Uninitialised memory. Each region is an allocation of its own, so sanitizers guard each.
  template <class T>
  T* workspace(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // The most CPU threads that `run_on_threads` would use.
  virtual int thread_count() const { return 1; }

  // Runs `work` once on each of at most `threads` CPU threads, and gives each a different number
  // below `threads`, evenly spaced. `work` must not throw.
  virtual void run_on_threads(int64_t threads, const std::function<void(int64_t)>& work) = 0;

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

// Each row goes to its place in the lookup's tables, which are contiguous. The others become zeros.
struct DenseGradient {};

// Only the rows in use are kept: their sorted numbers, and a contiguous row of values for each.
struct SparseGradient {
  struct Memory {
    int64_t* rows;
    char* values;
  };
  // Called once for each table, in order.
  std::function<Memory(int32_t table, int64_t row_count)> allocate;
};

// Each row updates its row of the lookup's tables, which may have any strides, and their state.
struct OptimizerStep {
  Rule rule;
  std::vector<TableUpdate> tables;
  // Called once, when the workspace is in hand and nothing has been written. It may throw.
  std::function<void()> before_writes = [] {};
};

// Only each table's norm is kept. A NaN anywhere in the gradient gives NaN.
struct GradientNorms {
  enum Order : int32_t { kOne, kTwo, kInfinity };

  // Floats within this factor of 1 can be squared and summed. Any others can after they have been
  // multiplied or divided by kRescale.
  static constexpr float kSafeRange = 0x1p40f;
  static constexpr float kRescale = 0x1p90f;

  Order order;
  double* norms;  // one for each table
};

// Where each finished row of a table gradient goes.
using GradientDestination =
    std::variant<DenseGradient, SparseGradient, OptimizerStep, GradientNorms>;

// A back end either returns a fault from the call that meets it, or keeps it for `take_fault`.
class Backend {
 public:
  // Writes the slices' pooled rows, and `max_indices`.
  virtual Fault pool(const Lookup& lookup, bool record_faults, Context& context) = 0;

  // Reads the slices' pooled rows as a gradient, and sums it for each table row. A table with no
  // rows is left out.
  virtual Fault table_gradient(const Lookup& lookup, const GradientDestination& destination,
                               Context& context) = 0;

  // Reads the slices' pooled rows as a gradient, and fills `result`: one number an id.
  virtual Fault sample_weight_gradient(const Lookup& lookup, const FloatArray& result,
                                       Context& context) = 0;

  // Fills `routing.routes`. Bad ids go nowhere, and a GPU records no fault: a lookup's check does.
  virtual Fault route_ids(const Routing& routing, Context& context) = 0;

  virtual void row_checksums(const RowChecksums& job, Context& context) = 0;

  // For dynamic tables. Only Finding::kMark checks the offsets, and a GPU says so in its status.
  virtual Fault find_ids(const IdSearch& search, Context& context) = 0;
  virtual void insert_ids(const IdInsertion& insertion, Context& context) = 0;
  virtual void draw_rows(const RowDrawing& drawing, Context& context) = 0;

  // The fault kept on the context's device, once. With `wait`, queued work finishes first.
  virtual Fault take_fault(bool /*wait*/, Context& /*context*/) { return {}; }
  virtual std::vector<int> devices_that_keep_faults() { return {}; }

  // 0, or a number for the graph that the context's stream is capturing.
  virtual uint64_t current_capture(Context& /*context*/) { return 0; }

 protected:
  ~Backend() = default;
};

}  // namespace dense_emb

// The one symbol that the CUDA, HIP and simulator libraries all export.
extern "C" __attribute__((visibility("default"))) dense_emb::Backend* dense_emb_backend();
