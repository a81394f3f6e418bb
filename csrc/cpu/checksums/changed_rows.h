// Copies the rows that differ. On a GPU, torch's operators do this.
#pragma once

#include "core/backend.h"
#include "core/checksum.h"

namespace dense_emb::cpu {

struct ChangedRows {
  int64_t* numbers;  // rising
  char* values;
  uint64_t* checksums;  // of `values`
};

// `job.differs` has been filled. Returns what the rows add to their table's digest, which is the
// sum of a term for each row's number and checksum.
uint64_t copy_changed_rows(const RowChecksums& job,
                           const std::function<ChangedRows(int64_t count)>& allocate,
                           Context& context);

}  // namespace dense_emb::cpu
