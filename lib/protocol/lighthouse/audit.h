#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/protocol/lighthouse/ballot.h"
#include "lib/protocol/lighthouse/membership.h"

// Finding the replicas whose state has gone wrong.
namespace lightship::protocol {

struct AuditResult {
  bool audited = false;         // The votes carried hashes.
  bool inconclusive = false;    // They differ, but were taken in a way that cannot convict anybody.
  bool no_majority = false;     // They differ, and nobody can tell who is right.
  std::set<uint32_t> minority;  // The members that differ from the majority, by index.

  bool passed() const { return !inconclusive && !no_majority && minority.empty(); }
};

// Compares the hashes in the yes votes, lane by lane. Those that cover all of the frozen state, and
// those that cover a sample, are each compared among themselves. A difference is inconclusive if
// there are both kinds, or if some were taken beside the compute.
AuditResult Audit(const v1::JobRecord& record, const Ballot& ballot);

// Says in one sentence which replicas an audit that failed has found to be wrong.
std::string DescribeAudit(const v1::JobRecord& record, const AuditResult& audit, uint64_t step);

// Names what a failed audit found, from the hashes in the members' requests to join. The text is
// for the end of a sentence, such as `: "weights" differs between a/0 and b/0`. It is empty if the
// replicas that differed are no longer here.
std::string DescribeDivergence(const Membership& members);

// The final error, for a job or for one replica, after an audit that ended an epoch with `cause`.
absl::Status AuditError(const v1::Cause& cause, const Membership& members);

// The audit between steps of the state after one commit. It keeps each rank's hash, so that a
// member that comes late is still compared with those that have stopped waiting and left. Its
// answers decide nothing, so they need not be stored, and any leader can give them.
class StepAudit {
 public:
  StepAudit(uint64_t epoch, uint64_t step) : epoch_(epoch), step_(step) {}

  bool is_for(uint64_t epoch, uint64_t step) const { return epoch == epoch_ && step == step_; }

  // Takes the request of a member's rank.
  void OnRequest(RankRef rank, const v1::AuditRequest& request);

  // The answers for the ranks that wait. There are none while a survivor may still ask. One that
  // has gone on without asking is left out.
  std::vector<Send> TakeAnswers(const v1::JobRecord& record, const Membership& members);

 private:
  uint64_t epoch_;
  uint64_t step_;
  std::map<std::pair<uint32_t, uint32_t>, uint64_t> hashes_;  // By member and lane.
  bool awaited_ = false;
};

}  // namespace lightship::protocol
