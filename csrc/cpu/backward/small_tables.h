// A float32 gradient that fits in a core's cache needs no groups: one task zeroes it, and adds each
// id's term in place, with each row as its own slot. A row is one running sum, where a group is
// summed in pieces, so the last bits of a much-used row may differ from those of a sparse gradient.
#pragma once

#include "cpu/common/tasks.h"

namespace dense_emb::cpu {

// Computes the dense gradients of such tables. Returns `lookup`, with no rows left in them.
Lookup scatter_small_tables(const Lookup& lookup, const int32_t* offsets, Context& context);

}  // namespace dense_emb::cpu
