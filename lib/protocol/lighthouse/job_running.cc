// Deciding the rounds of an epoch, and ending it.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/job.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;
using std::chrono::minutes;
using std::chrono::seconds;

constexpr int kStrikesToHoldBack = 3;
// After this long in good standing, a replica's back-off starts from the shortest again.
constexpr Duration kForgiveHolds = minutes(5);

Duration Doubling(Duration first, int doublings, Duration most) {
  return std::min(first * (1 << std::min(doublings, 16)), most);
}

}  // namespace

void Job::Count(const Seat& seat) {
  const std::shared_ptr<const v1::Report>& report = seat.state().report;
  const v1::Plan& plan = record_.plan();
  const bool here = report->epoch() == plan.epoch();
  if (report->epoch() > plan.epoch() ||
      (here && (report->ended() || report->history() != plan.history() ||
                (plan.heal_only() && report->round() > 0)))) {
    // Only a store that went back to an old copy lets a rank be ahead of it.
    lost_.emplace(*seat.replica->member, seat.replica->name + " has left the epoch");
    return;
  }
  const uint64_t round = ballot_->round();
  const bool had_voted = ballot_->yes(*seat.replica->member, seat.rank) != nullptr;
  ballot_->Record(*seat.replica->member, seat.rank, report);
  if (!had_voted) seat.replica->voted_at = reign_.now;
  if (here) NoteHealProgress(seat);
  if (ballot_->round() > round && !storing_) AnnounceCommit();
}

void Job::AnnounceCommit() {
  v1::LighthouseMessage message;
  *message.mutable_verdict() = CurrentVerdict();
  SendToMembers(std::move(message));
  reign_.effects.events.push_back(CommitEvent(ballot_->round()));
}

// Rules 1 and 2.
void Job::Decide() {
  if (recovering_ && !ballot_->all_reported()) return;
  if (std::exchange(recovering_, false)) unblocked_at_ = reign_.now;
  if (ballot_->all_yes()) {
    if (const auto mismatch = ballot_->Mismatch()) return Abort(*mismatch);
    const AuditResult audit = Audit(record_, *ballot_);
    if (!audit.passed()) return AbortForAudit(audit);
    if (audit.audited && step() >= record_.plan().audit_until()) {
      for (Replica* member : members_) {
        if (member != nullptr) member->suspect_state = false;
      }
    }
    Commit();
    if (!running()) return;
  }
  if (finishing_) {
    End(v1::Ending::KIND_ABORTED, ballot_->round(),
        MakeCause(v1::Cause::KIND_FINISHED, "the job has finished"), {});
  } else if (!lost_.empty()) {
    Abort(MakeCause(v1::Cause::KIND_LOST, lost_.begin()->second));
  } else if (ballot_->first_no()) {
    AbortForRefusal(*ballot_->first_no());
  }
}

// Rule 5, for when not every rank has reported to a new leader.
void Job::Recover() {
  v1::PastEpoch past;
  bool absent_are_lost = true;
  for (const v1::Member& member : record_.members()) {
    if (ballot_->whole_reported(member.index())) continue;
    past.add_dropped(member.replica());
    absent_are_lost = absent_are_lost && lost_.contains(member.index());
  }
  if (past.dropped().empty()) return;

  if (past.dropped_size() == record_.members_size()) {
    // Nobody knows how far the epoch came. That is given up only for others who want to start.
    const bool wanted = std::ranges::any_of(roster_.replicas(), [&](const auto& entry) {
      return entry.second.ready && eligible(entry.second);
    });
    if (!wanted || reign_.now - loaded_at_ < std::max(restart_grace(), heartbeat_timeout())) return;
    no_holder_since_ = loaded_at_;
    return End(v1::Ending::KIND_UNKNOWN, ballot_->round(),
               MakeCause(v1::Cause::KIND_LOST, "no whole replica reported to a new lighthouse"),
               std::move(past));
  }

  whole_reported_at_ = std::min(whole_reported_at_, reign_.now);
  if (!absent_are_lost && reign_.now - whole_reported_at_ < heartbeat_timeout()) return;
  // The old leader may have committed the open step, unless one of those here has prevented it.
  const bool in_doubt = !record_.plan().heal_only() && ballot_->reporters_all_yes() &&
                        !ballot_->Mismatch() && Audit(record_, *ballot_).passed();
  const v1::Cause cause =
      MakeCause(v1::Cause::KIND_LOST,
                absl::StrCat(base::ListOf({past.dropped().begin(), past.dropped().end()}),
                             " did not report to a new lighthouse within heartbeat_timeout"));
  End(v1::Ending::KIND_ABORTED, ballot_->round() + (in_doubt ? 1 : 0), cause, std::move(past));
}

void Job::Commit() {
  const v1::Plan& plan = record_.plan();
  const uint64_t commits = ballot_->round() + 1;
  for (uint32_t index = plan.holders(); commits == 1 && index < plan.members(); ++index) {
    reign_.effects.events.push_back(HealEvent(record_.members(static_cast<int>(index))));
  }
  const v1::Cause membership = MakeCause(v1::Cause::KIND_MEMBERSHIP, "the quorum is changing");
  if (plan.heal_only()) return End(v1::Ending::KIND_CLEAN, commits, membership, {});

  if (commits == 1) ForgiveAborts();
  NoteLateness();
  metrics_ = ballot_->Metrics();
  metrics_round_ = commits;
  if (WantsChange()) {
    // Rule 7: an earlier leader may have told some ranks that the epoch goes on.
    return End(inherited_ ? v1::Ending::KIND_ABORTED : v1::Ending::KIND_CLEAN, commits, membership,
               {});
  }
  ballot_->Advance();
  AnnounceCommit();
}

// An ending cannot be taken back, so none is begun by choice unless the store seems to work.
bool Job::WantsChange() const {
  if (!reign_.store_healthy || store_failed_) return false;
  if (record_.plan().holders() < record_.plan().members()) return true;
  if (std::ranges::any_of(members_, [](const Replica* m) { return m != nullptr && m->drain; })) {
    return true;
  }
  return probed_ && !key_.writing() && HasRoom() && HasNewcomer();
}

bool Job::HasRoom() const { return record_.plan().members() < MostMembers(record_.settings()); }

bool Job::HasNewcomer() const {
  return std::ranges::any_of(roster_.replicas(), [&](const auto& entry) {
    const Replica& replica = entry.second;
    return replica.ready && !replica.drain && reign_.now >= replica.reputation.held_until &&
           eligible(replica);
  });
}

// Writes the record as it is, to find out at no risk whether an ending could be stored.
void Job::ProbeStore() {
  if (probed_ || storing_ || !HasRoom() || !HasNewcomer()) return;
  probed_ = true;
  Write();
}

void Job::ForgiveAborts() {
  aborts_in_a_row_ = 0;
  retry_at_ = Time::min();
  for (Replica* member : members_) {
    if (member != nullptr) member->reputation.strikes = 0;
  }
}

void Job::AbortForRefusal(const Ballot::Refusal& refusal) {
  Replica& voter = *members_[refusal.member];
  v1::Cause cause = refusal.vote.cause();
  // A mismatch is a fault of the program, and already names both ranks.
  if (cause.kind() == v1::Cause::KIND_MISMATCH) return Abort(cause);
  cause = MakeCause(
      cause.kind(),
      absl::StrCat(RankName(voter.name, refusal.rank),
                   cause.kind() == v1::Cause::KIND_VETO ? " vetoed: " : ": ", cause.text()));

  // Of a link's two ends only one is held back: the later to have joined.
  Replica* culprit = nullptr;
  Replica* suspect = roster_.Find(refusal.vote.suspect());
  for (Replica* blamed : {&voter, suspect == &voter ? nullptr : suspect}) {
    if (blamed == nullptr || !blamed->member) continue;
    const bool last_holder = record_.plan().holders() == 1 && *blamed->member == 0;
    if (++blamed->reputation.strikes >= kStrikesToHoldBack && !last_holder &&
        (culprit == nullptr || blamed->member > culprit->member)) {
      culprit = blamed;
    }
  }
  v1::PastEpoch past;
  if (culprit != nullptr && record_.plan().members() > record_.settings().min_replicas()) {
    HoldBack(*culprit);
    past.add_dropped(culprit->name);
  }
  Abort(cause, std::move(past));
}

void Job::HoldBack(Replica& replica) {
  Replica::Reputation& reputation = replica.reputation;
  if (reign_.now > reputation.held_until + kForgiveHolds) reputation.holds = 0;
  const Duration back_off = Doubling(seconds(1), reputation.holds++, minutes(1));
  reputation.held_until = reign_.now + back_off;
  for (Replica* member : members_) member->reputation.strikes = 0;
  EmitOnceStored(
      Event::Kind::kHeldBack, replica.name,
      absl::StrCat(replica.name, " was blamed for three aborts in a row, and is held back for ",
                   base::FormatDuration(back_off)));
}

void Job::AbortForAudit(const AuditResult& audit) {
  v1::PastEpoch past;
  std::vector<std::string> names;
  bool repeat = false;
  for (const uint32_t index : audit.minority) {
    names.push_back(record_.members(static_cast<int>(index)).replica());
    past.mutable_ending()->add_diverged(names.back());
    if (members_[index] != nullptr) repeat |= std::exchange(members_[index]->suspect_state, true);
  }
  past.set_fatal(audit.no_majority || repeat);
  const std::string finding =
      audit.no_majority ? "the replicas' state differs, and there is no majority"
                        : absl::StrCat("the state of ", base::ListOf(names),
                                       " differs from the majority's", repeat ? " again" : "");
  Abort(MakeCause(v1::Cause::KIND_AUDIT, absl::StrCat("audit at step ", step(), ": ", finding)),
        std::move(past));
}

void Job::Abort(const v1::Cause& cause, v1::PastEpoch past) {
  if (cause.kind() == v1::Cause::KIND_LOST || cause.kind() == v1::Cause::KIND_STRAGGLER) {
    ForgiveAborts();
  } else if (++aborts_in_a_row_ >= record_.settings().max_retries()) {
    past.set_fatal(true);
  }
  // Retries take milliseconds, and would all be used up by one short fault in the network.
  if (cause.kind() == v1::Cause::KIND_LINK && aborts_in_a_row_ > 1) {
    retry_at_ =
        reign_.now + Doubling(milliseconds(10), static_cast<int>(aborts_in_a_row_), seconds(2));
  }
  End(v1::Ending::KIND_ABORTED, ballot_->round(), cause, std::move(past));
}

void Job::End(v1::Ending::Kind kind, uint64_t commits, const v1::Cause& cause, v1::PastEpoch past) {
  const bool committed = commits > ballot_->round();
  for (const std::string& name : past.dropped()) {
    const Replica* replica = roster_.Find(name);
    if (replica != nullptr && replica->member) lost_.emplace(*replica->member, cause.text());
  }
  past.clear_dropped();
  for (const auto& [index, why] : lost_) {
    past.add_dropped(record_.members(static_cast<int>(index)).replica());
  }
  past.set_epoch(record_.plan().epoch());
  past.set_commits(commits);
  past.mutable_ending()->set_kind(kind);
  *past.mutable_ending()->mutable_cause() = cause;
  v1::PastEpoch& stored = *record_.add_past() = std::move(past);
  ballot_.reset();
  recovering_ = false;

  if (committed && !record_.plan().heal_only()) {
    events_once_stored_.push_back(CommitEvent(commits));
  }
  if (!Benign(cause)) {
    EmitOnceStored(Event::Kind::kAborted, "",
                   absl::StrCat(record_.plan().heal_only() ? "the heal at step " : "step ", step(),
                                " was aborted: ", cause.text()));
    events_once_stored_.back().cause = cause.kind();
    last_abort_ = cause.text();
    // Rule 2: this is no verdict, so it need not wait for the store.
    v1::LighthouseMessage message;
    message.mutable_cancel()->set_epoch(stored.epoch());
    *message.mutable_cancel()->mutable_cause() = cause;
    SendToMembers(std::move(message));
  }
  if (finishing_) return Finish();
  GrantDrains(stored);
  Store();
}

void Job::GrantDrains(v1::PastEpoch& past) {
  std::vector<Replica*> leavers;
  Replica* leaving_holder = nullptr;
  bool holder_stays = false;
  bool successor = HasNewcomer();
  for (Replica* member : members_) {
    if (member == nullptr) continue;
    if (member->drain) leavers.push_back(member);
    if (lost_.contains(*member->member)) continue;
    const bool holds = *member->member < record_.plan().holders() || past.commits() > 0;
    if (holds && member->drain && leaving_holder == nullptr) leaving_holder = member;
    if (!member->drain) (holds ? holder_stays : successor) = true;
  }
  // The last to hold the state stays until it has passed it on, if anyone is there to take it.
  const v1::Cause::Kind cause = past.ending().cause().kind();
  const bool able = cause != v1::Cause::KIND_VETO && cause != v1::Cause::KIND_MISMATCH;
  if (!holder_stays && successor && able && MostMembers(record_.settings()) > 1) {
    std::erase(leavers, leaving_holder);
  }
  for (Replica* leaver : leavers) {
    leaver->dismissal = MakeDismissal(v1::Dismissal::KIND_DRAINED);
    past.mutable_ending()->add_drained(leaver->name);
    EmitOnceStored(Event::Kind::kDrained, leaver->name, leaver->name + " was drained");
  }
}

}  // namespace lightship::protocol
