#include "lib/protocol/rank/leader_link.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// Heartbeats also expose a skipped collective, which must take well under a second.
constexpr Duration kLongestHeartbeatInterval = std::chrono::milliseconds(250);
// In the largest jobs, the gap between heartbeats grows by this for each rank.
constexpr Duration kGapPerRank = std::chrono::microseconds(25);
constexpr Duration kFirstComplaint = std::chrono::seconds(1);
constexpr Duration kComplaintInterval = std::chrono::seconds(30);

}  // namespace

LeaderLink::LeaderLink(v1::Hello identity, Duration lighthouse_timeout, Time now)
    : identity_(std::move(identity)),
      heartbeat_timeout_(std::chrono::milliseconds(identity_.settings().heartbeat_timeout_ms())),
      lighthouse_timeout_(lighthouse_timeout),
      heartbeat_interval_(
          std::min({heartbeat_timeout_ / 8, lighthouse_timeout / 4, kLongestHeartbeatInterval})),
      clock_(now, 2 * heartbeat_interval_),
      last_served_(now),
      next_complaint_(now + kFirstComplaint) {
  identity_.mutable_capabilities()->MergeFrom(OwnCapabilities());
}

void LeaderLink::OnStreamOpened(RankEffects& effects) {
  state_ = State::kOpening;
  last_heard_ = clock_.now();
  *effects.messages.emplace_back().mutable_hello() = identity_;
}

void LeaderLink::OnStreamClosed(const std::string& why) {
  state_ = State::kDown;
  trouble_ = why;
}

void LeaderLink::HangUp(const std::string& why, RankEffects& effects) {
  OnStreamClosed(why);
  effects.hang_up = true;
}

absl::StatusOr<bool> LeaderLink::OnMessage(const v1::LighthouseMessage& message,
                                           RankEffects& effects) {
  last_heard_ = clock_.now();
  heartbeat_unanswered_ = false;
  if (message.has_redirect()) {
    effects.redirect = message.redirect().address();
    HangUp(message.redirect().reason(), effects);
  }
  if (message.has_welcome()) RETURN_IF_ERROR(OnWelcome(message.welcome(), effects));
  if (!welcomed()) return false;
  last_served_ = clock_.now();
  next_complaint_ = clock_.now() + kFirstComplaint;
  return true;
}

absl::Status LeaderLink::OnWelcome(const v1::Welcome& welcome, RankEffects& effects) {
  // A lighthouse of the first release checks no capabilities, so the rank checks them too. Once it
  // has been in the job it may hold the only state, and waits for a lighthouse that will do.
  absl::Status usable = CheckCapabilities(identity_.capabilities(), welcome.capabilities());
  if (!usable.ok() && !admitted()) return usable;
  // Rule 4: adopt the term before reporting anything, and never go back to a lower one.
  if (welcome.term() < identity_.term() ||
      (welcome.term() == identity_.term() && welcome.leader() != identity_.leader())) {
    usable = absl::UnavailableError("the lighthouse's term is behind");
  }
  if (!usable.ok()) {
    HangUp(std::string(usable.message()), effects);
    return absl::OkStatus();
  }
  identity_.set_term(welcome.term());
  identity_.set_leader(welcome.leader());
  if (!admitted()) identity_.mutable_endpoint()->set_birth(welcome.birth());
  if (!welcome.node().empty() && !identity_.node_chosen()) identity_.set_node(welcome.node());
  // A lighthouse that knows of no step may just have lost its store.
  if (welcome.step() > 0) NoteJobStep(welcome.step());
  state_ = State::kWelcomed;
  leader_capabilities_ = welcome.capabilities();
  trouble_ = "it has stopped answering";
  return absl::OkStatus();
}

bool LeaderLink::Tick(uint32_t members, RankEffects& effects) {
  const Duration patience = state_ == State::kOpening
                                ? std::max(heartbeat_timeout_, kLeastTimeToOpen)
                                : heartbeat_timeout_;
  if (open() && clock_.now() - last_heard_ >= patience) {
    effects.silent = true;
    HangUp(absl::StrCat("no answer for ", base::FormatDuration(patience)), effects);
  }
  // A vote gets no answer until the verdict, so it must not put off the next sign of life.
  const Time since = heartbeat_unanswered_ ? last_sent_ : std::min(last_sent_, last_heard_);
  if (welcomed()) return clock_.now() - since >= HeartbeatGap(members);
  if (clock_.now() >= next_complaint_) {
    next_complaint_ = clock_.now() + kComplaintInterval;
    effects.notices.push_back("waiting for a lighthouse: " + trouble_);
  }
  return false;
}

// Heartbeats must not bury a lighthouse that is already behind, or one with thousands of ranks.
Duration LeaderLink::HeartbeatGap(uint32_t members) const {
  const uint64_t replicas = std::max(members, identity_.settings().min_replicas());
  const uint64_t each = identity_.settings().ranks_per_replica();
  const Duration longest = std::min(heartbeat_timeout_ * 3 / 8, lighthouse_timeout_ * 3 / 4);
  const Duration gap = IsLargeJob(replicas, each)
                           ? std::clamp(static_cast<int64_t>(replicas * each) * kGapPerRank,
                                        std::min(3 * heartbeat_interval_, longest), longest)
                           : heartbeat_interval_;
  return heartbeat_unanswered_ ? std::max(gap, 4 * heartbeat_interval_) : gap;
}

v1::Report& LeaderLink::NewReport(bool heartbeat, RankEffects& effects) {
  INVARIANT(welcomed());
  last_sent_ = clock_.now();
  if (heartbeat) heartbeat_unanswered_ = true;
  v1::Report& report = *effects.messages.emplace_back().mutable_report();
  report.set_heartbeat(heartbeat);
  return report;
}

absl::Status LeaderLink::CheckTimeout() const {
  if (clock_.now() - last_served_ < lighthouse_timeout_) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat(
      "no lighthouse for ", base::FormatDuration(lighthouse_timeout_), " (lighthouse_timeout): ",
      trouble_, ". Check the address, and that `lightship lighthouse` runs there"));
}

}  // namespace lightship::protocol
