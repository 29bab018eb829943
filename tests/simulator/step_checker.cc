#include "tests/simulator/step_checker.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"

namespace lightship::sim {
namespace {

History::Key KeyOf(const Attempt& attempt) {
  return {attempt.quorum.plan().history(), attempt.quorum.plan().epoch()};
}

std::string Where(const Attempt& attempt) {
  return absl::StrCat("epoch ", attempt.quorum.plan().epoch(), " round ", attempt.round, ": ");
}

std::string List(const std::vector<uint64_t>& batches) {
  return absl::StrCat("[", absl::StrJoin(batches, " "), "]");
}

std::vector<uint64_t> LowestUnused(const Model& model, size_t count) {
  std::vector<uint64_t> lowest;
  for (uint64_t batch = 0; lowest.size() < count; ++batch) {
    if (!model.has_used(batch)) lowest.push_back(batch);
  }
  return lowest;
}

}  // namespace

StepChecker::Round& StepChecker::RoundOf(const Attempt& attempt) {
  Round& round = rounds_[{KeyOf(attempt), attempt.round}];
  const size_t voters = size_t{attempt.quorum.plan().members()} * settings_.ranks_per_replica();
  if (round.voters.size() < voters) round.voters.resize(voters);
  return round;
}

StepChecker::Voter& StepChecker::VoterOf(const Attempt& attempt) {
  const uint32_t member = attempt.quorum.member().index();
  return RoundOf(attempt).voters[member * settings_.ranks_per_replica() + attempt.lane];
}

void StepChecker::OnRound(const Attempt& attempt, std::vector<uint64_t> batches) {
  const v1::Plan& plan = attempt.quorum.plan();
  const uint32_t member = attempt.quorum.member().index();
  if (attempt.round == 0 &&
      std::exchange(last_epoch_[&attempt.rank], plan.epoch()) >= plan.epoch()) {
    history_.Breach(kEpochsGrow, attempt.rank.name(), " goes back to epoch ", plan.epoch());
  }
  if (plan.heal_only()) return;
  if (member >= plan.holders() && !batches.empty()) {
    history_.Breach(kEveryBatchOnce, Where(attempt), attempt.rank.name(),
                    " has batches, but is no contributor");
  }
  if (attempt.round == 0 && member < plan.holders()) CheckRetry(attempt, batches);
  work_[&attempt.rank] = {KeyOf(attempt), attempt.round,
                          plan.lineage(), plan.step() + attempt.round,
                          member,         std::move(batches)};
}

void StepChecker::CheckRetry(const Attempt& attempt, const std::vector<uint64_t>& batches) {
  const v1::Plan& plan = attempt.quorum.plan();
  const bool kept = attempt.quorum.member().kept();
  const auto found = work_.find(&attempt.rank);
  if (found == work_.end() || found->second.lineage != plan.lineage() ||
      found->second.step != plan.step() || found->second.batches.empty()) {
    if (kept)
      history_.Breach(kNoLostWork, Where(attempt), attempt.rank.name(), " has none to keep");
    return;
  }
  const Work& work = found->second;
  const auto voters = rounds_[{work.epoch, work.round}].voters.begin() +
                      static_cast<ptrdiff_t>(work.member) * settings_.ranks_per_replica();
  const bool spoiled =
      std::any_of(voters, voters + settings_.ranks_per_replica(), std::mem_fn(&Voter::spoiled));
  const bool same_batches = std::ranges::includes(batches, work.batches);
  if (kept) history_.world.Reach(Path::kBatchesKept);
  if (kept && (spoiled || !same_batches)) {
    history_.Breach(kNoLostWork, Where(attempt), attempt.rank.name(), " keeps useless gradients");
  }
  // A replica that has missed an epoch is no survivor.
  const History::Epoch* before = history_.Find(work.epoch.first, work.epoch.second);
  if (before == nullptr || !before->ending || work.epoch.second + 1 != plan.epoch()) return;
  const bool mismatch = before->ending->ending().cause().kind() == v1::Cause::KIND_MISMATCH;
  if (!same_batches || (!kept && !spoiled && !mismatch)) {
    history_.Breach(kNoLostWork, Where(attempt), attempt.rank.name(), " computed ",
                    List(work.batches), " and must now compute ", List(batches));
  }
}

void StepChecker::OnHealed(const Attempt& attempt) {
  history_.world.Reach(attempt.quorum.plan().heal_only() ? Path::kBlockingHeal
                                                         : Path::kOverlappedHeal);
  work_.erase(&attempt.rank);
}

void StepChecker::OnRolling(const Attempt& attempt) {
  rolled_ = true;
  work_.erase(&attempt.rank);
}

void StepChecker::OnSpoiled(const Attempt& attempt) { VoterOf(attempt).spoiled = true; }

void StepChecker::OnVoting(const Attempt& attempt, const Model& model, bool hashed, bool sample) {
  Voter& voter = VoterOf(attempt);
  voter.flips = model.visible_flips(sample);
  voter.hashed = hashed;
  voter.sample = sample;
}

// Only an epoch that was planned before the rank asked for it may be wrong about that.
void StepChecker::OnNamedWithoutState(const Attempt& attempt, bool refused) {
  const History::Epoch* epoch = history_.Find(KeyOf(attempt).first, KeyOf(attempt).second);
  history_.world.Reach(Path::kNamedWithoutState);
  if (!refused || (epoch != nullptr && !epoch->taken_up)) {
    history_.Breach(kPartialIsNoHolder, Where(attempt), attempt.rank.name(),
                    " is named as a holder");
  }
}

void StepChecker::OnUsedAsWhole(const Process& rank, const Model& model, const char* how) {
  if (model.partial) history_.Breach(kPartialIsNoHolder, rank.name(), " ", how);
}

void StepChecker::OnVote(const Attempt& attempt, bool yes) {
  if (std::exchange(VoterOf(attempt).vote, yes) == !yes) {
    history_.Breach(kUnanimous, Where(attempt), attempt.rank.name(), " changes its vote");
  }
}

void StepChecker::OnVerdict(const Attempt& attempt, bool commit, bool forgotten) {
  History::Epoch* epoch = history_.Find(KeyOf(attempt).first, KeyOf(attempt).second);
  if (epoch == nullptr) return history_.Breach(kStoredFirst, Where(attempt), "not in the store");
  Round& round = RoundOf(attempt);
  const std::optional<v1::PastEpoch>& ending = epoch->ending;
  const bool stored_as_commit = ending && attempt.round < ending->commits();
  if (commit) {
    CheckCommit(attempt, *epoch);
    round.committed = &attempt.rank;
  } else if (stored_as_commit && VoterOf(attempt).vote != true &&
             epoch->dropped_in_failover(attempt.quorum.member().replica())) {
    history_.world.Reach(Path::kFalseForDroppedRank);
  } else if (!forgotten) {
    round.refused = &attempt.rank;
    if (stored_as_commit) {
      history_.Breach(kOneVerdict, Where(attempt), attempt.rank.name(), " is refused a commit");
    }
  }
  if (round.committed != nullptr && round.refused != nullptr) {
    history_.Breach(kOneVerdict, Where(attempt), round.committed->name(), " got true and ",
                    round.refused->name(), " got false");
  }
}

void StepChecker::OnMetrics(const Attempt& attempt, const std::vector<v1::Metric>& metrics) {
  const History::Epoch* epoch = history_.Find(KeyOf(attempt).first, KeyOf(attempt).second);
  if (epoch == nullptr) return;
  const size_t voters = RoundOf(attempt).voters.size();
  if (metrics.size() == 1 && metrics[0].value() == static_cast<double>(voters)) return;
  const bool votes_lost = epoch->commit_without_votes == attempt.round + 1;
  if (metrics.empty() && (votes_lost || any_released_)) return;
  history_.Breach(kMetricsHeard, Where(attempt), attempt.rank.name(), " has none, or wrong ones");
}

void StepChecker::CheckCommit(const Attempt& attempt, History::Epoch& epoch) {
  epoch.commits_heard = std::max(epoch.commits_heard, attempt.round + 1);
  if (epoch.ending && epoch.ending->commits() <= attempt.round &&
      epoch.ending->ending().kind() != v1::Ending::KIND_UNKNOWN) {
    history_.Breach(kEndingStands, Where(attempt), attempt.rank.name(), " commits past the end");
  }
  const Round& round = RoundOf(attempt);
  if (round.committed != nullptr) return;
  bool unanimous = true;
  for (size_t voter = 0; voter < epoch.members.size() * settings_.ranks_per_replica(); ++voter) {
    if (voter < round.voters.size() && round.voters[voter].vote == true) continue;
    unanimous = false;
    const std::string& replica = epoch.members[voter / settings_.ranks_per_replica()].replica();
    if (!epoch.dropped_in_failover(replica) || attempt.round + 1 != epoch.ending->commits()) {
      history_.Breach(kUnanimous, Where(attempt), "committed without the yes of ", replica);
    }
  }
  if (!unanimous) history_.world.Reach(Path::kCommitInDoubt);
  // A new lighthouse cannot compare the hashes of ranks that it has not heard.
  if (!epoch.ending || epoch.ending_term == epoch.term) CheckAudit(attempt);
}

void StepChecker::CheckAudit(const Attempt& attempt) {
  const v1::Plan& plan = attempt.quorum.plan();
  const uint32_t every = settings_.audit_every();
  const uint32_t whole = plan.members() - plan.rolling();
  if (plan.heal_only() || whole < 2) return;
  const bool healing = plan.holders() + plan.spares() < whole && attempt.round == 0;
  const bool after_heal =
      healing ? !plan.chunks() : plan.step() + attempt.round < plan.audit_until();
  const bool due = every != 0 && ((plan.step() + attempt.round) % every == 0 || after_heal);
  const std::vector<Voter>& voters = RoundOf(attempt).voters;
  const uint32_t lanes = settings_.ranks_per_replica();
  // By lane, and by whether the hash is of a sample. Hashes of different kinds cannot be compared.
  std::map<std::pair<size_t, bool>, uint64_t> flips;
  for (size_t index = 0; index < size_t{whole} * lanes; ++index) {
    const Voter& voter = voters[index];
    if (due && !voter.hashed) history_.Breach(kAudited, Where(attempt), "a vote has no hash");
    if (!voter.hashed) continue;
    if (flips.try_emplace({index % lanes, voter.sample}, voter.flips).first->second !=
        voter.flips) {
      history_.Breach(kAudited, Where(attempt), "committed although the replicas differ");
    }
  }
  if (flips.size() > lanes) history_.world.Reach(Path::kAuditOfBothKinds);
}

void StepChecker::OnWentOn(const Attempt& attempt, bool went_on) {
  Round& round = RoundOf(attempt);
  (went_on ? round.went_on : round.stopped) = &attempt.rank;
  if (round.went_on != nullptr && round.stopped != nullptr) {
    history_.Breach(kOneContinuation, Where(attempt), round.went_on->name(), " went on and ",
                    round.stopped->name(), " asked for a new epoch");
  }
}

// A skipped collective shows only against other replicas, and rule 5 may commit without them.
void StepChecker::OnNothingToApply(const Attempt& attempt, bool skipped) {
  const History::Epoch* epoch = history_.Find(KeyOf(attempt).first, KeyOf(attempt).second);
  if (skipped && epoch != nullptr && epoch->dropped_in_failover(epoch->members[0].replica()))
    return;
  history_.Breach(kUnanimous, Where(attempt), attempt.rank.name(), " has no reduced gradient");
}

void StepChecker::OnUpdate(const Attempt& attempt, const Model& model,
                           std::vector<uint64_t> batches) {
  const v1::Plan& plan = attempt.quorum.plan();
  std::ranges::sort(batches);
  const size_t count = settings_.global_batches() > 0
                           ? settings_.global_batches()
                           : size_t{settings_.batches_per_replica()} * plan.holders();
  const bool fresh = std::ranges::adjacent_find(batches) == batches.end() &&
                     std::ranges::none_of(batches, [&](uint64_t b) { return model.has_used(b); });
  // Only a retry may skip an index, and only when the global batch follows the quorum.
  const bool may_skip = attempt.round == 0 && settings_.global_batches() == 0;
  if (!fresh || batches.size() != count || (!may_skip && batches != LowestUnused(model, count))) {
    history_.Breach(kEveryBatchOnce, Where(attempt), "the update is from ", List(batches));
  }
  if (!batches.empty() && batches[0] < model.used.size()) {
    history_.world.Reach(Path::kBatchesReturned);
  }
  const auto [first, added] = updates_.try_emplace({plan.lineage(), model.step}, batches);
  if (first->second != batches) {
    history_.Breach(kEveryBatchOnce, Where(attempt), "step ", model.step, " is from both ",
                    List(first->second), " and ", List(batches));
  }
}

void StepChecker::OnState(const Process& rank, uint32_t lane, const v1::Position& position,
                          const Model& model) {
  if (position.step() != model.step) {
    history_.Breach(kEqualState, rank.name(), " has step ", model.step, " and claims step ",
                    position.step());
  }
  if (!position.damaged()) OnUsedAsWhole(rank, model, "reports its state as whole");
  if (position.lineage() == 0 || model.partial) return;
  const auto [first, added] =
      shards_.try_emplace({position.lineage(), model.step, lane}, Shard{model.chain, &rank});
  if (first->second.chain != model.chain) {
    history_.Breach(kEqualState, rank.name(), " and ", first->second.rank->name(),
                    " differ at step ", model.step);
  }
}

// An index that is neither in an update nor in the ledger would be a gap for ever.
void StepChecker::OnLedger(const Process& rank, const v1::Ledger& ledger, const Model& model) {
  const auto unused = static_cast<int>(std::count(model.used.begin(), model.used.end(), false));
  if (ledger.next() != model.used.size() || ledger.returned_size() != unused ||
      std::ranges::any_of(ledger.returned(), [&](uint64_t b) { return model.has_used(b); })) {
    history_.Breach(kEveryBatchOnce, rank.name(), " has a wrong ledger at step ", model.step, ": ",
                    ledger.ShortDebugString());
  }
}

void StepChecker::OnError(const Process& rank, const absl::Status& error, bool restarted) {
  const auto says = [&](const char* text) { return absl::StrContains(error.message(), text); };
  if (says("a newer process")) history_.world.Reach(Path::kRetired);
  const bool deserved =
      (says("a newer process") && restarted) ||
      (says("max_retries") && history_.most_aborts >= settings_.max_retries() &&
       (!settings_.max_retries_unset() || odd_collectives_ >= settings_.max_retries())) ||
      (says("keeps running other collectives") && odd_collectives_ >= 2) ||
      (says("audit at step") && bit_flipped_) ||
      (says("cannot be learned") && (history_.any_unknown || restarted)) ||
      (says("no replica has usable state") &&
       (bit_flipped_ || rolled_ || settings_.ranks_per_replica() > 1));
  if (!deserved) history_.Breach(kNoNeedlessError, rank.name(), ": ", error.ToString());
}

}  // namespace lightship::sim
