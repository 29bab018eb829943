// The half of Rank that faces the lighthouse: terms, heartbeats and incoming messages.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/rank/rank.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// Heartbeats also expose a skipped collective, which must take well under a second.
constexpr Duration kLongestHeartbeatInterval = milliseconds(250);
constexpr uint64_t kMostRanksAtFullRate = 1024;
constexpr Duration kFirstComplaint = seconds(1);
constexpr Duration kComplaintInterval = seconds(30);

}  // namespace

Rank::Rank(v1::Hello identity, Duration lighthouse_timeout, Time now)
    : identity_(std::move(identity)),
      heartbeat_timeout_(milliseconds(identity_.settings().heartbeat_timeout_ms())),
      lighthouse_timeout_(lighthouse_timeout),
      heartbeat_interval_(
          std::min({heartbeat_timeout_ / 8, lighthouse_timeout / 4, kLongestHeartbeatInterval})),
      clock_(now, 2 * heartbeat_interval_),
      last_served_(now),
      next_complaint_(now + kFirstComplaint) {}

RankEffects Rank::TakeEffects() { return std::exchange(effects_, {}); }

void Rank::OnStreamOpened(Time now) {
  clock_.Advance(now);
  if (stopped()) return;
  link_ = Link::kOpening;
  last_heard_ = clock_.now();
  *effects_.messages.emplace_back().mutable_hello() = identity_;
}

void Rank::OnStreamClosed(const std::string& why, Time now) {
  clock_.Advance(now);
  link_ = Link::kDown;
  link_trouble_ = why;
}

void Rank::OnHungUp() {
  if (link_ != Link::kDown) HangUp("it closed the session");
}

void Rank::HangUp(std::string why) {
  link_ = Link::kDown;
  link_trouble_ = std::move(why);
  effects_.hang_up = true;
}

void Rank::Tick(Time now) {
  clock_.Advance(now);
  if (stopped()) return;
  const Duration unserved = clock_.now() - last_served_;
  if (unserved >= lighthouse_timeout_) {
    return Fail(absl::DeadlineExceededError(absl::StrCat(
        "no lighthouse for ", base::FormatDuration(lighthouse_timeout_), " (lighthouse_timeout): ",
        link_trouble_, ". Check the address, and that `lightship lighthouse` runs there")));
  }
  const bool waiting = !admitted() || (phase_ == Phase::kJoining && !in_epoch_ && !offered_);
  if (drain_ && waiting && unserved >= heartbeat_timeout_) {
    return Stop(MakeDismissal(v1::Dismissal::KIND_DRAINED));
  }
  const Duration patience =
      link_ == Link::kOpening ? std::max(heartbeat_timeout_, kLeastTimeToOpen) : heartbeat_timeout_;
  if (link_ != Link::kDown && clock_.now() - last_heard_ >= patience) {
    effects_.silent = true;
    HangUp(absl::StrCat("no answer for ", base::FormatDuration(patience)));
  }
  if (link_ == Link::kWelcomed) {
    if (clock_.now() - last_sent_ >= HeartbeatGap()) SendReport(/*heartbeat=*/true);
  } else if (clock_.now() >= next_complaint_) {
    next_complaint_ = clock_.now() + kComplaintInterval;
    effects_.notices.push_back("waiting for a lighthouse: " + link_trouble_);
  }
}

// Heartbeats must not bury a lighthouse that is already behind, or one with thousands of ranks.
Duration Rank::HeartbeatGap() const {
  if (heartbeat_unanswered_) return 4 * heartbeat_interval_;
  const uint64_t replicas = std::max(quorum_.plan().members(), identity_.settings().min_replicas());
  const bool crowded = replicas * identity_.settings().ranks_per_replica() > kMostRanksAtFullRate;
  return (crowded ? 3 : 1) * heartbeat_interval_;
}

void Rank::OnMessage(const v1::LighthouseMessage& message, Time now) {
  clock_.Advance(now);
  if (stopped() || link_ == Link::kDown) return;
  last_heard_ = clock_.now();
  heartbeat_unanswered_ = false;
  if (message.has_dismissal()) return Stop(message.dismissal());
  if (message.has_redirect()) {
    effects_.redirect = message.redirect().address();
    return HangUp(message.redirect().reason());
  }
  if (message.has_welcome()) OnWelcome(message.welcome());
  if (link_ != Link::kWelcomed) return;
  last_served_ = clock_.now();
  next_complaint_ = clock_.now() + kFirstComplaint;
  if (message.has_quorum()) OnQuorum(message.quorum());
  if (message.has_verdict()) OnVerdict(message.verdict());
  if (message.has_cancel()) OnCancel(message.cancel());
  if (message.has_pulse()) OnPulse(message.pulse());
}

// Rule 4: adopt the term before reporting anything, and never go back to a lower one.
void Rank::OnWelcome(const v1::Welcome& welcome) {
  if (welcome.term() < identity_.term() ||
      (welcome.term() == identity_.term() && welcome.leader() != identity_.leader())) {
    return HangUp("the lighthouse's term is behind");
  }
  identity_.set_term(welcome.term());
  identity_.set_leader(welcome.leader());
  if (!admitted()) identity_.mutable_endpoint()->set_birth(welcome.birth());
  link_ = Link::kWelcomed;
  link_trouble_ = "it has stopped answering";
  SendReport(/*heartbeat=*/false);
}

void Rank::OnQuorum(const v1::Quorum& quorum) {
  if (phase_ != Phase::kJoining || in_epoch_ || offered_ ||
      quorum.plan().epoch() <= quorum_.plan().epoch()) {
    return;
  }
  if (!Validate(quorum).ok() ||
      std::cmp_not_equal(quorum.member().ranks_size(), identity_.settings().ranks_per_replica())) {
    return HangUp("the lighthouse sent a malformed quorum");
  }
  // A lighthouse that comes next must number its epochs above this one.
  identity_.set_epoch(quorum.plan().epoch());
  offer_ = quorum;
  offered_ = true;
}

void Rank::OnVerdict(const v1::Verdict& verdict) {
  if (verdict.epoch() == 0 || verdict.epoch() != quorum_.plan().epoch() || ending_) return;
  if (verdict.commits() > commits_) {
    commits_ = verdict.commits();
    heard_metrics_.assign(verdict.metrics().begin(), verdict.metrics().end());
  }
  if (!verdict.has_ending()) return;
  ending_ = verdict.ending();
  if (listed(ending_->diverged())) position_.set_damaged(true);
  CancelLaneIfDoomed();
}

void Rank::OnCancel(const v1::Cancel& cancel) {
  if (cancel.epoch() == 0 || cancel.epoch() != quorum_.plan().epoch()) return;
  if (cancel.replica_group()) {
    CancelReplica(StatusOf(cancel.cause()));
  } else {
    CancelLane(StatusOf(cancel.cause()));
  }
}

void Rank::OnPulse(const v1::Pulse& pulse) {
  if (pulse.lease_lapsed() || pulse.waiting_for() == waiting_for_) return;
  waiting_for_ = pulse.waiting_for();
  if (!waiting_for_.empty()) effects_.notices.push_back(waiting_for_);
}

void Rank::Stop(v1::Dismissal dismissal) {
  if (stopped()) return;
  dismissal_ = std::move(dismissal);
  // With no lighthouse to end it, a collective could wait for ever.
  const absl::Status why =
      error().ok() ? absl::FailedPreconditionError("this rank has left the job") : error();
  CancelLane(why);
  CancelReplica(why);
}

void Rank::Fail(const absl::Status& why) { Stop(MakeDismissal(why)); }

absl::Status Rank::error() const {
  if (!dismissal_ || dismissal_->kind() == v1::Dismissal::KIND_FINISHED ||
      dismissal_->kind() == v1::Dismissal::KIND_DRAINED) {
    return absl::OkStatus();
  }
  const int code = dismissal_->code();
  const bool known = code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kInternal,
          dismissal_->text()};
}

void Rank::SendReport(bool heartbeat) {
  if (link_ != Link::kWelcomed || stopped()) return;
  last_sent_ = clock_.now();
  if (heartbeat) heartbeat_unanswered_ = true;
  v1::Report& report = *effects_.messages.emplace_back().mutable_report();
  report.set_history(quorum_.plan().history());
  report.set_epoch(quorum_.plan().epoch());
  report.set_round(round_);
  report.set_ended(ending_.has_value());
  *report.mutable_position() = position_;
  if (vote_) *report.mutable_vote() = *vote_;
  report.set_parked(phase_ == Phase::kParked);
  // Once it has been named, asking again could get it named twice.
  if (phase_ == Phase::kJoining && !in_epoch_ && !offered_) *report.mutable_join() = MakeJoin();
  report.set_finished(phase_ == Phase::kFinishing);
  report.set_drain(drain_);
  const auto& [lane, replica, gradients] = logs_;
  if (lane.used()) *report.mutable_lane() = lane.progress();
  if (replica.used()) *report.mutable_replica() = replica.progress();
  if (gradients.used()) *report.mutable_gradients() = gradients.progress();
  report.set_heal_bytes(heal_bytes_);
  report.set_excused(excused_);
  report.set_heartbeat(heartbeat);
}

v1::Join Rank::MakeJoin() const {
  v1::Join join;
  *join.mutable_ledger() = ledger_;
  join.mutable_held()->Add(held_.begin(), held_.end());
  join.set_spoiled(spoiled_);
  join.set_own_collectives(own_collectives_);
  if (ending_ && ending_->cause().kind() == v1::Cause::KIND_AUDIT) {
    join.mutable_hashes()->Add(hashes_.begin(), hashes_.end());
  }
  return join;
}

}  // namespace lightship::protocol
