#pragma once

namespace dense_emb {

// A step has a call for each dtype and device. None of them writes until all have been checked and
// have their workspace, so that a step that fails changes nothing. Without `write`, it drops them.
void finish_queued_updates(bool write);

}  // namespace dense_emb
