#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/ballot.h"
#include "lib/protocol/lighthouse/roster.h"

// Finding the replicas whose state has gone wrong.
namespace lightship::protocol {

struct AuditResult {
  bool audited = false;         // The votes carried hashes.
  bool no_majority = false;     // They differ, and nobody can tell who is right.
  std::set<uint32_t> minority;  // By member index.

  bool passed() const { return !no_majority && minority.empty(); }
};

// Compares the hashes in the yes votes, lane by lane.
AuditResult Audit(const v1::JobRecord& record, const Ballot& ballot);

// From the requests to join that follow a failed audit, such as `"weights" differs between a/0 and
// b/0`. Empty if those that differed are no longer here.
std::string NameDifference(const std::vector<const Replica*>& replicas);

}  // namespace lightship::protocol
