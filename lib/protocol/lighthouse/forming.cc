#include "lib/protocol/lighthouse/forming.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "lib/protocol/common/ledger.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

// A heal is audited in the step that follows it, and in the next, which shows what an update does
// with state that was left out.
constexpr uint64_t kStepsAuditedAfterHeal = 2;

const v1::Report& FirstReport(const Replica& replica) { return *replica.ranks[0].report; }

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

v1::Member Seat(const Replica& replica, size_t index) {
  v1::Member member;
  member.set_replica(replica.name);
  member.set_index(index);
  for (const RankState& rank : replica.ranks) *member.add_ranks() = rank.endpoint;
  return member;
}

void ShareBatches(const v1::Settings& settings, const std::vector<const Replica*>& holders,
                  bool same_lineage, NewEpoch& next) {
  std::vector<std::vector<uint64_t>> held(holders.size());
  if (same_lineage) std::ranges::transform(holders, held.begin(), [](auto* h) { return Held(*h); });
  AssignBatches(settings, held, next.plan, next.members);
  // Survivors can wait for a newcomer to compute, unless it will want their part in a collective.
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

const Replica* BestSource(const std::vector<const Replica*>& replicas) {
  const Replica* best = nullptr;
  std::pair<uint64_t, bool> highest;
  for (const Replica* replica : replicas) {
    const std::optional<v1::Position> position = PositionOf(*replica);
    if (!position) continue;
    const std::pair height(position->step(), position->lineage() != 0);
    if (best == nullptr || height > highest) std::tie(best, highest) = std::pair(replica, height);
  }
  return best;
}

Selection Select(const v1::Settings& settings, Selection all, bool admit_healers, Time now) {
  const auto held_back = [&](const Replica* replica) {
    return now < replica->reputation.held_until;
  };
  const auto precedence = [&](const Replica* replica) {
    return std::tuple(held_back(replica), replica->member.value_or(kMaxReplicas),
                      replica->ready_since);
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
  fill(&Selection::healers, false, admit_healers ? most : least);
  fill(&Selection::holders, true, least);
  fill(&Selection::healers, true, least);
  return chosen;
}

NewEpoch PlanEpoch(const v1::JobRecord& record, const Selection& selection, uint64_t epoch,
                   uint64_t lineage) {
  const bool same_lineage = lineage == record.plan().lineage();
  const v1::Report& source = FirstReport(*selection.holders[0]);
  const size_t holders = selection.holders.size();
  NewEpoch next;
  v1::Plan& plan = next.plan;
  plan.set_history(record.history());
  plan.set_epoch(epoch);
  plan.set_lineage(lineage);
  plan.set_step(source.position().step());
  *plan.mutable_ledger() = source.join().ledger();
  plan.set_members(selection.size());
  plan.set_holders(holders);
  plan.set_heal_only(!selection.healers.empty() &&
                     (!same_lineage || holders < record.settings().min_replicas() ||
                      !std::ranges::all_of(selection.healers, &Replica::overlapped_heal)));

  for (const Replica* holder : selection.holders) {
    v1::Member& member = next.members.emplace_back(Seat(*holder, next.members.size()));
    if (same_lineage && holder->member) {
      member.set_healed_until(record.members(static_cast<int>(*holder->member)).healed_until());
    }
  }
  for (const Replica* healer : selection.healers) {
    v1::Member& member = next.members.emplace_back(Seat(*healer, next.members.size()));
    // Turning with the epoch gives a second attempt another donor.
    member.set_donor((member.index() + epoch / 2) % holders);
    member.set_healed_until(plan.step() + kStepsAuditedAfterHeal);
  }
  for (const v1::Member& member : next.members) {
    plan.set_audit_until(std::max(plan.audit_until(), member.healed_until()));
  }
  if (!plan.heal_only()) ShareBatches(record.settings(), selection.holders, same_lineage, next);
  return next;
}

}  // namespace lightship::protocol
