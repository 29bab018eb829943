#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "lib/protocol/lighthouse/job_view.h"
#include "lib/protocol/lighthouse/planner.h"

namespace lightship::protocol {

// One wait for a quorum, from the end of an epoch to the start of the next. It says when enough of
// the right replicas have asked to join.
class Gathering {
 public:
  struct Wait {
    std::string reason;
  };
  struct Start {
    Selection selection;
    bool new_lineage = false;
  };
  // The links among these must be tested first. Decide says so until that is done.
  struct Survey {
    std::vector<LinkSurvey::Entrant> entrants;
  };
  // It is time for Admission::Judge, after which Decide can go on.
  struct Judge {};
  // An error means that the job has failed.
  using Decision = std::variant<Wait, Start, Survey, Judge, absl::Status>;

  // `no_holder_since` is set if the job is already known to have been without a holder.
  explicit Gathering(Time no_holder_since = kNever) : no_holder_since_(no_holder_since) {}

  Decision Decide(const JobView& job);

  // Keeps the reason for a wait. True, once, when that reason has lasted long enough to report.
  bool NoteWait(std::string reason, Time now);
  const std::string& waiting_for() const { return waiting_for_; }

  // True once, when no surviving member is left that has yet to ask. Unlike Decide, it is cheap
  // enough to be called for each that does.
  bool LastSurvivorHasAsked(const Membership& members);

 private:
  size_t asked_ = 0;  // The members before this one have asked, or are lost.
  Decision Consider(const JobView& job);
  Decision DecideWithoutHolder(const JobView& job, const std::vector<const Replica*>& candidates);
  std::vector<const Replica*> AwaitedAfterOutage(const JobView& job);

  Time no_holder_since_;
  Time first_holder_at_ = kNever;  // When a quorum could first have formed, but for its size.
  // Holds do not run out during surveys, or two bad replicas could take turns at causing the next.
  Time holds_as_of_ = kNever;
  std::string waiting_for_;
  Time report_wait_at_ = kNever;
};

}  // namespace lightship::protocol
