// Between epochs: waiting for a quorum, starting it, or closing the job.

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/job.h"

namespace lightship::protocol {
namespace {

// Shorter waits are a normal part of changing the quorum, and are not reported.
constexpr Duration kNotableWait = std::chrono::seconds(1);
// A stream of arrivals holds up a new lineage for at most this many times `gather`.
constexpr int kMostGathers = 10;
constexpr int kSecretWords = 4;

std::string NamesOf(const std::vector<const Replica*>& replicas) {
  std::vector<std::string> names;
  names.reserve(replicas.size());
  for (const Replica* replica : replicas) names.push_back(replica->name);
  return base::ListOf(names);
}

std::string TooFew(size_t have, size_t need) {
  return absl::StrCat("waiting for ", need - have, " more replica", need - have == 1 ? "" : "s",
                      " (have ", have, ", need ", need, ": min_replicas)");
}

bool HasLiveState(const RankState& rank) {
  return rank.report != nullptr && rank.report->position().lineage() != 0;
}

}  // namespace

void Job::Form() {
  if (finishing_) return Finish();
  if (AwaitSurvivors()) return;
  const v1::PastEpoch* past = ended();
  if (past != nullptr && past->fatal()) return Fail(FatalError(*past));
  if (reign_.now < retry_at_) return Wait("pausing before another try after a broken link");

  // After an unknown ending nobody can prove that it has the last commit.
  const bool lineage_lives =
      past != nullptr && !record_.finished() && past->ending().kind() != v1::Ending::KIND_UNKNOWN;
  Selection all;
  for (const auto& [name, replica] : roster_.replicas()) {
    if (!replica.ready || !eligible(replica)) continue;
    const std::optional<v1::Position> position = PositionOf(replica);
    if (lineage_lives && position && position->lineage() == record_.plan().lineage() &&
        position->step() == step()) {
      all.holders.push_back(&replica);
    } else if (!replica.drain) {
      all.healers.push_back(&replica);
    }
  }
  const bool new_lineage = all.holders.empty();
  if (new_lineage) {
    const Replica* source = ChooseSource(all.healers);
    if (source == nullptr) return;
    std::erase(all.healers, source);
    all.holders.push_back(source);
  }
  no_holder_since_ = kNever;
  if (all.size() < record_.settings().min_replicas()) {
    return Wait(TooFew(all.size(), record_.settings().min_replicas()));
  }
  // Healers wait for a step to commit, so that no run of failed heals can stop training.
  const bool admit_healers =
      new_lineage ||
      (past->ending().cause().kind() == v1::Cause::KIND_MEMBERSHIP && !record_.plan().heal_only());
  Start(Select(record_.settings(), std::move(all), admit_healers, reign_.now),
        new_lineage ? reign_.config.random() | 1 : record_.plan().lineage());
}

bool Job::AwaitSurvivors() {
  std::vector<const Replica*> awaited;
  for (const Replica* member : members_) {
    if (member == nullptr || member->ready || lost_.contains(*member->member)) continue;
    if (std::ranges::any_of(member->ranks, [&](const RankState& rank) { return gone(rank); })) {
      lost_.emplace(*member->member, member->name + " did not report to a new lighthouse");
    } else if (eligible(*member)) {
      awaited.push_back(member);
    }
  }
  if (awaited.empty()) return false;
  Wait(absl::StrCat("waiting for ", NamesOf(awaited), " to start the next step"));
  return true;
}

// With no holder at hand: the replica to start a new lineage from, or null if it is too early.
const Replica* Job::ChooseSource(const std::vector<const Replica*>& candidates) {
  const v1::PastEpoch* past = record_.finished() ? nullptr : ended();
  if (const Replica* holder = past != nullptr ? ConnectedHolder() : nullptr) {
    no_holder_since_ = kNever;
    Wait(absl::StrCat("waiting for ", holder->name, ", which has the latest state"));
    return nullptr;
  }
  no_holder_since_ = std::min(no_holder_since_, reign_.now);
  const Replica* source = BestSource(candidates);
  const bool at_stake =
      source == nullptr ||
      (past != nullptr && (step() > 0 || past->ending().kind() == v1::Ending::KIND_UNKNOWN));
  if (candidates.empty()) {
    Wait("");
  } else if (at_stake && reign_.now - no_holder_since_ < restart_grace()) {
    Wait(absl::StrCat("no replica has the state of step ", step(), "; waiting up to ",
                      base::FormatDuration(restart_grace()),
                      " (restart_grace) for one to come back"));
  } else if (candidates.size() < record_.settings().min_replicas()) {
    Wait(TooFew(candidates.size(), record_.settings().min_replicas()));
  } else if (Gathering(candidates)) {
    Wait("waiting a moment for more replicas");
  } else if (source != nullptr) {
    return source;
  } else {
    Fail(absl::DataLossError(
        "no replica has usable state: in each, the ranks are at different steps or an update was "
        "left half done. Restart the job, with all the ranks of a replica from one checkpoint"));
  }
  return nullptr;
}

// A replica that has not asked yet, and has the last commit or is about to apply it.
const Replica* Job::ConnectedHolder() const {
  const v1::Plan& plan = record_.plan();
  for (const auto& [name, replica] : roster_.replicas()) {
    if (replica.ready || !replica.whole() || !eligible(replica)) continue;
    const bool named_holder = replica.member && *replica.member < plan.holders();
    const auto may_hold = [&](const RankState& rank) {
      if (rank.report == nullptr) return rank.entered_epoch != 0 || replica.member.has_value();
      const v1::Position& position = rank.report->position();
      if (position.damaged()) return false;
      if (position.lineage() != plan.lineage()) return named_holder && ended()->commits() == 0;
      return position.step() + (rank.report->vote().yes() ? 1 : 0) >= step();
    };
    if (std::ranges::all_of(replica.ranks, may_hold)) return &replica;
  }
  return nullptr;
}

bool Job::Gathering(const std::vector<const Replica*>& candidates) const {
  bool starting = false;
  bool live_state = false;
  for (const auto& [name, replica] : roster_.replicas()) {
    if (!replica.any_alive() || !eligible(replica)) continue;
    starting = starting || !replica.ready;
    live_state = live_state || std::ranges::any_of(replica.ranks, HasLiveState);
  }
  // Live state and no record: the store was wiped, and the rest of that run is on its way.
  const bool wiped = live_state && !record_.has_plan();
  const Duration gather = std::max(reign_.config.gather, wiped ? heartbeat_timeout() : Duration());
  const Duration longest =
      std::max(kMostGathers * gather, wiped ? straggler_timeout() : Duration());
  const Time first =
      (*std::ranges::min_element(candidates, {}, &Replica::ready_since))->ready_since;
  if (reign_.now - first >= longest) return false;
  return starting || reign_.now - last_arrival_ < gather;
}

void Job::Start(const Selection& selection, uint64_t lineage) {
  NewEpoch next = PlanEpoch(record_, selection, ++highest_epoch_, lineage);
  const std::string rollback = DescribeRollback(selection, next.plan);
  next.plan.set_rollback(base::Printable(rollback, kMaxTextBytes));
  if (const v1::PastEpoch* past = ended()) {
    for (const std::string& name : past->ending().diverged()) {
      EmitOnceStored(
          Event::Kind::kDiverged, name,
          absl::StrCat(name, " failed the audit and will be healed", DescribeDivergence()));
    }
    RetirePastEpoch();
  }

  for (Replica* member : std::exchange(members_, {})) {
    if (member != nullptr) member->member.reset();
  }
  record_.clear_members();
  for (v1::Member& member : next.members) {
    Replica* replica = members_.emplace_back(roster_.Find(member.replica()));
    replica->member = member.index();
    replica->ready = false;
    *record_.add_members() = std::move(member);
  }
  *record_.mutable_plan() = std::move(next.plan);
  record_.set_finished(false);
  record_.clear_finished_unix_ms();
  record_.clear_secret();
  for (int i = 0; i < kSecretWords; ++i) {
    absl::StrAppend(record_.mutable_secret(), absl::Hex(reign_.config.random(), absl::kZeroPad16));
  }
  ballot_.emplace(record_);
  lost_.clear();
  inherited_ = probed_ = false;
  metrics_round_ = 0;
  NoteHealsBegin();
  Wait("");

  if (!rollback.empty()) EmitOnceStored(Event::Kind::kRolledBack, "", rollback);
  EmitOnceStored(
      Event::Kind::kFormed, "",
      absl::StrCat("epoch ", record_.plan().epoch(), " starts at step ", step(), " with ",
                   NamesOf(selection.holders), selection.healers.empty() ? "" : ", healing ",
                   NamesOf(selection.healers)));
  Store();
}

std::string Job::DescribeRollback(const Selection& selection, const v1::Plan& plan) const {
  const v1::PastEpoch* past = record_.finished() ? nullptr : ended();
  const bool unknown = past != nullptr && past->ending().kind() == v1::Ending::KIND_UNKNOWN;
  if (past != nullptr && plan.lineage() != record_.plan().lineage() && (step() > 0 || unknown)) {
    return absl::StrCat("ROLLBACK: no replica was left with the state of step ", step(),
                        unknown ? " or later" : "", ", so the job goes on from step ", plan.step(),
                        ", as held by ", selection.holders[0]->name);
  }
  for (const Replica* healer : selection.healers) {
    const v1::Position& position = healer->ranks[0].report->position();
    if (position.lineage() != 0 && position.step() > plan.step()) {
      return absl::StrCat("ROLLBACK: ", healer->name, " comes back too late with step ",
                          position.step(), ", and is taken back to step ", plan.step());
    }
  }
  return "";
}

// Keeps the latest epoch's ending only for members that have yet to act on it.
void Job::RetirePastEpoch() {
  v1::PastEpoch& past = *record_.mutable_past()->rbegin();
  bool needed = false;
  for (const Replica* member : members_) {
    if (member == nullptr || member->ready) continue;
    needed = true;
    const bool all_entered = std::ranges::all_of(
        member->ranks, [&](const RankState& rank) { return rank.entered_epoch >= past.epoch(); });
    if (!all_entered && member->ranks.size() > 1) {
      *past.add_unclaimed() = record_.members(static_cast<int>(*member->member));
      *past.mutable_plan() = record_.plan();
    }
  }
  past.clear_dropped();
  if (!needed) record_.mutable_past()->RemoveLast();
  if (record_.past_size() >= kMaxPastEpochs) record_.mutable_past()->DeleteSubrange(0, 1);
}

std::string Job::DescribeDivergence() const {
  std::vector<const Replica*> ready;
  for (const Replica* member : members_) {
    if (member != nullptr && member->ready) ready.push_back(member);
  }
  const std::string difference = NameDifference(ready);
  return difference.empty() ? "" : ": " + difference;
}

absl::Status Job::FatalError(const v1::PastEpoch& past) const {
  const v1::Cause& cause = past.ending().cause();
  if (cause.kind() != v1::Cause::KIND_AUDIT) {
    return absl::AbortedError(
        absl::StrCat("step ", step(), " was aborted ", record_.settings().max_retries(),
                     " times in a row (max_retries), lastly: ", cause.text()));
  }
  return absl::DataLossError(absl::StrCat(
      cause.text(), DescribeDivergence(),
      ". Check that all the state an update depends on is registered (optimizer, scheduler, "
      "scaler), that updates are deterministic, and that per-replica state is marked as not "
      "replicated; otherwise suspect the hardware"));
}

void Job::Fail(const absl::Status& why) {
  record_.mutable_closure()->set_births_below(reign_.next_birth());
  *record_.mutable_closure()->mutable_dismissal() = MakeDismissal(why);
  if (ended() != nullptr) record_.mutable_past()->rbegin()->set_fatal(false);
  ForgiveAborts();
  EmitOnceStored(Event::Kind::kFailed, "", absl::StrCat("the job has failed: ", why.message()));
  Store();
}

void Job::Finish() {
  finishing_ = false;
  record_.set_finished(true);
  record_.set_finished_unix_ms(reign_.config.unix_ms());
  record_.mutable_past()->rbegin()->set_fatal(false);
  record_.mutable_closure()->set_births_below(
      id_.run_id.empty() ? reign_.next_birth() : std::numeric_limits<uint64_t>::max());
  *record_.mutable_closure()->mutable_dismissal() = MakeDismissal(v1::Dismissal::KIND_FINISHED);
  ForgiveAborts();
  EmitOnceStored(Event::Kind::kFinished, "", absl::StrCat("finished after ", step(), " steps"));
  Store();
}

void Job::Wait(std::string reason) {
  if (reason != waiting_for_) {
    waiting_for_ = std::move(reason);
    report_wait_at_ = waiting_for_.empty() ? kNever : reign_.now + kNotableWait;
  } else if (reign_.now >= report_wait_at_) {
    report_wait_at_ = kNever;
    Emit(Event::Kind::kWaiting, "", waiting_for_);
  }
}

}  // namespace lightship::protocol
