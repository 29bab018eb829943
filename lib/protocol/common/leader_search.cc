#include "lib/protocol/common/leader_search.h"

#include <algorithm>
#include <utility>

namespace lightship::protocol {
namespace {

constexpr Duration kShortestBackOff = std::chrono::milliseconds(5);
// It is short because a new leader gives ranks only heartbeat_timeout to find it.
constexpr Duration kLongestBackOff = std::chrono::milliseconds(200);

}  // namespace

LeaderSearch::Target LeaderSearch::Open() {
  Target target{.redirect = std::exchange(redirect_, "")};
  // Lighthouses with stale news could send a client round in a circle, so a redirect that leads
  // only to another redirect is not followed further.
  if (stream_.redirected && !served()) target.redirect.clear();
  // An address that has fallen silent is passed over, even though it served the last stream.
  if (!std::exchange(silent_, false) && served()) next_address_ = 0;
  if (target.redirect.empty()) target.address = next_address_++ % addresses_;
  stream_ = {.redirected = !target.redirect.empty()};
  return target;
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
    if (!stream_.question) {
      NoteAnswer(delivery);
    } else if (delivery.message().pulse().lease_lapsed()) {
      lapsed = true;
    }
  }
  return lapsed && !stream_.probing ? StartProbe(0) : std::nullopt;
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

std::optional<LeaderSearch::Probe> LeaderSearch::StartProbe(size_t address) {
  if (address == addresses_) return std::nullopt;
  stream_.probing = address;
  return Probe{address, *stream_.question};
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
