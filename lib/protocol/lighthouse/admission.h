#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/protocol/common/events.h"
#include "lib/protocol/lighthouse/epoch.h"
#include "lib/protocol/lighthouse/leader_context.h"
#include "lib/protocol/lighthouse/link_survey.h"
#include "lib/protocol/lighthouse/membership.h"
#include "lib/protocol/lighthouse/retries.h"
#include "lib/protocol/lighthouse/roster.h"

namespace lightship::protocol {

// Who may be in a job's quorum, and when the job may try again. It holds each failure against the
// replica that caused it, and gives up on a replica or on the job when failures do not end.
class Admission {
 public:
  // Says that a replica is kept out of the quorum for a while.
  struct Hold {
    std::string replica;
    std::string text;
  };

  // The arguments must outlive this.
  Admission(const v1::JobRecord& record, Roster& roster, const LeaderContext& leader)
      : record_(record), roster_(roster), leader_(leader), retries_(record) {}

  // The course of the job.

  void OnLoaded(const Membership& members);
  // A process has come with a new name that was made up. It may be the restart of one that failed.
  void OnGeneratedName(Replica& replica, const std::string& node);
  // A process that starts after its name's hold is over gets a try, whatever the last one did.
  void OnNewProcess(Replica& replica) const;
  void OnStart(const Membership& members, bool new_lineage);
  void OnCommit(const Membership& members, bool passed_regular_audit);
  // Makes `end` fatal if the user has set max_retries, and that many aborts have come in a row.
  void OnEnd(const Membership& members, EpochEnd& end);
  // A member has been lost, which explains the aborts so far.
  void OnLoss(const Membership& members);
  // The run has finished or failed, and the next owes it nothing.
  void OnClose();

  // Blame.

  void OnSurvey(const LinkSurvey::Result& result);
  // The latest ending has yet to be passed to Judge.
  bool judgement_due() const { return unjudged_.has_value(); }
  // That ending was for a link that broke or stalled.
  bool doubts_links() const {
    return unjudged_ && unjudged_->end.cause.kind() == v1::Cause::KIND_LINK;
  }
  // Holds the latest ending against those at fault, once the survivors have all asked to go on. An
  // error means that the job has failed.
  absl::Status Judge(const Membership& members);
  std::vector<Hold> TakeHolds() { return std::exchange(holds_, {}); }

  // Sends a replica away for good. Its ranks are told when they next ask for something.
  static void Dismiss(Replica& replica, v1::Dismissal dismissal);

  // The quorum has room for a replica that is waiting, and whose links are known to work.
  bool CanGrow() const;
  bool HasRoomFor(const Replica& replica) const;
  // The replica asks to join, there is room for it, and nothing but its links can keep it out.
  bool IsNewcomer(const Replica& replica) const;

  const Retries& retries() const { return retries_; }
  uint32_t aborts_in_a_row() const { return retries_.aborts(); }

 private:
  struct Case {
    EpochEnd end;
    bool surveyed_again = false;
    bool links_failed = false;
    std::vector<std::string> culprits;  // Those that a survey has found to be at fault.
  };

  void ChargeLosses(const Membership& members);
  void ChargeDiverged(const Membership& members, const EpochEnd& end);
  void Strike(const Membership& members, const std::vector<Replica*>& suspects, bool certain,
              const v1::Cause& cause);
  void Charge(Replica& replica, Reputation::Failure failure, const std::string& what,
              const std::string& detail, Duration longest_stall = Duration::max());
  void GiveUpOn(Replica& replica, const std::string& detail) const;

  const v1::JobRecord& record_;
  Roster& roster_;
  const LeaderContext& leader_;
  Retries retries_;
  std::optional<Case> unjudged_;
  std::vector<Hold> holds_;
  std::map<std::string, Duration> charged_;  // Since the last commit, each with its stall so far.

  bool epoch_has_committed_ = false;  // While this leader has been running it.
  Time progress_at_;                  // The last commit, or shortly before the epoch began.
  Duration step_time_{};              // Of the last step that went as it should.
};

}  // namespace lightship::protocol
