// What onlookers learn of a job. Nothing here bears on a decision.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/job.h"

namespace lightship::protocol {
namespace {

// A job that committed more recently needs no explaining.
constexpr Duration kWorthExplaining = std::chrono::seconds(1);
// Several of the longest heartbeat intervals.
constexpr Duration kSuspiciousSilence = std::chrono::seconds(1);
// Lateness is a moving average over about this many steps.
constexpr int kLatenessSteps = 8;

uint64_t BytesReceived(const Replica& replica) {
  uint64_t bytes = 0;
  for (const RankState& rank : replica.ranks) bytes += rank.heal_bytes;
  return bytes;
}

uint64_t LatestHealBytes(const Replica& replica) {
  return std::max(BytesReceived(replica), replica.bytes_before_heal) - replica.bytes_before_heal;
}

}  // namespace

void Job::NoteHealsBegin() {
  for (Replica* member : members_) {
    const bool healer = *member->member >= record_.plan().holders();
    for (RankState& rank : member->ranks) rank.awaits_state = healer;
    if (healer) member->bytes_before_heal = BytesReceived(*member);
  }
}

void Job::NoteHealProgress(const Seat& seat) {
  RankState& rank = seat.state();
  if (!rank.awaits_state) return;
  const v1::Position& position = rank.report->position();
  if (position.lineage() != record_.plan().lineage() || position.step() < record_.plan().step() ||
      position.damaged()) {
    return;
  }
  rank.awaits_state = false;
  seat.replica->healed_at = reign_.now;
}

void Job::NoteLateness() {
  Time first = kNever;
  for (const Replica* member : members_) {
    if (member != nullptr) first = std::min(first, member->voted_at);
  }
  for (Replica* member : members_) {
    if (member == nullptr) continue;
    member->lateness += (member->voted_at - first - member->lateness) / kLatenessSteps;
  }
}

Event Job::HealEvent(const v1::Member& member) const {
  const v1::Member& donor = record_.members(static_cast<int>(member.donor()));
  Event event = MakeEvent(Event::Kind::kHealed, member.replica(),
                          absl::StrCat(member.replica(), " was healed to step ",
                                       record_.plan().step(), " from ", donor.replica()));
  event.donor = donor.replica();
  event.address = donor.ranks(0).address();
  const Replica* healed = members_[member.index()];
  if (healed != nullptr && !inherited_) {
    event.elapsed = std::max(healed->healed_at - unblocked_at_, Duration());
  }
  return event;
}

Event Job::CommitEvent(uint64_t commits) {
  committed_at_ = reign_.now;
  Event event = MakeEvent(Event::Kind::kCommitted, "", "");
  if (commits != metrics_round_) return event;
  event.metrics.reserve(metrics_.size());
  for (const v1::Metric& metric : metrics_)
    event.metrics.emplace_back(metric.name(), metric.value());
  return event;
}

JobStatus Job::Status() const {
  const v1::Settings& settings = record_.settings();
  JobStatus status{.id = id_,
                   .epoch = record_.plan().epoch(),
                   .step = step(),
                   .finished = record_.finished(),
                   .waiting_for = StallReason(),
                   .ranks_per_replica = settings.ranks_per_replica(),
                   .min_replicas = settings.min_replicas(),
                   .max_replicas = settings.max_replicas()};
  bool going_on = false;
  status.replicas.reserve(roster_.replicas().size());
  for (const auto& [name, replica] : roster_.replicas()) {
    const ReplicaStatus& entry = status.replicas.emplace_back(Describe(replica));
    going_on = going_on || !entry.left;
    if (replica.member && !entry.left && !entry.dropped) ++status.quorum;
  }
  for (const v1::Metric& metric : metrics_) status.metrics[metric.name()] = metric.value();
  const v1::Dismissal& closure = record_.closure().dismissal();
  status.failed = !going_on && !running() && closure.kind() == v1::Dismissal::KIND_ERROR;
  if (status.failed) {
    status.diagnosis = "the job has failed: " + closure.text();
  } else if ((going_on || !status.finished) && reign_.now - committed_at_ >= kWorthExplaining) {
    status.diagnosis = Diagnose();
  }
  return status;
}

ReplicaStatus Job::Describe(const Replica& replica) const {
  using Role = ReplicaStatus::Role;
  ReplicaStatus status{.name = replica.name,
                       .node = replica.ranks[0].node,
                       .lateness = replica.lateness,
                       .heal_bytes = LatestHealBytes(replica),
                       .left = !eligible(replica)};
  if (const auto& report = replica.ranks[0].report) status.step = report->position().step();
  for (const RankState& rank : replica.ranks) {
    status.ranks_alive += rank.alive ? 1 : 0;
    status.silence = std::max(status.silence, reign_.now - rank.heard);
  }
  if (status.ranks_alive == 0 || replica.dismissal) {
    status.dropped = !status.left;
    return status;
  }
  status.draining = replica.drain;
  status.blocked =
      replica.ready && !running() && reign_.now - replica.ready_since >= kWorthExplaining;
  if (replica.member && !lost_.contains(*replica.member)) {
    status.role = *replica.member < record_.plan().holders() ? Role::kContributing : Role::kHealing;
  } else if (reign_.now < replica.reputation.held_until) {
    status.role = Role::kHeldBack;
  } else {
    status.role = replica.ready ? Role::kWaiting : Role::kStarting;
    status.spare = replica.ready && record_.has_plan() && !HasRoom() && lost_.empty();
    status.dropped = !replica.ready && replica.introduced && !status.left;
  }
  return status;
}

std::string Job::Diagnose() const {
  std::string reason = StallReason();
  if (storing_ && !store_failed_) reason = "waiting for the store to take the job's record";
  if (reason.empty()) reason = running() ? DiagnoseRunning() : DiagnoseForming();
  if (aborts_in_a_row_ < 2) return reason;
  return absl::StrCat("step ", step(), " was aborted ", aborts_in_a_row_,
                      " times in a row, lastly: ", last_abort_, reason.empty() ? "" : "; now ",
                      reason);
}

// For when no replica asks for a quorum.
std::string Job::DiagnoseForming() const {
  for (const auto& [name, replica] : roster_.replicas()) {
    if (!replica.any_alive() || !eligible(replica)) continue;
    std::vector<std::string> absent;
    for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
      if (!replica.ranks[rank].alive) absent.push_back(RankName(name, rank));
    }
    if (absent.empty()) return name + " is connected, but has not started a step";
    return absl::StrCat("waiting for the rest of ", name, ": ", base::ListOf(absent));
  }
  return "no replica is connected";
}

std::string Job::DiagnoseRunning() const {
  const Time began = std::max(committed_at_, unblocked_at_);
  Time waiting_since = kNever;
  std::vector<RankView> views;
  const Replica* healer = nullptr;
  for (const Replica* member : members_) {
    for (uint32_t index = 0; member != nullptr && index < member->ranks.size(); ++index) {
      const RankState& rank = member->ranks[index];
      if (rank.report == nullptr || reign_.now - rank.heard >= kSuspiciousSilence) {
        return absl::StrCat(RankName(member->name, index), " has been silent for ",
                            base::FormatDuration(reign_.now - rank.heard),
                            ", and is dropped after ", base::FormatDuration(heartbeat_timeout()),
                            " (heartbeat_timeout)");
      }
      if (rank.awaits_state && healer == nullptr) healer = member;
      if (WaitsInLane(*rank.report) || rank.report->has_vote()) {
        waiting_since = std::min(waiting_since, std::max(began, rank.stalled_since));
      }
      views.push_back({&member->name, index, rank.report.get()});
    }
  }
  if (healer != nullptr) {
    const uint32_t donor = record_.members(static_cast<int>(*healer->member)).donor();
    return absl::StrCat(healer->name, " has been healing from ",
                        record_.members(static_cast<int>(donor)).replica(), " for ",
                        base::FormatDuration(reign_.now - began), ", and has received ",
                        LatestHealBytes(*healer), " bytes");
  }
  return DescribeHoldup(views, record_.plan().epoch(), ballot_->round(), step(),
                        reign_.now - (waiting_since == kNever ? began : waiting_since));
}

}  // namespace lightship::protocol
