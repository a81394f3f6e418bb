#pragma once

#include "core/backend.h"

namespace dense_emb::cpu {

// Every call returns the first fault that it meets. Each function has a file of its own.
class CpuBackend final : public Backend {
 public:
  Fault pool(const Lookup& lookup, bool record_faults, Context& context) override;
  Fault table_gradient(const Lookup& lookup, const GradientDestination& destination,
                       Context& context) override;
  Fault sample_weight_gradient(const Lookup& lookup, const FloatArray& result,
                               Context& context) override;
  void row_checksums(const RowChecksums& job, Context& context) override;
  Fault route_ids(const Routing& routing, Context& context) override;
  Fault find_ids(const IdSearch& search, Context& context) override;
  void insert_ids(const IdInsertion& insertion, Context& context) override;
  void draw_rows(const RowDrawing& drawing, Context& context) override;
};

}  // namespace dense_emb::cpu
