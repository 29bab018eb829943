#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "lib/protocol/lighthouse/audit.h"
#include "lib/protocol/lighthouse/ballot.h"
#include "lib/protocol/lighthouse/membership.h"
#include "lib/protocol/lighthouse/roster.h"

namespace lightship::protocol {

// A decision to end the running epoch. Members are given by their indices.
struct EpochEnd {
  v1::Ending::Kind kind = v1::Ending::KIND_ABORTED;
  v1::Cause cause;
  bool commits_open_round = false;
  std::vector<uint32_t> dropped;   // The next quorum does not wait for these.
  std::vector<uint32_t> blamed;    // These may have caused the abort.
  std::vector<uint32_t> diverged;  // The audit found the state of these to be wrong.
  bool unexplained = false;  // NCCL may have failed, and that tells any rank, not the culprit.
  bool audit_again = false;  // As in v1::Ending.
  bool fatal = false;        // The job fails once the survivors have heard of the ending.
};

// How a member counts as lost if it is dropped by an ending with this cause.
Membership::Loss::Kind DroppedFor(const v1::Cause& cause);

// The epoch that a job is running. It counts the votes of its members, and says what becomes of
// the open round. It stores and sends nothing.
class Epoch {
 public:
  struct Pending {};
  struct Commit {
    // The votes passed an audit that was due anyway, and not one that follows a heal.
    bool passed_regular_audit = false;
  };
  using Decision = std::variant<Pending, Commit, EpochEnd>;

  // Runs the latest epoch in `record`, which must outlive this. `inherited_at` is set if the epoch
  // was already running when this leader loaded the record.
  Epoch(const v1::JobRecord& record, Membership members, std::optional<Time> inherited_at);

  // Takes the latest report of a member's rank. This may open a later round, by rule 6. False if
  // the report shows that the member has left the epoch, which loses it.
  bool Count(RankRef rank);

  // Rule 8: the report proves that the leader before made the change that the record has prepared.
  bool ShowsPreparedChange(const v1::Report& report) const;
  // The open round is the last, by a prepared change.
  bool in_last_round() const { return record_.prepared().commits() == round() + 1; }

  // Rule 5: an inherited epoch decides nothing until all its ranks have reported to this leader.
  bool recovering() const { return recovering_; }
  // True if the last of them has reported since the previous call.
  bool FinishRecovery();
  // While recovering: the ending, once it is time to stop waiting for the ranks that are missing.
  std::optional<EpochEnd> GiveUpRecovery(const Roster& roster, Time now);

  // Rules 1 and 2. `finishing` says that a rank has completed the job. After Commit, the caller
  // either calls Advance or ends the epoch with EndAfterCommit.
  Decision Decide(bool finishing) const;
  void Advance();
  EpochEnd EndAfterCommit() const;

  // Counts the dropped members as lost, and builds the entry for the record.
  v1::PastEpoch End(const EpochEnd& end);

  Membership& members() { return members_; }
  const Membership& members() const { return members_; }
  const Ballot& ballot() const { return ballot_; }
  // The open round, which is also the number of rounds committed.
  uint64_t round() const { return ballot_.round(); }
  const std::optional<Time>& inherited_at() const { return inherited_at_; }

 private:
  uint64_t step() const;
  EpochEnd EndForRefusal(const Ballot::Refusal& refusal) const;
  EpochEnd EndForAudit(const AuditResult& audit) const;

  const v1::JobRecord& record_;
  Membership members_;
  Ballot ballot_;
  std::optional<Time> inherited_at_;
  bool recovering_;
  bool known_to_be_over_ = false;  // A rank has shown that the record is out of date.
  bool secret_wanted_ = false;     // A rank has yet to hear the secret, and this leader lacks it.
  // When all the ranks of some member that is not rolling had reported.
  Time first_whole_report_ = kNever;
};

}  // namespace lightship::protocol
