#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lib/protocol/lighthouse/ballot.h"
#include "lib/protocol/lighthouse/membership.h"

// Finding the replicas whose state has gone wrong.
namespace lightship::protocol {

struct AuditResult {
  bool audited = false;         // The votes carried hashes.
  bool no_majority = false;     // They differ, and nobody can tell who is right.
  std::set<uint32_t> minority;  // The members that differ from the majority, by index.

  bool passed() const { return !no_majority && minority.empty(); }
};

// Compares the hashes in the yes votes, lane by lane.
AuditResult Audit(const v1::JobRecord& record, const Ballot& ballot);

// Names what a failed audit found, from the hashes in the members' requests to join. The text is
// for the end of a sentence, such as `: "weights" differs between a/0 and b/0`. It is empty if the
// replicas that differed are no longer here.
std::string DescribeDivergence(const Membership& members);

// The final error, for a job or for one replica, after an audit that ended an epoch with `cause`.
absl::Status AuditError(const v1::Cause& cause, const Membership& members);

}  // namespace lightship::protocol
