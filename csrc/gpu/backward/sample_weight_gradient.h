#pragma once

#include "core/backend.h"

namespace dense_emb::gpu {

void launch_sample_weight_gradient(const Lookup& lookup, const FloatArray& result,
                                   Context& context);

}  // namespace dense_emb::gpu
