#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/protocol/common/effects.h"
#include "lightship/v1/status.pb.h"
#include "server/monitor/event_history.h"
#include "server/monitor/exposition.h"
#include "server/monitor/series.h"

namespace lightship::monitor {

// What a lighthouse has seen of one job, and how much training time its failures cost. It has no
// clock or thread.
//
// A pause is a gap between two commits in which the quorum changed, a replica was healed or the
// leader was replaced. Its cost is its length less a typical step. The wait for a slow replica,
// and the time since the last commit of a job that is stalled or has failed, are lost too.
class JobHistory {
 public:
  using Role = v1::ReplicaStatus::Role;

  static constexpr size_t kMostSpans = 128;
  // A replica has this role from `from` until its next span begins.
  struct RoleSpan {
    Time from;
    Role role;
  };

  struct Totals {
    uint64_t commits = 0;
    uint64_t losses = 0;
    uint64_t heals = 0;
    uint64_t heal_bytes = 0;
    uint64_t rollbacks = 0;
    // By cause. Every cause starts at 0, so that Prometheus sees its first occurrence as an
    // increase.
    std::map<std::string, uint64_t> aborts;
    std::map<std::string, Duration> lost;
    Histogram step_times;
  };

  // The latest value that the trainers have recorded under one name.
  struct Recorded {
    double value = 0;
    uint64_t commit = 0;  // Counted as in Totals::commits.
  };

  // It writes costs into `events`, which must outlive it.
  JobHistory(EventHistory& events, Time now);
  ~JobHistory() { SettleAll(); }
  JobHistory(const JobHistory&) = delete;

  void OnCommit(const protocol::Event& commit, Time at);
  // `entry` is the event's record in `events`. For kInherited, `event.elapsed` is how long the job
  // may have been without a leader.
  void OnEvent(const protocol::Event& event, v1::Event& entry, Time at);
  void OnStatus(protocol::JobStatus status, Time at);

  // False until the first OnStatus.
  bool described() const { return described_; }
  v1::JobStatus Status(bool with_replicas) const;

  const protocol::JobStatus& latest() const { return status_; }
  const Totals& totals() const { return totals_; }
  // By name. If there are too many, those that have not been recorded for longest give way.
  const std::map<std::string, Recorded>& recorded() const { return recorded_; }
  const Series& series() const { return series_; }
  const std::map<std::string, std::deque<RoleSpan>>& role_spans() const { return role_spans_; }

 private:
  struct Commit {
    Time at;
    uint64_t epoch = 0;
    uint64_t step = 0;
    bool seen = true;  // False if an earlier leader made the commit, and `at` is an estimate.
  };

  // An event whose cost or byte count is not final yet.
  struct PendingEvent {
    uint64_t id = 0;
    Time at;
    uint64_t until_epoch = 0;  // A commit in this epoch or a later one ends its pause.
    Duration cost{};
    int commits = 0;
    bool costing = true;
    bool counting_bytes = false;
  };

  Duration AccountForGap(const protocol::Event& commit, Time at);
  void BlamePause(const std::string& cause);
  void EndPause(Duration cost);
  void CountAbort();
  void CountBytes(PendingEvent& pending, v1::Event& entry);
  void RaiseBytes(v1::Heal& heal, uint64_t bytes);
  void Publish(Duration unfinished);
  void SettleAll();
  void SetRole(const std::string& replica, Role role, Time from);
  Duration TypicalStep() const;
  Duration Idle() const;
  Duration LostSinceCommit() const;
  void DescribeSlow(v1::JobStatus& status) const;
  bool Overdue(Duration gap) const;
  v1::JobStatus::State State() const;

  EventHistory& events_;
  Time first_seen_;
  bool described_ = false;
  protocol::JobStatus status_;
  Time status_at_;

  std::optional<Commit> last_;
  std::deque<Duration> steady_gaps_;
  std::string pause_cause_;  // The cause of the pause under way, or empty.
  Duration observed_{};      // The sum of all gaps between commits.
  std::vector<PendingEvent> pending_;
  // A replica's death breaks its peers' links, and their votes often arrive before the death is
  // noticed. So an abort for a broken link is counted only once it is known whether its epoch lost
  // a replica.
  uint64_t uncounted_abort_ = 0;  // The abort's event id, or 0.
  bool replica_lost_ = false;

  Totals totals_;
  std::map<std::string, Recorded> recorded_;
  Series series_;
  std::map<std::string, std::deque<RoleSpan>> role_spans_;
};

v1::ReplicaStatus::Role RoleOf(const protocol::ReplicaStatus& replica);

}  // namespace lightship::monitor
