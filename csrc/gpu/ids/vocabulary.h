#pragma once

#include "core/backend.h"

namespace dense_emb::gpu {

void launch_find_ids(const IdSearch& search, Context& context);
void launch_insert_ids(const IdInsertion& insertion, Context& context);
void launch_draw_rows(const RowDrawing& drawing, Context& context);

}  // namespace dense_emb::gpu
