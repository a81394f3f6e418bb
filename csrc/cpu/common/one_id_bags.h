// The CPU can read the offsets before it starts, so its kernels never see an unpooled slice.
#pragma once

#include "core/backend.h"

namespace dense_emb::cpu {

// The same lookup, with each id of an unpooled slice in a bag of its own. `offsets` are checked.
Lookup with_one_id_bags(const Lookup& lookup, const int32_t* offsets, Context& context);

}  // namespace dense_emb::cpu
