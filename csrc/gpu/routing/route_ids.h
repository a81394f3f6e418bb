#pragma once

#include "core/backend.h"

namespace dense_emb::gpu {

void launch_route_ids(const Routing& routing, Context& context);

}  // namespace dense_emb::gpu
