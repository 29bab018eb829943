#include "lib/protocol/lighthouse/job_stats.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/lighthouse/heal_routes.h"

namespace lightship::protocol {
namespace {

// Lateness is a moving average over about this many steps.
constexpr int kLatenessSteps = 8;

// The replicas that send the member its state in this epoch.
std::vector<std::string> SendersTo(const JobView& job, uint32_t index) {
  const v1::Member& member = MemberAt(job.record(), index);
  const uint32_t first = PassedOnBy(job.plan(), index).value_or(member.donor());
  std::vector<std::string> names = {MemberAt(job.record(), first).replica()};
  for (const uint32_t more : MoreDonors(job.plan(), member)) {
    names.push_back(MemberAt(job.record(), more).replica());
  }
  return names;
}

// Starts to measure the member's heal, or goes on with the one that an earlier epoch left undone.
// A leader that has inherited the epoch cannot tell this heal's bytes from those of earlier ones.
void MeasureHeal(const JobView& job, Replica& member, bool inherited) {
  Replica::Stats& stats = member.stats;
  if (!stats.healing || !stats.heal) {
    std::vector<uint64_t> received;
    received.reserve(member.ranks.size());
    for (const RankState& rank : member.ranks) received.push_back(inherited ? 0 : rank.heal_bytes);
    stats.heal.emplace(received, /*timed=*/!inherited);
  }
  stats.healing = true;
  stats.heal->OnEpoch(PartOf(job.plan(), *member.member) == Part::kRolling, job.plan().chunks(),
                      SendersTo(job, *member.member));
}

}  // namespace

void JobStats::OnEpochStart(const JobView& job) {
  for (Replica* member : job.members.replicas()) {
    if (*member->member < HoldersAfter(job.plan(), 0)) {
      member->stats.healing = false;
    } else {
      MeasureHeal(job, *member, /*inherited=*/false);
    }
  }
}

void JobStats::OnReport(const JobView& job, const RanksRef& from, bool had_voted) {
  Replica& replica = *from.replica;
  Replica::Stats& stats = replica.stats;
  if (!had_voted) stats.voted_at = job.now();
  const v1::Report& report = *replica.ranks[from.ranks[0]].report;
  if (report.epoch() != job.plan().epoch()) return;
  if (*replica.member < HoldersAfter(job.plan(), job.commits())) {
    stats.healing = false;
    return;
  }
  if (!stats.heal) MeasureHeal(job, replica, /*inherited=*/true);
  const v1::Position& position = report.position();
  const bool has_state = position.lineage() == job.plan().lineage() &&
                         position.step() >= job.plan().step() && !position.damaged();
  for (const uint32_t rank : from.ranks) {
    stats.heal->OnReport(rank, replica.ranks[rank].heal_bytes, report.heal(), has_state,
                         job.unblocked_at, job.now());
  }
}

// Members without batches may vote long before the contributors, which does not make those late.
void JobStats::OnAllVoted(const JobView& job) {
  Time first = kNever;
  for (uint32_t index = 0; index < job.plan().holders(); ++index) {
    const Replica* member = job.members.replicas()[index];
    if (member != nullptr) first = std::min(first, member->stats.voted_at);
  }
  for (Replica* member : job.members.replicas()) {
    if (member == nullptr) continue;
    Replica::Stats& stats = member->stats;
    const Duration late = stats.voted_at - std::min(first, stats.voted_at);
    stats.lateness += (late - stats.lateness) / kLatenessSteps;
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
    Replica* healed = job.members.replicas()[index];
    Event& event = events.emplace_back(job.MakeEvent(
        Event::Kind::kHealed, member.replica(),
        absl::StrCat(member.replica(), " was healed to step ", job.plan().step(), " from ",
                     healed != nullptr ? DescribeSources(job, *healed) : donor.replica())));
    event.donor = donor.replica();
    event.address = donor.ranks(0).address();
    event.as_spare = !CountsForQuorum(job, index);
    if (healed == nullptr || !healed->stats.heal) continue;
    healed->stats.healing = false;
    const HealMeter& meter = *healed->stats.heal;
    const HealStatus heal = meter.Describe();
    event.elapsed = heal.elapsed;
    event.donors = meter.donors();
    event.bytes = heal.bytes;
    event.total_bytes = heal.total;
    event.rolled = meter.has_rolled();
  }
  return events;
}

// A rank may report its last bytes after the heal has ended, so this does not ask the meter.
uint64_t JobStats::HealBytes(const Replica& replica) {
  const uint64_t before = replica.stats.heal ? replica.stats.heal->bytes_before() : 0;
  return std::max(replica.heal_bytes, before) - before;
}

bool JobStats::AwaitsState(const Replica& replica) {
  return replica.stats.healing && replica.stats.heal && replica.stats.heal->awaits_state();
}

std::string JobStats::DescribeSources(const JobView& job, const Replica& member) {
  const uint32_t index = *member.member;
  const std::string& donor =
      MemberAt(job.record(), MemberAt(job.record(), index).donor()).replica();
  if (const std::optional<uint32_t> passer = PassedOnBy(job.plan(), index)) {
    return absl::StrCat(donor, " through ", MemberAt(job.record(), *passer).replica());
  }
  return member.stats.heal ? base::ListOf(member.stats.heal->donors()) : donor;
}

bool JobStats::CountsForQuorum(const JobView& job, uint32_t index) {
  const Part part = PartOf(job.plan(), index);
  return part == Part::kContributor ||
         (part == Part::kHealer && index - job.plan().spares() < MostMembers(job.settings()));
}

}  // namespace lightship::protocol
