#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/admission.h"
#include "lib/protocol/lighthouse/epoch.h"
#include "lib/protocol/lighthouse/job_log.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {

// The metrics of the last commit for which this leader has them: from the votes, or after a
// failover from a rank or the record.
struct CommitMetrics {
  void AddTo(v1::PastEpoch& past) const {
    if (past.epoch() != epoch || past.commits() != commits) return;
    past.mutable_metrics()->Add(values.begin(), values.end());
  }

  std::vector<v1::Metric> values;
  uint64_t epoch = 0;
  uint64_t commits = 0;  // How many rounds the epoch had committed with that one.
};

// A job for reading only. It is valid until the job next changes its phase.
struct JobView {
  const v1::JobRecord& record() const { return log.record(); }
  const v1::Plan& plan() const { return record().plan(); }
  const v1::Settings& settings() const { return record().settings(); }
  Time now() const { return leader.now; }

  bool running() const { return epoch != nullptr; }
  bool recovering() const { return running() && epoch->recovering(); }
  // How the latest epoch ended, or null.
  const v1::PastEpoch* ending() const { return LatestEnding(record()); }
  // The rounds that the latest epoch has committed, and the steps that the job has.
  uint64_t commits() const {
    if (running()) return epoch->round();
    return ending() != nullptr ? ending()->commits() : 0;
  }
  uint64_t step() const { return StepAfter(plan(), commits()); }
  // Whether `metrics` are those of the latest commit.
  bool metrics_are_current() const {
    return metrics.epoch == plan().epoch() && metrics.commits == commits();
  }
  // Both the leader's lease and the job's record are being written without failure.
  bool store_works() const { return leader.store_healthy && !log.failing(); }

  Event MakeEvent(Event::Kind kind, std::string replica, std::string text) const {
    return {kind, log.id(), std::move(replica), plan().epoch(), step(), std::move(text)};
  }

  const LeaderContext& leader;
  const JobLog& log;
  const Roster& roster;
  const Admission& admission;
  const Membership& members;
  const CommitMetrics& metrics;
  const Epoch* epoch = nullptr;        // Null unless the job is running one.
  const LinkSurvey* survey = nullptr;  // Null unless links are being tested.
  absl::string_view waiting_for;       // Between epochs, why no quorum has formed.
  // When the lighthouse last stopped holding the ranks up, for the store or for a failover.
  Time unblocked_at;
  // Until then, live ranks may still be on their way from the last leader.
  Time all_known_at;
  bool finishing = false;  // A rank has completed the job, and that has not been recorded yet.
};

}  // namespace lightship::protocol
