#include "lib/protocol/lighthouse/gathering.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/lighthouse/audit.h"
#include "lib/protocol/lighthouse/leaving.h"

namespace lightship::protocol {
namespace {

// Shorter waits are a normal part of changing the quorum, and are not reported.
constexpr Duration kNotableWait = std::chrono::seconds(1);
// A stream of arrivals holds up a new lineage for at most this many times `gather`.
constexpr int kMostGathers = 10;

// Names the replicas that would ask in vain, as a clause. Empty if there is none.
std::string CordonedApplicants(const JobView& job) {
  std::vector<const Replica*> kept_out;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (replica.ready && job.roster.eligible(replica) && KeptOutByCordon(job, replica)) {
      kept_out.push_back(&replica);
    }
  }
  if (kept_out.empty()) return "";
  return absl::StrCat("; a cordon keeps out ", NamesOf(kept_out));
}

Gathering::Wait TooFew(const JobView& job, size_t have) {
  const size_t need = job.settings().min_replicas();
  return {absl::StrCat("waiting for ", need - have, " more replica", need - have == 1 ? "" : "s",
                       " (have ", have, ", need ", need, ": min_replicas)",
                       CordonedApplicants(job))};
}

bool HasLiveState(const RankState& rank) {
  return rank.report != nullptr && rank.report->position().lineage() != 0;
}

// The surviving members of the last epoch that have not asked to join the next.
std::vector<const Replica*> AwaitedSurvivors(const JobView& job) {
  std::vector<const Replica*> awaited;
  for (const Replica* member : job.members.replicas()) {
    if (job.members.survives(member) && !member->ready && job.roster.eligible(*member)) {
      awaited.push_back(member);
    }
  }
  return awaited;
}

absl::Status FatalError(const JobView& job) {
  const v1::Cause& cause = job.ending()->ending().cause();
  return cause.kind() == v1::Cause::KIND_AUDIT ? AuditError(cause, job.members)
                                               : TooManyAborts(job.settings(), job.step(), cause);
}

// Sorts the replicas that ask to join into those with the last commit and those without.
Selection Applicants(const JobView& job) {
  // After an unknown ending nobody can prove that it has the last commit.
  const bool lineage_lives = job.ending() != nullptr && !job.record().finished() &&
                             job.ending()->ending().kind() != v1::Ending::KIND_UNKNOWN;
  const uint64_t step = job.step();
  Selection all;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (!replica.ready || !job.roster.eligible(replica)) continue;
    const std::optional<v1::Position> position = PositionOf(replica);
    if (lineage_lives && position && position->lineage() == job.plan().lineage() &&
        position->step() == step) {
      all.holders.push_back(&replica);
    } else if (!replica.drain && !KeptOutByCordon(job, replica)) {
      all.healers.push_back(&replica);
    }
  }
  return all;
}

// Finds a replica that has not asked to join yet, and has the last commit or is about to apply it.
const Replica* FindConnectedHolder(const JobView& job) {
  const v1::Plan& plan = job.plan();
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (replica.ready || !replica.whole() || !job.roster.eligible(replica)) continue;
    const std::optional<uint32_t> member = replica.member;
    const bool named_holder = member && *member < HoldersAfter(plan, 0);
    const auto may_hold = [&](const RankState& rank) {
      if (rank.report == nullptr) return rank.entered_epoch != 0 || member.has_value();
      const v1::Position& position = rank.report->position();
      if (position.damaged()) return false;
      if (position.lineage() != plan.lineage()) return named_holder && job.commits() == 0;
      return position.step() + (rank.report->vote().yes() ? 1 : 0) >= job.step();
    };
    if (std::ranges::all_of(replica.ranks, may_hold)) return &replica;
  }
  return nullptr;
}

// Whether a new lineage should wait a little longer, because replicas are still arriving.
bool MoreMayCome(const JobView& job, const std::vector<const Replica*>& candidates) {
  bool starting = false;
  bool live_state = false;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (!replica.any_alive() || !job.roster.eligible(replica)) continue;
    starting = starting || !replica.ready;
    live_state = live_state || std::ranges::any_of(replica.ranks, HasLiveState);
  }
  // Live state and no record: the store was wiped, and the rest of that run is on its way.
  const bool wiped = live_state && !job.record().has_plan();
  const Duration gather =
      std::max(job.leader.config.gather, wiped ? HeartbeatTimeout(job.record()) : Duration());
  const Duration longest =
      std::max(kMostGathers * gather, wiped ? StragglerTimeout(job.record()) : Duration());
  const Time first =
      (*std::ranges::min_element(candidates, {}, &Replica::ready_since))->ready_since;
  if (job.now() - first >= longest) return false;
  return starting || job.now() - job.roster.last_arrival() < gather;
}

// Asks for a survey if any of `chosen` has untested links. The others in `all` take part as
// witnesses, since two replicas cannot tell which of them is at fault.
std::optional<Gathering::Survey> SurveyFor(const Selection& chosen, const Selection& all,
                                           Time now) {
  std::set<const Replica*> picked(chosen.holders.begin(), chosen.holders.end());
  picked.insert(chosen.spares.begin(), chosen.spares.end());
  picked.insert(chosen.healers.begin(), chosen.healers.end());
  const auto untested = [&](const Replica* replica) { return replica->needs_link_test(now); };
  if (picked.size() < 2 || std::ranges::none_of(picked, untested)) return std::nullopt;
  Gathering::Survey survey;
  for (const auto list : {&Selection::holders, &Selection::healers}) {
    for (const Replica* replica : all.*list) {
      if (replica->reputation.held(now) && !picked.contains(replica)) continue;
      survey.entrants.push_back({replica, !untested(replica), list == &Selection::holders});
    }
  }
  std::ranges::stable_sort(survey.entrants, {}, [](const LinkSurvey::Entrant& entrant) {
    return std::pair(entrant.replica->member.value_or(kMaxReplicas), entrant.replica->ready_since);
  });
  return survey;
}

// Those of `all` that were members of the last epoch to its end.
Selection Survivors(const JobView& job, Selection all) {
  const auto lost = [&](const Replica* replica) { return !job.members.survives(replica); };
  std::erase_if(all.holders, lost);
  std::erase_if(all.healers, lost);
  return all;
}

// The quorum in which the last holder, which is draining, heals those that are to take over.
std::optional<Selection> SelectHandover(const JobView& job, const Selection& all, Time now) {
  if (!std::ranges::all_of(all.holders, &Replica::drain)) return std::nullopt;
  const Replica* keeper = Holders(job, *job.ending()).FindKeeper();
  if (keeper == nullptr || !keeper->ready) return std::nullopt;
  Selection handover{.holders = {keeper}, .handover = true};
  const size_t most = std::max(MostMembers(job.settings()), 2U);
  // Even a replica that is held back is better than none.
  const auto held = [&](const Replica* healer) { return healer->reputation.held(now); };
  const bool all_held = std::ranges::all_of(all.healers, held);
  for (const Replica* healer : all.healers) {
    if (handover.size() < most && (all_held || !held(healer))) handover.healers.push_back(healer);
  }
  if (handover.healers.empty()) return std::nullopt;
  return handover;
}

// Healers wait for a step to commit, so that no run of failed heals can stop training. But one that
// misses an update has to fetch again what that changed. So a replica that has rolled up to this
// step stays for one retry, and a member that is being healed stays when the abort was for a loss.
bool MayBeHealedNow(const JobView& job, const Replica& healer) {
  const v1::Ending& ending = job.ending()->ending();
  const bool benign = ending.cause().kind() == v1::Cause::KIND_MEMBERSHIP;
  if (benign && !ending.audit_again() && !job.plan().heal_only()) return true;
  if (HasRolledAlong(job, healer)) {
    // One that is blamed for every abort stays until it is held back, which its absence would put
    // off.
    return benign ||
           std::cmp_less_equal(job.admission.aborts_in_a_row(), std::max(healer.strikes, 1));
  }
  return job.plan().chunks() && job.members.survives(&healer) && !job.members.losses().empty() &&
         PartOf(job.plan(), *healer.member) == Part::kHealer;
}

// Starts a new lineage from the best state among `candidates`, some of which must have state.
Gathering::Decision StartLineage(const JobView& job, const std::vector<const Replica*>& candidates,
                                 Time now) {
  const Replica* source = BestSource(candidates, now);
  const v1::Position best = source->ranks[0].report->position();
  Selection equals;  // For the survey, any checkpoint of the same step is as good.
  Selection all;
  Selection unheld;
  for (const Replica* candidate : candidates) {
    const std::optional<v1::Position> position = PositionOf(*candidate);
    const bool equal =
        position && position->lineage() == best.lineage() && position->step() == best.step();
    const bool holds = candidate == source || (equal && best.lineage() != 0);
    (equal ? equals.holders : equals.healers).push_back(candidate);
    (holds ? all.holders : all.healers).push_back(candidate);
    if (!candidate->reputation.held(now)) unheld.healers.push_back(candidate);
  }
  if (auto survey = SurveyFor(unheld, equals, now)) return *std::move(survey);
  const auto anybody = [](const Replica&) { return true; };
  return Gathering::Start{Select(job.settings(), std::move(all), anybody, now),
                          /*new_lineage=*/true};
}

}  // namespace

Gathering::Decision Gathering::Decide(const JobView& job) {
  holds_as_of_ = std::min(holds_as_of_, job.now());
  Decision decision = Consider(job);
  if (std::holds_alternative<Wait>(decision)) holds_as_of_ = kNever;
  return decision;
}

bool Gathering::LastSurvivorHasAsked(const Membership& members) {
  const std::vector<Replica*>& replicas = members.replicas();
  if (asked_ == replicas.size()) return false;
  for (; asked_ < replicas.size(); ++asked_) {
    const Replica* member = replicas[asked_];
    if (members.survives(member) && !member->ready && !member->dismissal) return false;
  }
  return true;
}

Gathering::Decision Gathering::Consider(const JobView& job) {
  if (const std::vector<const Replica*> awaited = AwaitedSurvivors(job); !awaited.empty()) {
    return Wait{absl::StrCat("waiting for ", NamesOf(awaited), " to start the next step")};
  }
  const v1::PastEpoch* ending = job.ending();
  if (ending != nullptr && ending->fatal()) return FatalError(job);
  Selection all = Applicants(job);
  if (job.admission.judgement_due()) {
    if (auto survey = SurveyFor(Survivors(job, all), all, holds_as_of_)) return *std::move(survey);
    return Judge{};
  }
  if (job.now() < job.admission.retries().retry_at()) return Wait{};

  if (all.holders.empty()) {
    first_holder_at_ = kNever;
    return DecideWithoutHolder(job, all.healers);
  }
  no_holder_since_ = kNever;
  if (const std::vector<const Replica*> awaited = AwaitedAfterOutage(job); !awaited.empty()) {
    return Wait{absl::StrCat("waiting a moment for ", NamesOf(awaited),
                             ", since most replicas were cut off at once")};
  }
  std::optional<Selection> chosen = SelectHandover(job, all, holds_as_of_);
  if (!chosen) {
    if (all.size() < job.settings().min_replicas()) return TooFew(job, all.size());
    if (std::ranges::any_of(all.healers, [&](auto* r) { return IsAheadFromBeforeWipe(job, *r); })) {
      all.healers.insert(all.healers.end(), all.holders.begin(), all.holders.end());
      return StartLineage(job, all.healers, holds_as_of_);
    }
    const auto welcome = [&](const Replica& healer) { return MayBeHealedNow(job, healer); };
    chosen = Select(job.settings(), all, welcome, holds_as_of_);
  }
  if (auto survey = SurveyFor(*chosen, all, holds_as_of_)) return *std::move(survey);
  return Start{*std::move(chosen)};
}

// When most holders were lost at once, it may be the lighthouse that was out of reach. Those that
// may be about to return are then worth a wait, since one commit without them makes their state
// useless.
std::vector<const Replica*> Gathering::AwaitedAfterOutage(const JobView& job) {
  using Kind = Membership::Loss::Kind;
  first_holder_at_ = std::min(first_holder_at_, job.now());
  const uint32_t holders = HoldersAtEnd(job.record());
  if (!job.members.LostTogether(holders)) return {};
  const Duration waited = job.now() - first_holder_at_;
  // A rank may need this long to give up a connection that it began during the outage.
  const Duration time_to_return =
      std::max(HeartbeatTimeout(job.record()), kLeastTimeToOpen) + HeartbeatTimeout(job.record());

  std::vector<const Replica*> awaited;
  std::vector<const Replica*> closed;
  bool some_are_back = false;
  for (const auto& [index, loss] : job.members.losses()) {
    const Replica* replica = job.members.replicas()[index];
    if (replica == nullptr || index >= holders || loss.kind == Kind::kExcluded) continue;
    some_are_back = some_are_back || replica->whole();
    if (replica->ready || !job.roster.eligible(*replica)) continue;
    if (replica->whole()) {
      if (waited < StragglerTimeout(job.record())) awaited.push_back(replica);
    } else if (waited < time_to_return) {
      (loss.kind == Kind::kClosed ? closed : awaited).push_back(replica);
    }
  }
  // If one has come back although its stream was closed, the closed streams were not deaths.
  if (some_are_back) awaited.insert(awaited.end(), closed.begin(), closed.end());
  return awaited;
}

// No replica that asks to join has the last commit, so the next quorum starts a new lineage.
Gathering::Decision Gathering::DecideWithoutHolder(const JobView& job,
                                                   const std::vector<const Replica*>& candidates) {
  const v1::PastEpoch* ending = job.record().finished() ? nullptr : job.ending();
  if (const Replica* holder = ending != nullptr ? FindConnectedHolder(job) : nullptr) {
    no_holder_since_ = kNever;
    return Wait{absl::StrCat("waiting for ", holder->name, ", which has the latest state")};
  }
  no_holder_since_ = std::min(no_holder_since_, job.now());
  if (candidates.empty()) return CordonedApplicants(job).empty() ? Wait{} : TooFew(job, 0);

  const Replica* source = BestSource(candidates, job.now());
  // With no record, what the ranks remember shows that the store was wiped under a running job.
  const uint64_t step = job.record().has_plan() ? job.step() : job.roster.highest_step();
  const bool steps_at_stake = ending != nullptr
                                  ? step > 0 || ending->ending().kind() == v1::Ending::KIND_UNKNOWN
                                  : !job.record().has_plan() && source != nullptr &&
                                        source->ranks[0].report->position().step() < step;
  const Duration grace = RestartGrace(job.record());
  if ((source == nullptr || steps_at_stake) && job.now() - no_holder_since_ < grace) {
    return Wait{absl::StrCat("no replica has the state of step ", step, "; waiting up to ",
                             base::FormatDuration(grace), " (restart_grace) for one to come back")};
  }
  if (candidates.size() < job.settings().min_replicas()) return TooFew(job, candidates.size());
  if (MoreMayCome(job, candidates)) return Wait{"waiting a moment for more replicas"};
  if (source == nullptr) {
    return absl::DataLossError(
        "no replica has usable state: in each, the ranks are at different steps, or an update or a "
        "rolling heal was left half done. Restart the job, with all the ranks of a replica from "
        "one checkpoint");
  }
  return StartLineage(job, candidates, holds_as_of_);
}

bool Gathering::NoteWait(std::string reason, Time now) {
  if (reason != waiting_for_) {
    waiting_for_ = std::move(reason);
    report_wait_at_ = waiting_for_.empty() ? kNever : now + kNotableWait;
    return false;
  }
  if (now < report_wait_at_) return false;
  report_wait_at_ = kNever;
  return true;
}

}  // namespace lightship::protocol
