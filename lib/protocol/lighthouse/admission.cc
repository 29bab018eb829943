#include "lib/protocol/lighthouse/admission.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/audit.h"
#include "lib/protocol/lighthouse/blame.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

using Failure = Reputation::Failure;

constexpr int kStrikesToHoldBack = 3;

void ClearStrikes(const Membership& members) {
  for (Replica* member : members.replicas()) {
    if (member != nullptr) member->strikes = 0;
  }
}

}  // namespace

void Admission::OnLoaded(const Membership& members) {
  progress_at_ = leader_.now;
  for (Replica* member : members.replicas()) {
    if (!members.survives(member)) continue;
    member->links_tested_at = leader_.now;
    member->joined_at = 0;
  }
}

void Admission::OnGeneratedName(Replica& replica, const std::string& node) {
  for (auto& [name, other] : roster_.replicas()) {
    if (other.reputation.on_probation() && other.generated_name && other.ranks[0].node == node &&
        !other.any_alive()) {
      replica.reputation = std::exchange(other.reputation, {});
      return;
    }
  }
}

void Admission::OnNewProcess(Replica& replica) const {
  if (!replica.reputation.held(leader_.now)) replica.reputation.final_error = absl::OkStatus();
}

void Admission::OnStart(const Membership& members, bool new_lineage) {
  epoch_has_committed_ = false;
  // A long wait for a quorum, or a long run of aborts, is not the doing of this epoch's members.
  progress_at_ = std::max(progress_at_, leader_.now - step_time_ - HeartbeatTimeout(record_));
  const v1::Plan& plan = record_.plan();
  for (Replica* member : members.replicas()) {
    const bool healed = member->member >= HoldersAfter(plan, 0);
    if (new_lineage || !member->joined_at)
      member->joined_at = new_lineage || !healed ? 0 : plan.step() + 1;
    member->unproven = !new_lineage && (healed || member->unproven);
  }
}

void Admission::OnCommit(const Membership& members, bool passed_regular_audit) {
  const v1::Plan& plan = record_.plan();
  const Duration took = leader_.now - std::exchange(progress_at_, leader_.now);
  const bool first = !std::exchange(epoch_has_committed_, true);
  if (!plan.heal_only() && (!first || step_time_ == Duration())) step_time_ = took;
  if (!first && !passed_regular_audit) return;

  if (!plan.heal_only()) OnLoss(members);
  const Duration lost = took - (plan.heal_only() ? Duration() : std::min(took, step_time_));
  for (const auto& [name, stall] : std::exchange(charged_, {})) {
    if (Replica* replica = roster_.Find(name))
      replica->reputation.AddCost(lost - std::min(lost, stall));
  }
  for (Replica* member : members.replicas()) {
    if (member == nullptr) continue;
    if (passed_regular_audit && member->member < HoldersAfter(plan, 1)) member->failed_audits = 0;
    if (member->unproven) member->reputation.AddCost(lost);
    if (member->member < HoldersAfter(plan, 0) && !plan.heal_only()) {
      member->unproven = false;
      member->reputation.OnContributed();
    }
  }
}

void Admission::OnEnd(const Membership& members, EpochEnd& end) {
  for (const uint32_t index : end.diverged) {
    if (Replica* replica = members.replicas()[index]) ++replica->failed_audits;
  }
  const v1::Cause::Kind cause = end.cause.kind();
  if (cause == v1::Cause::KIND_LOST || cause == v1::Cause::KIND_STRAGGLER) {
    OnLoss(members);
  } else if (!Benign(end.cause)) {
    retries_.OnAbort(cause, leader_.now);
    end.fatal = end.fatal || retries_.used_up();
  }
  // One broken connection is worth a plain retry. A stall, which names nobody, is not.
  if (cause == v1::Cause::KIND_LINK && (retries_.aborts() > 1 || end.blamed.empty())) {
    for (auto& [name, replica] : roster_.replicas()) replica.links_tested_at.reset();
  }
  unjudged_ = {end};
}

void Admission::OnLoss(const Membership& members) {
  retries_.Reset();
  ClearStrikes(members);
}

void Admission::OnClose() {
  retries_.Reset();
  unjudged_.reset();
  for (auto& [name, replica] : roster_.replicas()) replica.reputation = {};
}

void Admission::OnSurvey(const LinkSurvey::Result& result) {
  // An outage of the whole network should pass. If it does not, the job goes on with what it has.
  const bool outage = result.split && (retries_.lasted(leader_.now) < StragglerTimeout(record_) ||
                                       result.tested.size() - result.culprits.size() <
                                           record_.settings().min_replicas());
  // An outage may have ended in the middle of the survey, so it takes a second to put out a member.
  const bool names_member = std::ranges::any_of(result.culprits, [&](const auto& culprit) {
    return roster_.Find(culprit.replica)->member.has_value();
  });
  if (names_member && !outage && unjudged_ && !std::exchange(unjudged_->surveyed_again, true))
    return;

  for (const auto& [name, peers, error] : result.culprits) {
    Replica& replica = *roster_.Find(name);
    const bool stalled_others = unjudged_ && replica.member;
    if (stalled_others) unjudged_->links_failed = true;
    if (outage) continue;
    if (stalled_others) unjudged_->culprits.push_back(name);
    Charge(replica, stalled_others && !result.split ? Failure::kBlame : Failure::kLinkTest,
           "cannot exchange data with " + peers, error);
  }
  for (const std::string& name : result.tested) roster_.Find(name)->links_tested_at = leader_.now;
}

absl::Status Admission::Judge(const Membership& members) {
  const Case now_judged = *std::exchange(unjudged_, std::nullopt);
  const EpochEnd& end = now_judged.end;
  ChargeLosses(members);
  ChargeDiverged(members, end);
  if (!members.losses().empty() || Benign(end.cause)) return absl::OkStatus();
  // If it happens again, a survey will come before the judgement.
  if (end.unexplained && retries_.aborts() == 1 && !now_judged.links_failed)
    return absl::OkStatus();

  std::vector<Replica*> suspects;
  bool certain = true;
  if (now_judged.links_failed) {
    for (const std::string& name : now_judged.culprits) suspects.push_back(members.Find(name));
  } else if (end.cause.kind() != v1::Cause::KIND_AUDIT) {
    const bool all_asked = std::ranges::all_of(members.replicas(), &Replica::ready);
    if (!all_asked) return absl::OkStatus();
    const Suspects found = FindSuspects(record_.plan(), members, end);
    suspects = found.replicas;
    certain = found.certain;
    Strike(members, suspects, certain, end.cause);
  }

  const uint64_t step = StepAfter(record_.plan(), LatestEnding(record_)->commits());
  if (suspects.empty() && end.cause.kind() == v1::Cause::KIND_MISMATCH) retries_.OnDeadlock();
  if (retries_.deadlocked()) return TooManyAborts(record_.settings(), step, end.cause);
  if (!retries_.timed_out(leader_.now)) return absl::OkStatus();

  if (suspects.empty() || !certain) {
    return absl::AbortedError(absl::StrCat("step ", step, " was aborted ", retries_.aborts(),
                                           " times in a row, for ",
                                           base::FormatDuration(RetryTimeout(record_)),
                                           " (retry_timeout), lastly: ", end.cause.text()));
  }
  // These are still in the quorum because min_replicas needs them. The rest wait for others.
  for (Replica* suspect : suspects) GiveUpOn(*suspect, end.cause.text());
  OnLoss(members);
  return absl::OkStatus();
}

void Admission::ChargeLosses(const Membership& members) {
  // When most are lost at once the cause is a common one, unless they had only just joined.
  const bool common_cause = members.LostTogether(HoldersAtEnd(record_));
  for (const auto& [index, loss] : members.losses()) {
    // The loss goes with the name, which new processes may have taken by now.
    Replica* replica = roster_.Find(MemberAt(record_, index).replica());
    if (replica == nullptr || replica->drain) continue;
    replica->links_tested_at.reset();
    const bool just_joined = replica->unproven && PartOf(record_.plan(), index) != Part::kRolling;
    if (common_cause && !just_joined) continue;
    // The survivors may have been busy since, as with an evaluation, and waited for nobody.
    const Duration longest_stall = loss.kind == Membership::Loss::Kind::kExcluded ? Duration::max()
                                   : loss.kind == Membership::Loss::Kind::kClosed
                                       ? Duration()
                                       : HeartbeatTimeout(record_);
    Charge(*replica, Failure::kDrop, "has failed again", loss.why, longest_stall);
  }
}

void Admission::ChargeDiverged(const Membership& members, const EpochEnd& end) {
  for (const uint32_t index : end.diverged) {
    Replica* replica = members.replicas()[index];
    if (replica == nullptr) continue;
    Charge(*replica, Failure::kDrop, "has failed again", end.cause.text());
    if (replica->failed_audits > 1)
      replica->reputation.final_error = AuditError(end.cause, members);
  }
}

void Admission::Strike(const Membership& members, const std::vector<Replica*>& suspects,
                       bool certain, const v1::Cause& cause) {
  const bool mismatch = cause.kind() == v1::Cause::KIND_MISMATCH;
  std::vector<Replica*> culprits;
  for (Replica* suspect : suspects) {
    const bool last_holder = record_.plan().holders() == 1 && suspect->member == 0;
    // A restarted replica is on probation for as long as it rolls, and a hold makes it start over.
    // So it is not held back for one abort that may well be another's.
    const bool spared = !certain && PartOf(record_.plan(), *suspect->member) == Part::kRolling &&
                        suspect->strikes == 0;
    const bool one_will_do = suspect->reputation.on_probation() && !mismatch && !spared;
    if ((++suspect->strikes >= kStrikesToHoldBack || one_will_do) && !last_holder) {
      culprits.push_back(suspect);
    }
  }
  // Of a link's two ends, only the one that joined later is held back.
  if (cause.kind() == v1::Cause::KIND_LINK && culprits.size() > 1) culprits = {culprits.back()};

  for (Replica* culprit : culprits) {
    if (mismatch && std::exchange(culprit->reputation.was_odd, true)) {
      culprit->reputation.final_error = absl::FailedPreconditionError(absl::StrCat(
          culprit->name, " keeps running other collectives than the rest of the job, lastly: ",
          cause.text(), ". Give every replica the same program and options"));
    }
    Charge(*culprit, Failure::kBlame,
           culprit->strikes >= kStrikesToHoldBack ? "was blamed for three aborts in a row"
                                                  : "was blamed for an abort again",
           cause.text());
  }
  if (!culprits.empty()) ClearStrikes(members);
}

// `what` continues a sentence that begins with the replica's name.
void Admission::Charge(Replica& replica, Failure failure, const std::string& what,
                       const std::string& detail, Duration longest_stall) {
  Duration stall{};
  if (failure != Failure::kLinkTest) {
    const Duration useful = record_.plan().heal_only() ? Duration() : step_time_;
    stall = charged_[replica.name] =
        std::clamp(leader_.now - progress_at_ - useful, Duration(), longest_stall);
  }
  Reputation& reputation = replica.reputation;
  const bool was_held = reputation.held(leader_.now);
  const Duration hold = reputation.Charge(failure, stall, StragglerTimeout(record_), leader_.now);
  replica.links_tested_at.reset();
  if (hold == Duration()) return;

  const bool needed =
      replica.member && record_.plan().members() <= record_.settings().min_replicas();
  if (replica.member && !needed && !was_held) retries_.SkipPause();
  reputation.why_held =
      absl::StrCat(replica.name, " ", what, ", and is held back for ", base::FormatDuration(hold),
                   needed ? " unless min_replicas needs it: " : ": ", detail);
  if (reputation.has_kept_failing(RetryTimeout(record_), leader_.now)) GiveUpOn(replica, detail);
  if (reputation.final_error.ok() && !was_held)
    holds_.push_back({replica.name, reputation.why_held});
}

void Admission::GiveUpOn(Replica& replica, const std::string& detail) const {
  replica.reputation.final_error.Update(absl::AbortedError(absl::StrCat(
      replica.name, " has kept failing for ", base::FormatDuration(RetryTimeout(record_)),
      " (retry_timeout), lastly: ", detail,
      ". The job goes on without it. Check its machine and its network, or start it on another")));
}

void Admission::Dismiss(Replica& replica, v1::Dismissal dismissal) {
  replica.dismissal = std::move(dismissal);
  replica.reputation.final_error = absl::OkStatus();
}

bool Admission::HasRoomFor(const Replica& replica) const {
  const v1::Settings& settings = record_.settings();
  return record_.plan().members() <
         (replica.hot_spare ? MostReplicas(settings) : MostMembers(settings));
}

bool Admission::IsNewcomer(const Replica& replica) const {
  return replica.ready && !replica.drain && !replica.reputation.held(leader_.now) &&
         roster_.eligible(replica) && HasRoomFor(replica) && !roster_.cordoned(replica);
}

bool Admission::CanGrow() const {
  return std::ranges::any_of(roster_.replicas(), [&](const auto& entry) {
    return IsNewcomer(entry.second) && !entry.second.needs_link_test(leader_.now);
  });
}

}  // namespace lightship::protocol
