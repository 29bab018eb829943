#include "server/monitor/job_history.h"

#include <algorithm>
#include <utility>

#include "lib/base/text.h"
#include "lib/protocol/common/event_proto.h"
#include "lib/protocol/common/limits.h"
#include "server/monitor/short_names.h"

namespace lightship::monitor {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// How many undisturbed gaps between commits give the typical step: enough for a steady median, and
// few enough to follow a change of pace.
constexpr size_t kSteadyGaps = 31;
// Ranks report the bytes of a heal within a tick and a heartbeat of its end.
constexpr Duration kByteCountLag = milliseconds(500);
// An event that is followed by this much undisturbed training has cost nothing.
constexpr int kQuietCommits = 3;
constexpr Duration kQuietTime = seconds(2);

constexpr const char* kMembership = "membership";
constexpr const char* kFailover = "failover";
constexpr const char* kRollback = "rollback";
constexpr const char* kSlow = "slow";

void DescribeHeal(const protocol::HealStatus& heal, v1::HealStatus& out) {
  out.set_bytes(heal.bytes);
  out.set_done_bytes(heal.done);
  out.set_total_bytes(heal.total);
  if (heal.total > 0) out.set_share_done(heal.share_done());
  out.set_seconds(InSeconds(heal.elapsed));
  out.set_bytes_per_second(heal.bytes_per_second);
  if (heal.left) out.set_seconds_left(InSeconds(*heal.left));
}

bool IsHotSpare(const protocol::ReplicaStatus& replica) {
  return replica.role == protocol::ReplicaStatus::Role::kHotSpare && !replica.left;
}

bool IsRolling(const protocol::ReplicaStatus& replica) {
  return replica.rolling && RoleOf(replica) == v1::ReplicaStatus::ROLE_HEALING;
}

}  // namespace

v1::ReplicaStatus::Role RoleOf(const protocol::ReplicaStatus& replica) {
  using Core = protocol::ReplicaStatus::Role;
  if (replica.left) return v1::ReplicaStatus::ROLE_LEFT;
  if (replica.role == Core::kHeldBack) return v1::ReplicaStatus::ROLE_HELD_BACK;
  if (replica.dropped) return v1::ReplicaStatus::ROLE_LOST;
  if (replica.spare || replica.role == Core::kHotSpare) return v1::ReplicaStatus::ROLE_SPARE;
  if (replica.blocked || replica.role == Core::kWaiting) return v1::ReplicaStatus::ROLE_WAITING;
  if (replica.role == Core::kContributing) return v1::ReplicaStatus::ROLE_CONTRIBUTING;
  if (replica.role == Core::kHealing) return v1::ReplicaStatus::ROLE_HEALING;
  return v1::ReplicaStatus::ROLE_STARTING;
}

JobHistory::JobHistory(EventHistory& events, Time now)
    : events_(events), first_seen_(now), status_at_(now) {
  for (int kind = v1::Cause::KIND_LOST; kind <= v1::Cause::Kind_MAX; ++kind) {
    const std::string cause = ShortName(static_cast<v1::Cause::Kind>(kind));
    totals_.aborts[cause] = 0;
    totals_.lost[cause] = {};
  }
  for (const char* cause : {kMembership, kFailover, kRollback, kSlow}) totals_.lost[cause] = {};
}

void JobHistory::OnCommit(const protocol::Event& commit, Time at) {
  ++totals_.commits;
  const Duration step_time = last_ && last_->seen ? at - last_->at : Duration();
  if (step_time > Duration()) totals_.step_times.Observe(step_time);
  series_.OnCommit(at, step_time, commit.metrics);
  for (const auto& [name, value] : commit.metrics) recorded_[name] = {value, totals_.commits};
  while (std::ssize(recorded_) > protocol::kMaxMetrics) {
    recorded_.erase(
        std::ranges::min_element(recorded_, {}, [](auto& each) { return each.second.commit; }));
  }

  const Duration cost = last_ ? AccountForGap(commit, at) : Duration();
  last_ = Commit{at, commit.epoch, commit.step};
  pause_cause_.clear();
  replica_lost_ = false;
  for (PendingEvent& pending : pending_) {
    if (!pending.costing) continue;
    pending.cost += cost;
    const bool quiet = ++pending.commits >= kQuietCommits && at - pending.at >= kQuietTime;
    pending.costing = commit.epoch < pending.until_epoch && !quiet;
  }
  Publish({});
}

// Accounts for the gap since the last commit, and returns its cost if it was a pause.
Duration JobHistory::AccountForGap(const protocol::Event& commit, Time at) {
  const Duration gap = at - last_->at;
  observed_ += gap;
  if (commit.epoch != last_->epoch) BlamePause(kMembership);
  if (!pause_cause_.empty()) {
    const Duration cost = std::max(gap - TypicalStep(), Duration());
    totals_.lost[pause_cause_] += cost;
    return cost;
  }
  const bool overdue = !steady_gaps_.empty() && Overdue(gap);
  totals_.lost[kSlow] +=
      std::clamp(status_.wait_for_slow, overdue ? gap - TypicalStep() : Duration(), gap);
  if (steady_gaps_.size() == kSteadyGaps) steady_gaps_.pop_front();
  steady_gaps_.push_back(gap);
  return {};
}

// Sets the cause of the pause under way. The first cause stands, except that any other replaces a
// mere change of membership.
void JobHistory::BlamePause(const std::string& cause) {
  if (pause_cause_.empty() || pause_cause_ == kMembership) pause_cause_ = cause;
}

// Makes the pending events' costs final, when no commit will.
void JobHistory::EndPause(Duration cost) {
  for (PendingEvent& pending : pending_) {
    if (std::exchange(pending.costing, false)) pending.cost += cost;
  }
  Publish({});
}

void JobHistory::CountAbort() {
  if (uncounted_abort_ == 0) return;
  const std::string cause = ShortName(replica_lost_ ? v1::Cause::KIND_LOST : v1::Cause::KIND_LINK);
  if (v1::Event* entry = events_.Find(std::exchange(uncounted_abort_, 0))) entry->set_cause(cause);
  ++totals_.aborts[cause];
  BlamePause(cause);
}

void JobHistory::OnEvent(const protocol::Event& event, v1::Event& entry, Time at) {
  using Kind = protocol::Event::Kind;
  PendingEvent pending{.id = entry.id(), .at = at, .until_epoch = event.epoch + 1};
  switch (event.kind) {
    case Kind::kAborted:
      series_.OnAbort(at);
      if (event.cause == v1::Cause::KIND_LINK) {
        uncounted_abort_ = entry.id();
        if (replica_lost_) CountAbort();
      } else {
        ++totals_.aborts[entry.cause()];
        BlamePause(entry.cause());
      }
      break;
    case Kind::kLost:
      ++totals_.losses;
      replica_lost_ = true;
      CountAbort();
      SetRole(event.replica, v1::ReplicaStatus::ROLE_LOST, at);
      break;
    case Kind::kHealed:
      ++totals_.heals;
      totals_.heal_bytes += event.bytes;
      pending.counting_bytes = true;
      BlamePause(kMembership);
      // Most heals begin and end between two snapshots, which would never show the role.
      SetRole(event.replica, v1::ReplicaStatus::ROLE_HEALING, at - event.elapsed);
      SetRole(event.replica,
              event.as_spare ? v1::ReplicaStatus::ROLE_SPARE : v1::ReplicaStatus::ROLE_CONTRIBUTING,
              at);
      break;
    case Kind::kRolledBack:
      ++totals_.rollbacks;
      pending.until_epoch = event.epoch;
      if (last_ && last_->step > event.step) {
        // Charge for the steps that have to be done again, but never more than the time observed.
        const auto steps = static_cast<double>(last_->step - event.step);
        const double share = InSeconds(TypicalStep()) * steps / InSeconds(observed_ + Duration(1));
        pending.cost = std::chrono::duration_cast<Duration>(observed_ * std::min(share, 1.0));
        totals_.lost[kRollback] += pending.cost;
        last_->step = event.step;
      }
      break;
    case Kind::kInherited:
      last_ = Commit{at - event.elapsed, event.epoch, event.step, /*seen=*/false};
      BlamePause(kFailover);
      pending.until_epoch = event.epoch;
      break;
    case Kind::kFormed:
      CountAbort();
      replica_lost_ = false;
      pending.until_epoch = event.epoch;
      break;
    case Kind::kFinished:
      CountAbort();
      EndPause({});
      last_.reset();
      first_seen_ = at;
      return;
    case Kind::kFailed:
      // The last commit is kept, so that a run that follows is charged for the time without one.
      CountAbort();
      EndPause(last_ ? at - last_->at : Duration());
      return;
    case Kind::kSlow:
    case Kind::kRefused:
    case Kind::kStoreFailed:
    case Kind::kStoreRecovered:
      return;
    default:
      break;
  }
  // Before the first commit there is no training to lose.
  pending.costing = last_.has_value();
  if (!pending.costing && !pending.counting_bytes) return;
  entry.set_pending(true);
  if (pending.costing) entry.set_cost_seconds(InSeconds(pending.cost));
  pending_.push_back(pending);
}

void JobHistory::OnStatus(protocol::JobStatus status, Time at) {
  described_ = true;
  status_ = std::move(status);
  status_at_ = at;
  for (const protocol::ReplicaStatus& replica : status_.replicas) {
    SetRole(replica.name, RoleOf(replica), at);
  }
  if (role_spans_.size() > status_.replicas.size()) {
    std::erase_if(role_spans_, [&](const auto& row) {
      return !std::ranges::binary_search(status_.replicas, row.first, {},
                                         &protocol::ReplicaStatus::name);
    });
  }
  for (PendingEvent& pending : pending_) {
    v1::Event* entry = pending.counting_bytes ? events_.Find(pending.id) : nullptr;
    if (entry != nullptr) CountBytes(pending, *entry);
  }
  Publish(LostSinceCommit());
}

void JobHistory::CountBytes(PendingEvent& pending, v1::Event& entry) {
  const auto replica = std::ranges::lower_bound(status_.replicas, entry.replica(), {},
                                                &protocol::ReplicaStatus::name);
  if (replica == status_.replicas.end() || replica->name != entry.replica()) {
    pending.counting_bytes = false;
    return;
  }
  RaiseBytes(*entry.mutable_heal(), replica->heal_bytes);
  pending.counting_bytes =
      replica->ranks_alive > 0 && status_at_ - replica->silence < pending.at + kByteCountLag;
}

void JobHistory::RaiseBytes(v1::Heal& heal, uint64_t bytes) {
  if (bytes <= heal.bytes()) return;
  totals_.heal_bytes += bytes - heal.bytes();
  protocol::SetBytes(heal, bytes);
}

// Writes the figures so far into the events. `unfinished` is the cost of the pause under way.
void JobHistory::Publish(Duration unfinished) {
  std::erase_if(pending_, [&](const PendingEvent& pending) {
    v1::Event* entry = events_.Find(pending.id);
    if (entry == nullptr) return true;
    if (entry->has_cost_seconds()) {
      entry->set_cost_seconds(
          InSeconds(pending.cost + (pending.costing ? unfinished : Duration())));
    }
    entry->set_pending(pending.costing || pending.counting_bytes);
    return !entry->pending();
  });
}

void JobHistory::SettleAll() {
  for (const PendingEvent& pending : pending_) {
    if (v1::Event* entry = events_.Find(pending.id)) entry->set_pending(false);
  }
}

void JobHistory::SetRole(const std::string& replica, Role role, Time from) {
  std::deque<RoleSpan>& spans = role_spans_[replica];
  if (!spans.empty()) {
    if (spans.back().role == role) return;
    from = std::max(from, spans.back().from);
  }
  if (spans.size() == kMostSpans) spans.pop_front();
  spans.push_back({from, role});
}

Duration JobHistory::TypicalStep() const {
  if (steady_gaps_.empty()) return {};
  std::vector<Duration> gaps(steady_gaps_.begin(), steady_gaps_.end());
  const auto middle = gaps.begin() + std::ssize(gaps) / 2;
  std::ranges::nth_element(gaps, middle);
  return *middle;
}

Duration JobHistory::Idle() const {
  return std::max(status_at_ - (last_ ? last_->at : first_seen_), Duration());
}

// A stalled job may yet commit the step that it is in. A failed one will not.
Duration JobHistory::LostSinceCommit() const {
  if (status_.failed) return Idle();
  if (State() != v1::JobStatus::STATE_STALLED) return {};
  return std::max(Idle() - TypicalStep(), Duration());
}

bool JobHistory::Overdue(Duration gap) const {
  return gap > seconds(1) && gap > 2 * TypicalStep() + seconds(1);
}

v1::JobStatus::State JobHistory::State() const {
  if (status_.failed) return v1::JobStatus::STATE_FAILED;
  if (!status_.loaded) return v1::JobStatus::STATE_STALLED;
  // A job that lacks a quorum is stalled at once, without waiting for its step to be overdue.
  const bool stuck = std::ranges::any_of(status_.replicas, &protocol::ReplicaStatus::blocked);
  if (!status_.diagnosis.empty() &&
      (Overdue(Idle()) || (stuck && status_.quorum < status_.min_replicas))) {
    return v1::JobStatus::STATE_STALLED;
  }
  if (status_.finished) return v1::JobStatus::STATE_FINISHED;
  return last_ ? v1::JobStatus::STATE_TRAINING : v1::JobStatus::STATE_STARTING;
}

void JobHistory::DescribeSlow(v1::JobStatus& status) const {
  std::vector<const protocol::ReplicaStatus*> slow;
  // The typical step takes a while to follow a replica that has slowed down.
  double step = InSeconds(TypicalStep());
  for (const protocol::ReplicaStatus& replica : status_.replicas) {
    if (replica.slowdown == 0) continue;
    slow.push_back(&replica);
    step = std::max(step, InSeconds(replica.batch_time) * replica.batches);
  }
  std::ranges::stable_sort(slow, std::greater(), &protocol::ReplicaStatus::slowdown);
  for (const protocol::ReplicaStatus* replica : slow) status.add_slow_replicas(replica->name);
  if (step > 0) status.set_slow_cost(InSeconds(status_.wait_for_slow) / step);
}

v1::JobStatus JobHistory::Status(bool with_replicas) const {
  v1::JobStatus status;
  status.set_job(status_.id.job);
  status.set_run_id(status_.id.run_id);
  status.set_state(State());
  const bool stopped = status.state() == v1::JobStatus::STATE_STALLED || status_.failed;
  if (stopped) status.set_cause(base::Printable(status_.diagnosis));
  status.set_step(last_ && last_->at > status_at_ ? last_->step : status_.step);
  status.set_epoch(status_.epoch);
  status.set_quorum(status_.quorum);
  status.set_min_replicas(status_.min_replicas);
  status.set_max_replicas(status_.max_replicas);
  status.set_ranks_per_replica(status_.ranks_per_replica);
  status.set_idle_seconds(InSeconds(Idle()));
  status.set_step_seconds(InSeconds(TypicalStep()));
  status.set_commits(totals_.commits);
  for (const auto& [cause, count] : totals_.aborts) status.set_aborts(status.aborts() + count);

  Duration lost = LostSinceCommit();
  for (const auto& [cause, time] : totals_.lost) lost += time;
  status.set_lost_seconds(InSeconds(lost));
  const double whole = InSeconds(observed_ + (stopped ? Idle() : Duration()));
  const double lost_share = whole > 0 ? status.lost_seconds() / whole : stopped ? 1 : 0;
  status.set_goodput(std::max(1 - lost_share, 0.0));
  DescribeSlow(status);
  for (const protocol::ReplicaStatus& replica : status_.replicas) {
    if (IsHotSpare(replica)) status.set_hot_spares(status.hot_spares() + 1);
    if (IsRolling(replica)) status.set_rolling(status.rolling() + 1);
  }

  status.mutable_metrics()->insert(status_.metrics.begin(), status_.metrics.end());
  if (!with_replicas) return status;
  for (const protocol::ReplicaStatus& replica : status_.replicas) {
    v1::ReplicaStatus& entry = *status.add_replicas();
    entry.set_name(replica.name);
    entry.set_node(replica.node);
    entry.set_role(RoleOf(replica));
    entry.set_step(replica.step);
    entry.set_ranks_alive(replica.ranks_alive);
    entry.set_heartbeat_seconds(InSeconds(replica.silence));
    entry.set_lateness_seconds(InSeconds(replica.lateness));
    entry.set_draining(replica.draining);
    entry.set_cordoned(replica.cordoned);
    entry.set_batches(replica.batches);
    entry.set_batch_seconds(InSeconds(replica.batch_time));
    entry.set_slowdown(replica.slowdown);
    entry.set_hot(IsHotSpare(replica));
    entry.set_rolling(IsRolling(replica));
    if (replica.heal && !replica.left) DescribeHeal(*replica.heal, *entry.mutable_heal());
  }
  return status;
}

}  // namespace lightship::monitor
