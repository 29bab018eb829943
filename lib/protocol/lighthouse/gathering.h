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
  // An error means that the job has failed.
  using Decision = std::variant<Wait, Start, absl::Status>;

  // `no_holder_since` is set if the job is already known to have been without a holder.
  explicit Gathering(Time no_holder_since = kNever) : no_holder_since_(no_holder_since) {}

  Decision Decide(const JobView& job);

  // Keeps the reason for a wait. True, once, when that reason has lasted long enough to report.
  bool NoteWait(std::string reason, Time now);
  const std::string& waiting_for() const { return waiting_for_; }

 private:
  Decision DecideWithoutHolder(const JobView& job, std::vector<const Replica*> candidates);

  Time no_holder_since_;
  std::string waiting_for_;
  Time report_wait_at_ = kNever;
};

}  // namespace lightship::protocol
