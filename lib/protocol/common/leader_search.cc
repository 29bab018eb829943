#include "lib/protocol/common/leader_search.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

constexpr Duration kShortestBackOff = std::chrono::milliseconds(5);
// It is short because a new leader gives ranks only heartbeat_timeout to find it.
constexpr Duration kLongestBackOff = std::chrono::milliseconds(200);

// Quick tries get a rank past dead endpoints in time. In a large job they would swamp a lighthouse
// that is only busy, so the gap between them grows with the number of ranks.
Duration RetryGapIn(const v1::Quorum& quorum) {
  const int64_t ranks = int64_t{quorum.plan().members()} *
                        std::max<int64_t>(quorum.ranks(), quorum.member().ranks_size());
  return std::chrono::milliseconds(std::clamp<int64_t>(ranks, 100, 1000));
}

}  // namespace

std::vector<LeaderSearch::Target> LeaderSearch::Open() {
  std::string redirect = std::exchange(redirect_, "");
  // Lighthouses with stale news could send a client round in a circle, so a redirect that leads
  // only to another redirect is not followed further.
  if (stream_.redirected && !served()) redirect.clear();
  // An address that has fallen silent is passed over, even though it served the last stream.
  if (!std::exchange(silent_, false) && served()) next_address_ = 0;
  stream_ = {.redirected = !redirect.empty()};

  std::vector<Target> targets;
  if (stream_.redirected) targets.push_back({.given = std::move(redirect)});
  for (size_t i = 0; i < candidates(); ++i) {
    targets.push_back(Candidate((next_address_ + i) % candidates()));
  }
  if (!stream_.redirected) ++next_address_;
  return targets;
}

LeaderSearch::Target LeaderSearch::Candidate(size_t index) const {
  return index < addresses_ ? Target{.address = index}
                            : Target{.given = standbys_[index - addresses_]};
}

void LeaderSearch::OnSend(const v1::RankMessage& message) {
  if (message.has_hello() && !stream_.question) {
    stream_.unanswered[message.channel()] = message.hello();
  }
  if (message.has_hangup()) stream_.unanswered.erase(message.channel());
}

std::optional<LeaderSearch::Probe> LeaderSearch::OnResponse(const v1::SessionResponse& response) {
  ++stream_.responses;
  bool lapsed = false;
  for (const v1::Delivery& delivery : response.deliveries()) {
    if (delivery.message().has_quorum()) retry_gap_ = RetryGapIn(delivery.message().quorum());
    if (!stream_.question) {
      NoteAnswer(delivery);
    } else if (delivery.message().pulse().lease_lapsed()) {
      lapsed = true;
    }
  }
  NoteLighthouses(response);
  return lapsed && !stream_.probing ? StartProbe(0) : std::nullopt;
}

// The list begins with the leader's own address, which this client has no need of.
void LeaderSearch::NoteLighthouses(const v1::SessionResponse& response) {
  if (response.lighthouses().empty()) return;
  standbys_.clear();
  for (const std::string& address : response.lighthouses()) {
    if (address.empty() || address == response.lighthouses(0)) continue;
    if (standbys_.size() < kMaxStandbys) standbys_.push_back(address);
  }
}

void LeaderSearch::NoteAnswer(const v1::Delivery& delivery) {
  for (const uint64_t channel : delivery.channels()) {
    auto hello = stream_.unanswered.extract(channel);
    if (!hello || !delivery.message().has_welcome()) continue;
    v1::Hello& question = stream_.question.emplace(std::move(hello.mapped()));
    question.set_term(delivery.message().welcome().term());
    question.set_scout(true);
    question.set_may_relocate(false);
    stream_.unanswered.clear();
  }
}

std::optional<LeaderSearch::Probe> LeaderSearch::OnProbeAnswer(const std::string& leader) {
  const std::optional<size_t> probed = std::exchange(stream_.probing, std::nullopt);
  if (!probed) return std::nullopt;
  if (leader.empty()) return StartProbe(*probed + 1);
  redirect_ = leader;
  stream_.superseded = true;
  return std::nullopt;
}

std::optional<LeaderSearch::Probe> LeaderSearch::StartProbe(size_t index) {
  if (index >= candidates()) return std::nullopt;
  stream_.probing = index;
  // A later leader is most likely one of the standbys, so they are asked first.
  return Probe{Candidate((addresses_ + index) % candidates()), *stream_.question};
}

void LeaderSearch::OnHangUp(const std::string& redirect, bool silent) {
  silent_ = silent;
  if (!redirect.empty()) redirect_ = redirect;
}

Duration LeaderSearch::OnEnded() {
  stream_.probing.reset();
  back_off_ = served() ? Duration() : std::clamp(2 * back_off_, kShortestBackOff, kLongestBackOff);
  return back_off_;
}

const v1::Hello* LeaderSearch::unanswered_hello() const {
  return stream_.unanswered.empty() ? nullptr : &stream_.unanswered.begin()->second;
}

}  // namespace lightship::protocol
