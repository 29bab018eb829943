#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lib/protocol/common/effects.h"
#include "lightship/v1/status.pb.h"
#include "server/monitor/event_history.h"
#include "server/monitor/exposition.h"
#include "server/monitor/job_history.h"
#include "server/monitor/scope.h"

namespace lightship::monitor {

// A lighthouse's state at one moment.
struct Snapshot {
  uint64_t term = 0;
  std::string leader_address;
  std::string store_error;
  std::vector<protocol::JobStatus> jobs;
  Duration cpu_time{};  // The processor time that taking it cost.
  std::vector<std::string> cordoned_nodes;
};

struct StoreCall {
  bool write = false;
  bool failed = false;
  Duration took{};
};

// Everything that status, events, metrics and the dashboard show, in bounded memory. It has no
// clock or thread, and takes its inputs in the order in which they happened.
class History {
 public:
  // Counters of the lighthouse itself, as opposed to those of a job.
  struct Totals {
    uint64_t snapshots = 0;
    Duration snapshot_cpu_time{};
    uint64_t dropped_inputs = 0;
    Histogram store_read_times;
    Histogram store_write_times;
    uint64_t store_errors = 0;
  };

  // `source` identifies this process, so that a reader can tell its event ids from another
  // lighthouse's.
  explicit History(uint64_t source) : source_(source) {}

  void OnEvent(protocol::Event event, Time at, absl::Time wall);
  // Jobs that are not in the snapshot are forgotten, except for their events. Returns the events
  // whose cost or bytes have become final.
  std::vector<v1::Event> OnSnapshot(Snapshot snapshot, Time at);
  void OnStoreCall(const StoreCall& call);
  void OnDropped(uint64_t inputs) { totals_.dropped_inputs += inputs; }

  // Both give PermissionDenied if the request names a job outside the scope.
  absl::StatusOr<v1::GetStatusResponse> Status(const v1::GetStatusRequest& request,
                                               const Scope& scope) const;
  absl::StatusOr<v1::ListEventsResponse> Events(const v1::ListEventsRequest& request,
                                                const Scope& scope) const;

  // The jobs in `scope` that have been in a snapshot, ordered by id.
  std::vector<const JobHistory*> Jobs(const Scope& scope) const;
  // Null if there is no such job.
  const JobHistory* Find(const protocol::JobId& id) const;

  // The latest snapshot, without its jobs.
  const Snapshot& latest() const { return latest_; }
  const Totals& totals() const { return totals_; }

 private:
  v1::Redirect NotLeader() const;

  uint64_t source_;
  EventHistory events_;
  std::map<protocol::JobId, JobHistory> jobs_;
  Snapshot latest_;
  Time leading_since_;
  Time leaderless_since_;
  Totals totals_;
};

}  // namespace lightship::monitor
