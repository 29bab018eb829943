#include "lib/protocol/lighthouse/job_stats.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace lightship::protocol {
namespace {

// Lateness is a moving average over about this many steps.
constexpr int kLatenessSteps = 8;

uint64_t BytesReceived(const Replica& replica) {
  uint64_t bytes = 0;
  for (const RankState& rank : replica.ranks) bytes += rank.heal_bytes;
  return bytes;
}

}  // namespace

void JobStats::OnEpochStart(const JobView& job) {
  for (Replica* member : job.members.replicas()) {
    const bool healer = PartOf(job.plan(), *member->member) == Part::kHealer;
    member->stats.awaits_state.assign(healer ? member->ranks.size() : 0, true);
    if (healer) member->stats.bytes_before_heal = BytesReceived(*member);
  }
}

void JobStats::OnReport(const JobView& job, RankRef rank, bool had_voted) {
  Replica::Stats& stats = rank.replica->stats;
  if (!had_voted) stats.voted_at = job.now();
  if (stats.awaits_state.empty() || !stats.awaits_state[rank.rank]) return;
  const v1::Report& report = *rank.state().report;
  const v1::Position& position = report.position();
  if (report.epoch() == job.plan().epoch() && position.lineage() == job.plan().lineage() &&
      position.step() >= job.plan().step() && !position.damaged()) {
    stats.awaits_state[rank.rank] = false;
    stats.healed_at = job.now();
  }
}

void JobStats::OnAllVoted(const JobView& job) {
  Time first = kNever;
  for (const Replica* member : job.members.replicas()) {
    if (member != nullptr) first = std::min(first, member->stats.voted_at);
  }
  for (Replica* member : job.members.replicas()) {
    if (member == nullptr) continue;
    Replica::Stats& stats = member->stats;
    stats.lateness += (stats.voted_at - first - stats.lateness) / kLatenessSteps;
  }
}

Event JobStats::OnCommit(const JobView& job) {
  committed_at_ = job.now();
  Event event = job.MakeEvent(Event::Kind::kCommitted, "", "");
  if (!job.metrics_are_current()) return event;
  event.metrics.reserve(job.metrics.values.size());
  for (const v1::Metric& metric : job.metrics.values) {
    event.metrics.emplace_back(metric.name(), metric.value());
  }
  return event;
}

Event JobStats::OnAbort(const JobView& job, const v1::Cause& cause) {
  last_abort_ = cause.text();
  Event event = job.MakeEvent(Event::Kind::kAborted, "",
                              absl::StrCat(job.plan().heal_only() ? "the heal at step " : "step ",
                                           job.step(), " was aborted: ", cause.text()));
  event.cause = cause.kind();
  return event;
}

std::vector<Event> JobStats::HealEvents(const JobView& job) {
  std::vector<Event> events;
  for (uint32_t index = HoldersAfter(job.plan(), 0); index < HoldersAfter(job.plan(), 1); ++index) {
    const v1::Member& member = MemberAt(job.record(), index);
    const v1::Member& donor = MemberAt(job.record(), member.donor());
    Event& event = events.emplace_back(
        job.MakeEvent(Event::Kind::kHealed, member.replica(),
                      absl::StrCat(member.replica(), " was healed to step ", job.plan().step(),
                                   " from ", donor.replica())));
    event.donor = donor.replica();
    event.address = donor.ranks(0).address();
    const Replica* healed = job.members.replicas()[index];
    if (healed != nullptr && !job.epoch->inherited_at()) {
      event.elapsed = std::max(healed->stats.healed_at - job.unblocked_at, Duration());
    }
  }
  return events;
}

uint64_t JobStats::HealBytes(const Replica& replica) {
  const uint64_t before = replica.stats.bytes_before_heal;
  return std::max(BytesReceived(replica), before) - before;
}

bool JobStats::AwaitsState(const Replica& replica) {
  const std::vector<bool>& awaits = replica.stats.awaits_state;
  return std::find(awaits.begin(), awaits.end(), true) != awaits.end();
}

}  // namespace lightship::protocol
