#pragma once

#include <vector>

#include "lib/protocol/lighthouse/epoch.h"
#include "lib/protocol/lighthouse/membership.h"

// Working out which members are at fault. These functions change nothing.
namespace lightship::protocol {

// Whether the other members overrule these when they disagree: they are more, or one of them was
// in the job before any of these.
bool Outvoted(const Membership& members, const std::vector<Replica*>& odd);

struct Suspects {
  std::vector<Replica*> replicas;  // In the order of their indices. Empty if all are alike.
  bool certain = false;            // Otherwise they are only the likeliest, such as a link's ends.
};

// The members that may have caused an abort. No member may have been lost, and all must have asked
// to join the next epoch, since that request says how the step went for each.
Suspects FindSuspects(const v1::Plan& plan, const Membership& members, const EpochEnd& end);

}  // namespace lightship::protocol
