// Shares out the pieces of a bag that would keep one thread busy after the others have finished.
// They are the pieces of kPieceRows ids that one thread would sum, so the bits are the same.
#pragma once

#include "cpu/common/tasks.h"

namespace dense_emb::cpu {

class LongBags {
 public:
  struct Piece {
    int32_t slice;
    int32_t offsets[2];
    float* sums;
  };

  // Takes such bags out of the plan's tasks.
  LongBags(const Lookup& lookup, BagPlan& plan, Context& context);

  const std::vector<Piece>& pieces() const { return pieces_; }

  // Adds up each bag's pieces, once they are summed, and stores the totals.
  void join() const;

 private:
  struct Bag {
    int32_t slice;
    int32_t bag;
    int32_t length;
    float* sums;  // of each piece
  };

  const Lookup& lookup_;
  std::vector<Bag> bags_;
  std::vector<Piece> pieces_;
};

}  // namespace dense_emb::cpu
