#include "lib/protocol/lighthouse/epoch.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/blame.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

std::string ListMembers(const v1::JobRecord& record, const std::vector<uint32_t>& indices) {
  std::vector<std::string> names;
  names.reserve(indices.size());
  for (const uint32_t index : indices) names.push_back(MemberAt(record, index).replica());
  return base::ListOf(names);
}

}  // namespace

Membership::Loss::Kind DroppedFor(const v1::Cause& cause) {
  return cause.kind() == v1::Cause::KIND_LOST ? Membership::Loss::Kind::kSilent
                                              : Membership::Loss::Kind::kExcluded;
}

Epoch::Epoch(const v1::JobRecord& record, Membership members, std::optional<Time> inherited_at)
    : record_(record),
      members_(std::move(members)),
      ballot_(record),
      inherited_at_(inherited_at),
      recovering_(inherited_at.has_value()) {
  INVARIANT(LatestEnding(record) == nullptr);
}

bool Epoch::Count(RankRef rank) {
  const std::shared_ptr<const v1::Report>& report = rank.state().report;
  const v1::Plan& plan = record_.plan();
  const bool here = report->epoch() == plan.epoch();
  // It may have heard of a prepared ending, and have yet to act on it.
  const bool awaits_last =
      report->vote().yes() && record_.prepared().commits() == report->round() + 1;
  if (report->epoch() > plan.epoch() ||
      (here && ((report->ended() && !awaits_last) || report->history() != plan.history() ||
                (plan.heal_only() && report->round() > 0)))) {
    // Only a store that went back to an old copy lets a rank be ahead of the record.
    members_.Lose(*rank.replica->member, {.why = rank.replica->name + " has left the epoch"});
    known_to_be_over_ = true;
    return false;
  }
  if (!here && report->has_join() && record_.secret().empty()) secret_wanted_ = true;
  ballot_.Record(*rank.replica->member, rank.rank, report, rank.state().place);
  return true;
}

bool Epoch::ShowsPreparedChange(const v1::Report& report) const {
  if (!inherited_at_ || !record_.has_prepared() || report.history() != record_.history()) {
    return false;
  }
  const v1::Plan& next = record_.prepared().plan();
  return report.epoch() == next.epoch() ||
         (report.epoch() == record_.plan().epoch() && report.ended() &&
          report.position().lineage() == next.lineage() && report.position().step() == next.step());
}

bool Epoch::FinishRecovery() { return ballot_.all_reported() && std::exchange(recovering_, false); }

std::optional<EpochEnd> Epoch::GiveUpRecovery(const Roster& roster, Time now) {
  INVARIANT(recovering_);
  EpochEnd end;
  bool absent_are_lost = true;
  for (const v1::Member& member : record_.members()) {
    if (ballot_.whole_reported(member.index())) {
      if (PartOf(record_.plan(), member.index()) != Part::kRolling) {
        first_whole_report_ = std::min(first_whole_report_, now);
      }
      continue;
    }
    end.dropped.push_back(member.index());
    absent_are_lost = absent_are_lost && members_.losses().contains(member.index());
  }
  if (end.dropped.empty()) return std::nullopt;

  const Duration grace = std::max(RestartGrace(record_), HeartbeatTimeout(record_));
  if (end.dropped.size() == record_.plan().members()) {
    // No member has reported with all its ranks, so the number of commits is unknown. The epoch is
    // abandoned only if some rank is already past it, or another replica is waiting to start.
    const bool wanted =
        known_to_be_over_ || std::ranges::any_of(roster.replicas(), [&](const auto& entry) {
          return entry.second.ready && roster.eligible(entry.second);
        });
    if (!wanted || now - *inherited_at_ < grace) return std::nullopt;
    end.kind = v1::Ending::KIND_UNKNOWN;
    end.cause = MakeCause(v1::Cause::KIND_LOST, "no whole replica reported to a new lighthouse");
    return end;
  }

  // Rolling members cannot go on alone, so for their sake the rest are not given up as early.
  const Time deadline = first_whole_report_ != kNever
                            ? first_whole_report_ + HeartbeatTimeout(record_)
                            : *inherited_at_ + std::max(grace, 2 * HeartbeatTimeout(record_));
  if (!absent_are_lost && now < deadline) return std::nullopt;
  // The old leader may have committed the open step, unless one of those here has prevented it.
  end.commits_open_round = !record_.plan().heal_only() && ballot_.reporters_all_yes() &&
                           !ballot_.Mismatch() && Audit(record_, ballot_).passed();
  end.cause = MakeCause(v1::Cause::KIND_LOST,
                        ListMembers(record_, end.dropped) +
                            " did not report to a new lighthouse within heartbeat_timeout");
  return end;
}

Epoch::Decision Epoch::Decide(bool finishing) const {
  if (recovering_) return Pending{};
  if (ballot_.all_yes()) {
    if (auto mismatch = ballot_.Mismatch()) return EpochEnd{.cause = *std::move(mismatch)};
    const AuditResult audit = Audit(record_, ballot_);
    if (!audit.passed()) return EndForAudit(audit);
    return Commit{.passed_regular_audit = audit.audited && step() >= record_.plan().audit_until()};
  }
  if (finishing) {
    return EpochEnd{.cause = MakeCause(v1::Cause::KIND_FINISHED, "the job has finished")};
  }
  if (!members_.losses().empty()) {
    return EpochEnd{.cause =
                        MakeCause(v1::Cause::KIND_LOST, members_.losses().begin()->second.why)};
  }
  // Rule 9. It comes before any refusal, which may be for a link to the rank that could not enter.
  if (secret_wanted_) {
    return EpochEnd{.cause = MakeCause(v1::Cause::KIND_MEMBERSHIP,
                                       "a rank has yet to hear the epoch's secret, which only the "
                                       "lighthouse before this one knew")};
  }
  if (ballot_.first_no()) return EndForRefusal(*ballot_.first_no());
  return Pending{};
}

EpochEnd Epoch::EndForRefusal(const Ballot::Refusal& refusal) const {
  const v1::Cause& cause = refusal.vote.cause();
  // A mismatch is a fault of the program, and its text already names both ranks.
  if (cause.kind() == v1::Cause::KIND_MISMATCH) return {.cause = cause};
  const std::string voter = RankName(MemberAt(record_, refusal.member).replica(), refusal.rank);
  const char* verb = cause.kind() == v1::Cause::KIND_VETO ? " vetoed: " : ": ";
  EpochEnd end{.cause = MakeCause(cause.kind(), absl::StrCat(voter, verb, cause.text())),
               .blamed = {refusal.member}};
  const Replica* suspect = members_.Find(refusal.vote.suspect());
  const Replica* reporter = members_.replicas()[refusal.member];
  end.unexplained = cause.kind() == v1::Cause::KIND_LINK && suspect == nullptr &&
                    reporter != nullptr && reporter->uses_nccl();
  if (suspect != nullptr && suspect->member != refusal.member) {
    end.blamed.push_back(*suspect->member);
  }
  return end;
}

EpochEnd Epoch::EndForAudit(const AuditResult& audit) const {
  if (audit.inconclusive) {
    return {.cause = MakeCause(v1::Cause::KIND_MEMBERSHIP,
                               "the replicas' hashes differ, so all of the state is hashed again "
                               "before the retry computes"),
            .audit_again = true};
  }
  EpochEnd end{.diverged = {audit.minority.begin(), audit.minority.end()}};
  std::vector<Replica*> repeaters;
  for (const uint32_t index : end.diverged) {
    Replica* replica = members_.replicas()[index];
    if (replica != nullptr && replica->failed_audits > 0) repeaters.push_back(replica);
  }
  const bool again = !repeaters.empty();
  // If heals do not help most of those that began together, the fault is in the program.
  end.fatal = audit.no_majority || !Outvoted(members_, repeaters);
  end.cause = MakeCause(v1::Cause::KIND_AUDIT,
                        DescribeAudit(record_, audit, step()) + (again ? " again" : ""));
  return end;
}

void Epoch::Advance() {
  INVARIANT(ballot_.all_yes() && !record_.plan().heal_only());
  ballot_.Advance();
}

EpochEnd Epoch::EndAfterCommit() const {
  INVARIANT(ballot_.all_yes());
  // Rule 7: an earlier leader may have told some ranks that the epoch goes on.
  const bool may_have_gone_on = inherited_at_.has_value() && !record_.plan().heal_only();
  return {.kind = may_have_gone_on ? v1::Ending::KIND_ABORTED : v1::Ending::KIND_CLEAN,
          .cause = MakeCause(v1::Cause::KIND_MEMBERSHIP, "the quorum is changing"),
          .commits_open_round = true};
}

v1::PastEpoch Epoch::End(const EpochEnd& end) {
  // No round is committed against a vote that this leader has seen.
  INVARIANT(!end.commits_open_round || ballot_.reporters_all_yes());
  for (const uint32_t index : end.dropped) {
    members_.Lose(index, {DroppedFor(end.cause), end.cause.text()});
  }
  v1::PastEpoch past;
  past.set_epoch(record_.plan().epoch());
  past.set_commits(round() + (end.commits_open_round ? 1 : 0));
  past.set_fatal(end.fatal);
  for (const auto& [index, loss] : members_.losses()) {
    past.add_dropped(MemberAt(record_, index).replica());
  }
  v1::Ending& ending = *past.mutable_ending();
  // Rule 8: whoever commits the last round, some ranks may have heard that it ends the epoch.
  ending.set_kind(end.commits_open_round && in_last_round() ? v1::Ending::KIND_CLEAN : end.kind);
  ending.set_audit_again(end.audit_again);
  *ending.mutable_cause() = end.cause;
  for (const uint32_t index : end.diverged) ending.add_diverged(MemberAt(record_, index).replica());
  return past;
}

uint64_t Epoch::step() const { return StepAfter(record_.plan(), round()); }

}  // namespace lightship::protocol
