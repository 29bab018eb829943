#include "lib/protocol/lighthouse/planner.h"

#include <algorithm>
#include <array>
#include <map>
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
  INVARIANT(replica.ranks[0].report != nullptr);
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
  // An epoch that is planned ahead follows a commit, which leaves nothing to keep or to throw away.
  const bool asked = !job.running();
  if (same_lineage && asked) {
    std::ranges::transform(holders, held.begin(), [](auto* h) { return Held(*h); });
  }
  AssignBatches(settings, held, next.plan, next.members, SharesBySpeed(job, holders));
  // Survivors that have kept their gradients can just wait while a newcomer computes. But with
  // global_batches, or with collectives of the trainer's own, all must go through the step again.
  const bool own_collectives =
      asked && std::ranges::any_of(holders, [](const Replica* holder) {
        return std::ranges::any_of(holder->ranks, [](const RankState& rank) {
          return rank.report->join().own_collectives();
        });
      });
  const bool all_or_none = settings.global_batches() > 0 || own_collectives;
  // A member without batches always goes through the step again.
  if (own_collectives && next.members.size() > holders.size()) next.plan.set_recompute(true);
  for (size_t i = 0; i < holders.size(); ++i) {
    v1::Member& member = next.members[i];
    const bool spoiled = asked && Spoiled(*holders[i]);
    if (spoiled) member.set_kept(false);
    const int in_hand = member.kept() ? static_cast<int>(held[i].size()) : 0;
    const bool missing = all_or_none && member.first_batches_size() > in_hand;
    if (spoiled || missing) next.plan.set_recompute(true);
  }
}

bool AllOffer(const Selection& selection, bool RankState::* capability) {
  const auto all_have = [&](const std::vector<const Replica*>& replicas) {
    return std::ranges::all_of(replicas, [&](const Replica* replica) {
      return std::ranges::all_of(replica->ranks, capability);
    });
  };
  return all_have(selection.holders) && all_have(selection.spares) && all_have(selection.healers);
}

// Whether all the replica's ranks come from one epoch, in which `group` has not failed on any.
bool CanKeep(const Replica& replica, const v1::Progress& (v1::Report::*group)() const) {
  const v1::Report& first = FirstReport(replica);
  return first.epoch() != 0 && std::ranges::all_of(replica.ranks, [&](const RankState& rank) {
           const v1::Report& report = *rank.report;
           return rank.changes_quickly && report.history() == first.history() &&
                  report.epoch() == first.epoch() && !(report.*group)().failed();
         });
}

// Marks the groups that go on into `next`, which has `members`.
void KeepGroups(const JobView& job, const std::vector<const Replica*>& members, NewEpoch& next) {
  bool lanes = members.size() == job.plan().members();
  for (uint32_t index = 0; index < members.size(); ++index) {
    const Replica& member = *members[index];
    // A member of the running epoch is about to come from that, whatever it last reported.
    const bool stays = job.running() && member.member;
    next.members[index].set_keeps_replica_group(stays || CanKeep(member, &v1::Report::replica));
    lanes =
        lanes && member.member == index &&
        (stays || (CanKeep(member, &v1::Report::lane) && CanKeep(member, &v1::Report::gradients)));
  }
  next.plan.set_keeps_lane_groups(lanes);
}

bool IsAtJobsStep(const JobView& job, const v1::Report& report) {
  return report.position().lineage() == job.plan().lineage() &&
         report.position().step() == job.step();
}

// Whether a replica that lacks the state would roll in the attempt at `step`, and not be healed. No
// replica rolls in the last step of its loop, so that the code after a loop sees whole state.
bool WantsToRoll(const JobView& job, const Replica& replica, uint64_t step) {
  const auto caught_up = [&](const RankState& rank) {
    return rank.report != nullptr && rank.report->caught_up() && IsAtJobsStep(job, *rank.report);
  };
  const auto last_step = [&](const RankState& rank) {
    return rank.report != nullptr && rank.report->has_until() && step + 1 >= rank.report->until();
  };
  return replica.rolling_heal && !std::ranges::all_of(replica.ranks, caught_up) &&
         std::ranges::none_of(replica.ranks, last_step);
}

bool HealsBesideStep(const Replica* healer) {
  return healer->overlapped_heal ||
         (healer->rolling_heal && !FirstReport(*healer).last_heal_blocks());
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

bool KeptOutByCordon(const JobView& job, const Replica& replica) {
  if (!job.roster.cordoned(replica) || job.members.survives(&replica)) return false;
  const std::optional<v1::Position> position = PositionOf(replica);
  if (!position || position->lineage() == 0) return true;
  if (IsAheadFromBeforeWipe(job, replica)) return false;
  if (job.running()) return true;
  const auto latest = [&](const v1::Position& state) {
    return job.record().has_plan() && state.lineage() == job.plan().lineage() &&
           state.step() >= job.step();
  };
  if (latest(*position)) return false;
  // It lacks the last commit, but its state may still be the best if every holder is lost.
  return std::ranges::any_of(job.roster.replicas(), [&](const auto& entry) {
    const Replica& other = entry.second;
    if (!other.ready || !job.roster.eligible(other)) return false;
    const std::optional<v1::Position> theirs = PositionOf(other);
    if (!theirs || (theirs->lineage() == 0 && job.roster.cordoned(other))) return false;
    return latest(*theirs) || theirs->step() > position->step();
  });
}

Selection Select(const v1::Settings& settings, Selection all,
                 absl::FunctionRef<bool(const Replica&)> welcome, Time now) {
  const auto held_back = [&](const Replica* replica) { return replica->reputation.held(now); };
  const auto precedence = [&](const Replica* replica) {
    return std::tuple(held_back(replica), replica->needs_link_test(now),
                      replica->member.value_or(kMaxReplicas), replica->ready_since);
  };
  const auto sound = [&](const Replica* replica) {
    return !held_back(replica) && !replica->needs_link_test(now);
  };
  const auto gets_in = [&](const Replica* healer) { return sound(healer) && welcome(*healer); };
  std::ranges::stable_sort(all.holders, {}, precedence);
  std::ranges::stable_sort(all.healers, {}, precedence);
  std::ranges::stable_partition(all.healers, gets_in);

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
  const size_t admitted = std::ranges::count_if(all.healers, gets_in);
  fill(&Selection::healers, false,
       std::clamp(chosen.size() + admitted, least, std::max(least, most)));
  fill(&Selection::holders, true, least);
  fill(&Selection::healers, true, least);

  const auto add_hot = [&](const Replica* replica, std::vector<const Replica*>& list) {
    if (replica->hot_spare && chosen.size() < MostReplicas(settings)) list.push_back(replica);
  };
  for (size_t i = chosen.holders.size(); i < all.holders.size(); ++i) {
    // After an abort the members' links may be in doubt. They are then tested with the rest.
    const Replica* holder = all.holders[i];
    if (!held_back(holder) && (holder->member || sound(holder))) add_hot(holder, chosen.spares);
  }
  for (size_t i = chosen.healers.size(); i < admitted; ++i) add_hot(all.healers[i], chosen.healers);
  // Where two holders have computed the same batch the earlier keeps it, which must be a survivor.
  std::ranges::stable_sort(chosen.holders, {}, [](const Replica* holder) {
    return holder->member.value_or(kMaxReplicas);
  });
  return chosen;
}

bool HasRolledAlong(const JobView& job, const Replica& replica) {
  return std::ranges::all_of(replica.ranks, [&](const RankState& rank) {
    return (rank.report->rolling() || rank.report->caught_up()) && IsAtJobsStep(job, *rank.report);
  });
}

bool RollingIsOver(const JobView& job) {
  for (uint32_t index = HoldersAfter(job.plan(), 1); index < job.plan().members(); ++index) {
    const Replica* member = job.members.replicas()[index];
    if (member != nullptr && !WantsToRoll(job, *member, job.step() + 1)) return true;
  }
  return false;
}

std::string DescribeMembers(const JobView& job) {
  std::map<Part, std::vector<const Replica*>> by_part;
  for (const Replica* member : job.members.replicas()) {
    by_part[PartOf(job.plan(), *member->member)].push_back(member);
  }
  std::string text;
  for (const auto& [part, members] : by_part) {
    constexpr std::array kIntroductions = {"", ", followed by ", ", healing ", ", rolling in "};
    absl::StrAppend(&text, kIntroductions[static_cast<int>(part)], NamesOf(members));
  }
  return text;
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

std::optional<v1::PastEpoch> EndingToKeep(const JobView& job, const v1::PastEpoch& ending) {
  std::optional<v1::PastEpoch> kept;
  for (const Replica* member : job.members.replicas()) {
    if (member == nullptr || member->ready) continue;
    if (!kept) kept.emplace(ending).clear_dropped();
    const bool all_entered = std::ranges::all_of(
        member->ranks, [&](const RankState& rank) { return rank.entered_epoch >= kept->epoch(); });
    if (!all_entered && member->ranks.size() > 1) {
      *kept->add_unclaimed() = MemberAt(job.record(), *member->member);
      *kept->mutable_plan() = job.plan();
    }
  }
  return kept;
}

NewEpoch PlanEpoch(const JobView& job, const Selection& selection, uint64_t lineage) {
  INVARIANT(!selection.holders.empty());
  const v1::JobRecord& record = job.record();
  const uint64_t epoch = std::max(record.plan().epoch(), job.roster.highest_epoch()) + 1;
  const bool same_lineage = lineage == record.plan().lineage();
  const size_t holders = selection.holders.size();
  NewEpoch next;
  if (job.ending() != nullptr) next.previous = EndingToKeep(job, *job.ending());
  v1::Plan& plan = next.plan;
  plan.set_history(record.history());
  plan.set_epoch(epoch);
  plan.set_lineage(lineage);
  plan.set_lineage_goes_on(same_lineage);
  if (job.running()) {
    plan.set_step(job.step() + 1);
    *plan.mutable_ledger() = LedgerAfter(job.plan(), job.commits() + 1);
  } else {
    const v1::Report& source = FirstReport(*selection.holders[0]);
    plan.set_step(source.position().step());
    *plan.mutable_ledger() = source.join().ledger();
  }
  plan.set_holders(holders);
  plan.set_spares(selection.spares.size());
  plan.set_chunks(AllOffer(selection, &RankState::has_chunks));
  plan.set_stripes(AllOffer(selection, &RankState::has_stripes));

  const bool cannot_step =
      !same_lineage || selection.handover || holders < record.settings().min_replicas();
  std::vector<const Replica*> joiners = selection.healers;
  const auto rolling = std::ranges::stable_partition(joiners, [&](const Replica* joiner) {
    return cannot_step || !plan.chunks() || !WantsToRoll(job, *joiner, plan.step());
  });
  const auto healers_end = rolling.begin();
  plan.set_heal_only(healers_end != joiners.begin() &&
                     (cannot_step || !std::all_of(joiners.begin(), healers_end, HealsBesideStep)));
  // Those that roll miss nothing by sitting out an epoch that has no step.
  plan.set_rolling(plan.heal_only() ? 0 : rolling.size());
  if (plan.heal_only()) joiners.erase(healers_end, joiners.end());
  plan.set_members(HoldersAfter(plan, 0) + joiners.size());

  for (const auto* list : {&selection.holders, &selection.spares}) {
    for (const Replica* holder : *list) {
      v1::Member& member = next.members.emplace_back(MakeMember(*holder, next.members.size()));
      if (same_lineage && holder->member) {
        member.set_healed_until(MemberAt(record, *holder->member).healed_until());
      }
    }
  }
  for (const Replica* joiner : joiners) {
    v1::Member& member = next.members.emplace_back(MakeMember(*joiner, next.members.size()));
    // The choice depends on the epoch, so that a heal that failed gets another donor next time.
    member.set_donor((member.index() + epoch / 2) % holders);
    if (PartOf(plan, member.index()) == Part::kHealer) {
      member.set_healed_until(plan.step() + kStepsAuditedAfterHeal);
    }
  }
  std::vector<const Replica*> members = selection.holders;
  members.insert(members.end(), selection.spares.begin(), selection.spares.end());
  members.insert(members.end(), joiners.begin(), joiners.end());
  KeepGroups(job, members, next);
  for (const v1::Member& member : next.members) {
    plan.set_audit_until(std::max(plan.audit_until(), member.healed_until()));
  }
  // Nothing but their positions says that the holders of a new lineage have equal state.
  if (!same_lineage && HoldersAfter(plan, 0) > 1)
    plan.set_audit_until(plan.step() + kStepsAuditedAfterHeal);
  if (!plan.heal_only()) ShareBatches(job, selection.holders, same_lineage, next);
  plan.set_rollback(base::Printable(DescribeRollback(job, selection, plan), kMaxTextBytes));
  // A lineage is a chain of commits without a break.
  INVARIANT(!same_lineage || plan.step() == job.step() + (job.running() ? 1 : 0));
  return next;
}

std::optional<NewEpoch> PlanAhead(const JobView& job) {
  INVARIANT(job.running() && !job.plan().heal_only());
  if (!job.members.losses().empty()) return std::nullopt;
  const auto goes_on = [&](const RankState& rank) {
    return rank.report != nullptr && rank.changes_quickly &&
           !(rank.report->has_until() && rank.report->until() <= job.step() + 1);
  };
  Selection all;
  for (const auto& [name, replica] : job.roster.replicas()) {
    const bool wanted = !replica.drain && job.roster.eligible(replica);
    if (replica.member && !(wanted && std::ranges::all_of(replica.ranks, goes_on))) {
      return std::nullopt;
    }
    if (replica.member && *replica.member < HoldersAfter(job.plan(), 1)) {
      all.holders.push_back(&replica);
    } else if (replica.member || (replica.ready && wanted && !job.roster.cordoned(replica))) {
      all.healers.push_back(&replica);
    }
  }
  const auto anybody = [](const Replica&) { return true; };
  NewEpoch next = PlanEpoch(job, Select(job.settings(), std::move(all), anybody, job.now()),
                            job.plan().lineage());
  const auto stay = std::ranges::count_if(next.members, [&](const v1::Member& member) {
    return job.roster.replicas().at(member.replica()).member.has_value();
  });
  const bool sound = std::cmp_equal(stay, job.plan().members()) && next.plan.step() <= kMaxCount &&
                     next.plan.ledger().next() <= kMaxBatchIndex;
  return sound ? std::optional(std::move(next)) : std::nullopt;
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
    if (position.lineage() != 0 && !position.damaged() && position.step() > plan.step()) {
      return absl::StrCat("ROLLBACK: ", healer->name, " comes back too late with step ",
                          position.step(), ", and is taken back to step ", plan.step());
    }
  }
  return "";
}

}  // namespace lightship::protocol
