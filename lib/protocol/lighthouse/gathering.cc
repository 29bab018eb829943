#include "lib/protocol/lighthouse/gathering.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/lighthouse/audit.h"

namespace lightship::protocol {
namespace {

// Shorter waits are a normal part of changing the quorum, and are not reported.
constexpr Duration kNotableWait = std::chrono::seconds(1);
// A stream of arrivals holds up a new lineage for at most this many times `gather`.
constexpr int kMostGathers = 10;

Gathering::Wait TooFew(size_t have, size_t need) {
  return {absl::StrCat("waiting for ", need - have, " more replica", need - have == 1 ? "" : "s",
                       " (have ", have, ", need ", need, ": min_replicas)")};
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
  if (cause.kind() != v1::Cause::KIND_AUDIT) {
    return absl::AbortedError(
        absl::StrCat("step ", job.step(), " was aborted ", job.settings().max_retries(),
                     " times in a row (max_retries), lastly: ", cause.text()));
  }
  return absl::DataLossError(absl::StrCat(
      cause.text(), DescribeDivergence(job.members),
      ". Check that all the state an update depends on is registered (optimizer, scheduler, "
      "scaler), that updates are deterministic, and that per-replica state is marked as not "
      "replicated; otherwise suspect the hardware"));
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
    } else if (!replica.drain) {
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
    const bool named_holder = member && *member < plan.holders();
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

}  // namespace

Gathering::Decision Gathering::Decide(const JobView& job) {
  if (const std::vector<const Replica*> awaited = AwaitedSurvivors(job); !awaited.empty()) {
    return Wait{absl::StrCat("waiting for ", NamesOf(awaited), " to start the next step")};
  }
  const v1::PastEpoch* ending = job.ending();
  if (ending != nullptr && ending->fatal()) return FatalError(job);
  if (job.now() < job.admission.retry_at()) {
    return Wait{"pausing before another try after a broken link"};
  }

  Selection all = Applicants(job);
  if (all.holders.empty()) return DecideWithoutHolder(job, std::move(all.healers));
  no_holder_since_ = kNever;
  if (all.size() < job.settings().min_replicas()) {
    return TooFew(all.size(), job.settings().min_replicas());
  }
  // Healers wait for a step to commit, so that no run of failed heals can stop training.
  const bool admit_healers =
      ending->ending().cause().kind() == v1::Cause::KIND_MEMBERSHIP && !job.plan().heal_only();
  return Start{Select(job.settings(), std::move(all), admit_healers, job.now())};
}

// No replica that asks to join has the last commit, so the next quorum starts a new lineage.
Gathering::Decision Gathering::DecideWithoutHolder(const JobView& job,
                                                   std::vector<const Replica*> candidates) {
  const v1::PastEpoch* ending = job.record().finished() ? nullptr : job.ending();
  if (const Replica* holder = ending != nullptr ? FindConnectedHolder(job) : nullptr) {
    no_holder_since_ = kNever;
    return Wait{absl::StrCat("waiting for ", holder->name, ", which has the latest state")};
  }
  no_holder_since_ = std::min(no_holder_since_, job.now());
  if (candidates.empty()) return Wait{};

  const Replica* source = BestSource(candidates);
  const bool steps_at_stake =
      ending != nullptr && (job.step() > 0 || ending->ending().kind() == v1::Ending::KIND_UNKNOWN);
  const Duration grace = RestartGrace(job.record());
  if ((source == nullptr || steps_at_stake) && job.now() - no_holder_since_ < grace) {
    return Wait{absl::StrCat("no replica has the state of step ", job.step(), "; waiting up to ",
                             base::FormatDuration(grace), " (restart_grace) for one to come back")};
  }
  if (candidates.size() < job.settings().min_replicas()) {
    return TooFew(candidates.size(), job.settings().min_replicas());
  }
  if (MoreMayCome(job, candidates)) return Wait{"waiting a moment for more replicas"};
  if (source == nullptr) {
    return absl::DataLossError(
        "no replica has usable state: in each, the ranks are at different steps or an update was "
        "left half done. Restart the job, with all the ranks of a replica from one checkpoint");
  }
  std::erase(candidates, source);
  Selection all{.holders = {source}, .healers = std::move(candidates)};
  return Start{Select(job.settings(), std::move(all), /*admit_healers=*/true, job.now()),
               /*new_lineage=*/true};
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
