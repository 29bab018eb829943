#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/epoch.h"
#include "lib/protocol/lighthouse/leader_context.h"
#include "lib/protocol/lighthouse/membership.h"
#include "lib/protocol/lighthouse/roster.h"

namespace lightship::protocol {

// Who may be in a job's quorum, and when it may try again: blame for aborts, back-off and drains.
class Admission {
 public:
  // A replica that is kept out of the quorum for a while.
  struct Hold {
    const Replica* replica = nullptr;
    Duration length{};
  };

  // The arguments must outlive this.
  Admission(const v1::JobRecord& record, const Roster& roster, const LeaderContext& leader)
      : record_(record), roster_(roster), leader_(leader) {}

  // Counts an ending against the job and the members that it blames. It makes `end` fatal after
  // max_retries aborts in a row, and adds to it a member that is to be held back, which it returns.
  std::optional<Hold> OnEnd(const Membership& members, EpochEnd& end);

  // Starts the count of aborts and of blame afresh, after progress or a death that explains them.
  void ForgiveAborts(const Membership& members);

  static void OnRegularAuditPassed(const Membership& members);

  // Grants the drains that take effect with `ending`, and lists them in it.
  void GrantDrains(const Membership& members, v1::PastEpoch& ending);
  // Grants the drain of a replica that waits or is broken, and so needs no ending. True if it did.
  bool GrantDrainOutsideEpoch(Replica& replica);
  static void Dismiss(Replica& drained);

  // The running epoch should end after its next commit, because a member has been healed or wants
  // to leave.
  bool MembersWantChange(const Membership& members) const;
  // The quorum has room for a replica that is waiting.
  bool CanGrow() const { return HasRoom() && HasNewcomer(); }
  bool HasRoom() const;

  uint32_t aborts_in_a_row() const { return aborts_in_a_row_; }
  // No quorum forms before this time.
  Time retry_at() const { return retry_at_; }

 private:
  Replica* Blame(const Membership& members, const std::vector<uint32_t>& blamed);
  Hold HoldBack(const Membership& members, Replica& replica);
  bool HasNewcomer() const;

  const v1::JobRecord& record_;
  const Roster& roster_;
  const LeaderContext& leader_;
  uint32_t aborts_in_a_row_ = 0;
  Time retry_at_ = Time::min();
};

}  // namespace lightship::protocol
