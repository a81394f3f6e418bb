#pragma once

#include "core/backend.h"

namespace dense_emb::gpu {

void launch_row_checksums(const RowChecksums& job, Context& context);

}  // namespace dense_emb::gpu
