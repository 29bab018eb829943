#include "server/monitor/history.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::monitor {
namespace {

// If a job reaches a new leader later than this after the election, its pause is not blamed on the
// failover.
constexpr Duration kLongestReconnection = std::chrono::seconds(30);
constexpr uint32_t kUsualEventLimit = 100;

// Narrows `scope` to the job that a request names, if it names one.
absl::StatusOr<Scope> Narrow(const Scope& scope, const std::string& job) {
  if (job.empty()) return scope;
  if (scope.covers(job)) return Scope{job};
  return absl::PermissionDeniedError(absl::StrCat("the token is for job ",
                                                  base::Quoted(scope.only_job.value_or("")),
                                                  ", and does not show job ", base::Quoted(job)));
}

}  // namespace

void History::OnEvent(protocol::Event event, Time at, absl::Time wall) {
  using Kind = protocol::Event::Kind;
  if (event.kind == Kind::kRecalled) return events_.Recall(event.job, event.encoded);
  if (event.kind == Kind::kLeading) {
    leading_since_ = at;
    leaderless_since_ = at - event.elapsed;
  } else if (event.kind == Kind::kInherited) {
    if (at - leading_since_ < kLongestReconnection) event.elapsed = at - leaderless_since_;
  }
  if (event.job.job.empty()) {
    events_.Add(event, wall);
    return;
  }
  JobHistory& job = jobs_.try_emplace(event.job, events_, at).first->second;
  if (event.kind == Kind::kCommitted) return job.OnCommit(event, at);
  job.OnEvent(event, events_.Add(event, wall), at);
}

std::vector<v1::Event> History::OnSnapshot(Snapshot snapshot, Time at) {
  std::set<protocol::JobId> loaded;
  for (protocol::JobStatus& job : std::exchange(snapshot.jobs, {})) {
    const protocol::JobId& id = *loaded.insert(job.id).first;
    jobs_.try_emplace(id, events_, at).first->second.OnStatus(std::move(job), at);
  }
  std::erase_if(jobs_, [&](const auto& job) { return !loaded.contains(job.first); });
  ++totals_.snapshots;
  totals_.snapshot_cpu_time += snapshot.cpu_time;
  latest_ = std::move(snapshot);
  return events_.Pack();
}

void History::OnStoreCall(const StoreCall& call) {
  (call.write ? totals_.store_write_times : totals_.store_read_times).Observe(call.took);
  if (call.failed) ++totals_.store_errors;
}

absl::StatusOr<v1::GetStatusResponse> History::Status(const v1::GetStatusRequest& request,
                                                      const Scope& scope) const {
  ASSIGN_OR_RETURN(const Scope wanted, Narrow(scope, request.job()));
  v1::GetStatusResponse response;
  response.set_term(latest_.term);
  response.set_store_error(base::Printable(latest_.store_error));
  if (latest_.term == 0) *response.mutable_redirect() = NotLeader();
  for (const std::string& node : latest_.cordoned_nodes) response.add_cordoned_nodes(node);
  const std::vector<const JobHistory*> jobs = Jobs(wanted);
  for (const JobHistory* job : jobs) {
    *response.add_jobs() = job->Status(!request.job().empty() || jobs.size() == 1);
  }
  return response;
}

absl::StatusOr<v1::ListEventsResponse> History::Events(const v1::ListEventsRequest& request,
                                                       const Scope& scope) const {
  ASSIGN_OR_RETURN(const Scope wanted, Narrow(scope, request.job()));
  v1::ListEventsResponse response;
  response.set_source(source_);
  if (latest_.term == 0) *response.mutable_redirect() = NotLeader();
  const uint32_t limit = request.limit() == 0 ? kUsualEventLimit : request.limit();
  const auto shown = [&](const std::string& job, v1::Event::Kind kind) {
    // A refusal that is filed under no job may still name one in its text, so a reader with one
    // job's token does not see it.
    if (job.empty()) return !scope.only_job || kind != v1::Event::KIND_REFUSAL;
    const bool routine = kind == v1::Event::KIND_JOIN || kind == v1::Event::KIND_QUORUM;
    return wanted.covers(job) && !(routine && request.skip_routine());
  };
  *response.mutable_events() = events_.List(request.after_id(), limit, shown);
  return response;
}

std::vector<const JobHistory*> History::Jobs(const Scope& scope) const {
  std::vector<const JobHistory*> jobs;
  for (const auto& [id, job] : jobs_) {
    if (job.described() && scope.covers(id.job)) jobs.push_back(&job);
  }
  return jobs;
}

const JobHistory* History::Find(const protocol::JobId& id) const {
  const auto found = jobs_.find(id);
  return found != jobs_.end() && found->second.described() ? &found->second : nullptr;
}

v1::Redirect History::NotLeader() const {
  v1::Redirect redirect;
  redirect.set_address(base::Printable(latest_.leader_address));
  redirect.set_reason(absl::StrCat("this lighthouse is not the leader",
                                   latest_.store_error.empty() ? "" : ": ",
                                   base::Printable(latest_.store_error)));
  redirect.set_not_leader(true);
  return redirect;
}

}  // namespace lightship::monitor
