#include "lib/protocol/lighthouse/planner.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "lib/protocol/common/ledger.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/speeds.h"

namespace lightship::protocol {
namespace {

// A heal is audited in the step that follows it, and in the next, which shows what an update does
// with state that was left out.
constexpr uint64_t kStepsAuditedAfterHeal = 2;

const v1::Report& FirstReport(const Replica& replica) {
  // Every rank of a ready replica has a report, with a request to join in it.
  INVARIANT(replica.ready);
  return *replica.ranks[0].report;
}

bool Spoiled(const Replica& replica) {
  return std::ranges::any_of(replica.ranks,
                             [](const RankState& rank) { return rank.report->join().spoiled(); });
}

// The batches that all the replica's ranks had in the aborted step.
std::vector<uint64_t> Held(const Replica& replica) {
  const auto& held = FirstReport(replica).join().held();
  for (const RankState& rank : replica.ranks) {
    if (!std::ranges::equal(rank.report->join().held(), held)) return {};
  }
  return {held.begin(), held.end()};
}

v1::Member MakeMember(const Replica& replica, size_t index) {
  v1::Member member;
  member.set_replica(replica.name);
  member.set_index(index);
  for (const RankState& rank : replica.ranks) *member.add_ranks() = rank.endpoint;
  return member;
}

void ShareBatches(const JobView& job, const std::vector<const Replica*>& holders, bool same_lineage,
                  NewEpoch& next) {
  const v1::Settings& settings = job.settings();
  std::vector<std::vector<uint64_t>> held(holders.size());
  if (same_lineage) std::ranges::transform(holders, held.begin(), [](auto* h) { return Held(*h); });
  AssignBatches(settings, held, next.plan, next.members, SharesBySpeed(job, holders));
  // Survivors that have kept their gradients can just wait while a newcomer computes. But with
  // global_batches, or with collectives of the trainer's own, all must go through the step again.
  const bool all_or_none =
      settings.global_batches() > 0 || std::ranges::any_of(holders, [](const Replica* holder) {
        return std::ranges::any_of(holder->ranks, [](const RankState& rank) {
          return rank.report->join().own_collectives();
        });
      });
  for (size_t i = 0; i < holders.size(); ++i) {
    v1::Member& member = next.members[i];
    const bool spoiled = Spoiled(*holders[i]);
    if (spoiled) member.set_kept(false);
    const int in_hand = member.kept() ? static_cast<int>(held[i].size()) : 0;
    const bool missing = all_or_none && member.first_batches_size() > in_hand;
    if (spoiled || missing) next.plan.set_recompute(true);
  }
}

// The latest epoch's ending is kept only for members that have yet to act on it.
std::optional<v1::PastEpoch> EndingToKeep(const JobView& job) {
  std::optional<v1::PastEpoch> kept;
  for (const Replica* member : job.members.replicas()) {
    if (member == nullptr || member->ready) continue;
    if (!kept) kept.emplace(*job.ending()).clear_dropped();
    const bool all_entered = std::ranges::all_of(
        member->ranks, [&](const RankState& rank) { return rank.entered_epoch >= kept->epoch(); });
    if (!all_entered && member->ranks.size() > 1) {
      *kept->add_unclaimed() = MemberAt(job.record(), *member->member);
      *kept->mutable_plan() = job.plan();
    }
  }
  return kept;
}

}  // namespace

std::optional<v1::Position> PositionOf(const Replica& replica) {
  const v1::Position& first = FirstReport(replica).position();
  for (const RankState& rank : replica.ranks) {
    const v1::Position& position = rank.report->position();
    if (position.damaged() || position.lineage() != first.lineage() ||
        position.step() != first.step()) {
      return std::nullopt;
    }
  }
  return first;
}

const Replica* BestSource(const std::vector<const Replica*>& replicas, Time now) {
  const Replica* best = nullptr;
  std::tuple<uint64_t, bool, bool> highest;
  for (const Replica* replica : replicas) {
    const std::optional<v1::Position> position = PositionOf(*replica);
    if (!position) continue;
    const std::tuple height(position->step(), position->lineage() != 0,
                            !replica->reputation.held(now));
    if (best == nullptr || height > highest) std::tie(best, highest) = std::pair(replica, height);
  }
  return best;
}

bool IsAheadFromBeforeWipe(const JobView& job, const Replica& replica) {
  const std::optional<v1::Position> position = PositionOf(replica);
  return position && position->lineage() != 0 && position->step() > job.step() &&
         job.record().has_plan() && FirstReport(replica).history() != job.record().history();
}

Selection Select(const v1::Settings& settings, Selection all, bool admit_healers, Time now) {
  const auto held_back = [&](const Replica* replica) { return replica->reputation.held(now); };
  const auto precedence = [&](const Replica* replica) {
    return std::tuple(held_back(replica), replica->needs_link_test(now),
                      replica->member.value_or(kMaxReplicas), replica->ready_since);
  };
  std::ranges::stable_sort(all.holders, {}, precedence);
  std::ranges::stable_sort(all.healers, {}, precedence);

  Selection chosen;
  const auto fill = [&](auto list, bool take_held_back, size_t up_to) {
    for (size_t next = (chosen.*list).size(); next < (all.*list).size(); ++next) {
      const Replica* replica = (all.*list)[next];
      if (chosen.size() >= up_to || (held_back(replica) && !take_held_back)) return;
      (chosen.*list).push_back(replica);
    }
  };
  const size_t least = settings.min_replicas();
  const size_t most = MostMembers(settings);
  fill(&Selection::holders, false, most);
  fill(&Selection::holders, true, 1);
  const size_t tested = std::ranges::count_if(all.healers, [&](const Replica* healer) {
    return !held_back(healer) && !healer->needs_link_test(now);
  });
  fill(&Selection::healers, false,
       admit_healers ? std::clamp(chosen.size() + tested, least, std::max(least, most)) : least);
  fill(&Selection::holders, true, least);
  fill(&Selection::healers, true, least);
  // Where two holders have computed the same batch the earlier keeps it, which must be a survivor.
  std::ranges::stable_sort(chosen.holders, {}, [](const Replica* holder) {
    return holder->member.value_or(kMaxReplicas);
  });
  return chosen;
}

std::vector<LinkSurvey::Entrant> NewcomersToTest(const JobView& job) {
  std::vector<LinkSurvey::Entrant> entrants;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (job.admission.IsNewcomer(replica) && !replica.member &&
        replica.needs_link_test(job.now())) {
      entrants.push_back({&replica});
    }
  }
  if (entrants.empty()) return entrants;
  for (const Replica* member : job.members.replicas()) {
    if (job.members.survives(member)) entrants.push_back({member, /*trusted=*/true});
  }
  return entrants;
}

NewEpoch PlanEpoch(const JobView& job, const Selection& selection, uint64_t lineage) {
  INVARIANT(!selection.holders.empty());
  const v1::JobRecord& record = job.record();
  const uint64_t epoch = std::max(record.plan().epoch(), job.roster.highest_epoch()) + 1;
  const bool same_lineage = lineage == record.plan().lineage();
  const v1::Report& source = FirstReport(*selection.holders[0]);
  const size_t holders = selection.holders.size();
  NewEpoch next{.previous = EndingToKeep(job)};
  v1::Plan& plan = next.plan;
  plan.set_history(record.history());
  plan.set_epoch(epoch);
  plan.set_lineage(lineage);
  plan.set_step(source.position().step());
  *plan.mutable_ledger() = source.join().ledger();
  plan.set_members(selection.size());
  plan.set_holders(holders);
  plan.set_heal_only(!selection.healers.empty() &&
                     (!same_lineage || selection.handover ||
                      holders < record.settings().min_replicas() ||
                      !std::ranges::all_of(selection.healers, &Replica::overlapped_heal)));

  for (const Replica* holder : selection.holders) {
    v1::Member& member = next.members.emplace_back(MakeMember(*holder, next.members.size()));
    if (same_lineage && holder->member) {
      member.set_healed_until(MemberAt(record, *holder->member).healed_until());
    }
  }
  for (const Replica* healer : selection.healers) {
    v1::Member& member = next.members.emplace_back(MakeMember(*healer, next.members.size()));
    // The choice depends on the epoch, so that a heal that failed gets another donor next time.
    member.set_donor((member.index() + epoch / 2) % holders);
    member.set_healed_until(plan.step() + kStepsAuditedAfterHeal);
  }
  for (const v1::Member& member : next.members) {
    plan.set_audit_until(std::max(plan.audit_until(), member.healed_until()));
  }
  // Nothing but their positions says that the holders of a new lineage have equal state.
  if (!same_lineage && holders > 1) plan.set_audit_until(plan.step() + kStepsAuditedAfterHeal);
  if (!plan.heal_only()) ShareBatches(job, selection.holders, same_lineage, next);
  plan.set_rollback(base::Printable(DescribeRollback(job, selection, plan), kMaxTextBytes));
  // A lineage is a chain of commits without a break.
  INVARIANT(!same_lineage || plan.step() == job.step());
  return next;
}

std::string DescribeRollback(const JobView& job, const Selection& selection, const v1::Plan& plan) {
  const v1::PastEpoch* ending = job.record().finished() ? nullptr : job.ending();
  const bool unknown = ending != nullptr && ending->ending().kind() == v1::Ending::KIND_UNKNOWN;
  if (ending != nullptr && IsAheadFromBeforeWipe(job, *selection.holders[0])) {
    return absl::StrCat("ROLLBACK: ", selection.holders[0]->name, " comes back with step ",
                        plan.step(), " from before the store was wiped, so the job goes on from ",
                        "there, and gives up its own step ", job.step());
  }
  if (ending != nullptr && plan.lineage() != job.plan().lineage() && (job.step() > 0 || unknown)) {
    return absl::StrCat("ROLLBACK: no replica was left with the state of step ", job.step(),
                        unknown ? " or later" : "", ", so the job goes on from step ", plan.step(),
                        ", as held by ", selection.holders[0]->name);
  }
  for (const Replica* healer : selection.healers) {
    const v1::Position& position = FirstReport(*healer).position();
    if (position.lineage() != 0 && position.step() > plan.step()) {
      return absl::StrCat("ROLLBACK: ", healer->name, " comes back too late with step ",
                          position.step(), ", and is taken back to step ", plan.step());
    }
  }
  return "";
}

}  // namespace lightship::protocol
