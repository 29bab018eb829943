#include "server/rpc/session_table.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace lightship::server {

using protocol::SessionId;

absl::Status SessionTable::OnMessage(Stream& stream, v1::RankMessage message) {
  const Route route = {&stream, message.channel()};
  if (message.body_case() == v1::RankMessage::BODY_NOT_SET) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a message on channel ", route.channel,
        " is malformed: it is no Hello, Report or Hangup; is the client from a later release?"));
  }
  const Time now = Clock::now();
  return message.has_hello() ? OnHello(route, message.hello(), now)
                             : OnFollowUp(route, message, now);
}

absl::Status SessionTable::OnHello(Route route, const v1::Hello& hello, Time now) {
  Channels& channels = streams_[route.stream];
  if (channels.open.contains(route.channel)) {
    return absl::FailedPreconditionError(
        absl::StrCat("channel ", route.channel, " is open already; each Hello needs a new one"));
  }
  if (channels.open.size() >= max_channels_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a stream carries at most ", max_channels_, " ranks; use more streams"));
  }
  const SessionId session{++last_session_};
  channels.open.emplace(route.channel, session);
  channels.highest = std::max(channels.highest, route.channel);
  route.relayed = hello.relayed();
  routes_.emplace(session, route);
  route.stream->SetIdle(false);
  core_.OnHello(session, hello, now);
  return absl::OkStatus();
}

absl::Status SessionTable::OnFollowUp(Route route, v1::RankMessage& message, Time now) {
  const auto channels = streams_.find(route.stream);
  if (channels == streams_.end() || route.channel > channels->second.highest) {
    return absl::FailedPreconditionError(
        absl::StrCat("channel ", route.channel, " has not been opened; send a Hello first"));
  }
  const auto open = channels->second.open.find(route.channel);
  // The client may have sent this before it saw that we closed the channel.
  if (open == channels->second.open.end()) return absl::OkStatus();
  const SessionId session = open->second;
  if (message.has_report()) {
    core_.OnReport(session, std::move(*message.mutable_report()), now);
  } else {
    Forget(session);
    core_.OnClose(session, /*rank_gone=*/true, now);
  }
  return absl::OkStatus();
}

void SessionTable::OnEnd(Stream& stream) {
  const auto channels = streams_.extract(&stream);
  if (channels.empty()) return;
  const Time now = Clock::now();
  for (const auto& [channel, session] : channels.mapped().open) {
    const bool relayed = routes_.extract(session).mapped().relayed;
    core_.OnClose(session, /*rank_gone=*/!relayed, now);
  }
}

void SessionTable::Deliver(protocol::Send send) {
  v1::Delivery delivery;
  *delivery.mutable_message() = std::move(send.message);
  Multicast(send.to, std::move(delivery));
}

void SessionTable::HangUp(const std::vector<SessionId>& sessions) {
  if (sessions.empty()) return;
  v1::Delivery delivery;
  delivery.mutable_hangup();
  Multicast(sessions, std::move(delivery));
  for (const SessionId session : sessions) Forget(session);
}

void SessionTable::SetLighthouses(std::vector<std::string> addresses) {
  if (addresses == lighthouses_) return;
  lighthouses_ = std::move(addresses);
  ++lighthouses_version_;
}

void SessionTable::Multicast(const std::vector<SessionId>& sessions, v1::Delivery delivery) {
  std::vector<Route> routes;
  routes.reserve(sessions.size());
  for (const SessionId session : sessions) {
    const auto route = routes_.find(session);
    if (route != routes_.end()) routes.push_back(route->second);
  }
  std::ranges::sort(routes, std::less(), &Route::stream);

  v1::SessionResponse response;
  v1::Delivery& addressed = *response.add_deliveries() = std::move(delivery);
  for (size_t i = 0; i < routes.size(); ++i) {
    addressed.add_channels(routes[i].channel);
    if (i + 1 < routes.size() && routes[i + 1].stream == routes[i].stream) continue;
    uint64_t& told = streams_[routes[i].stream].lighthouses_told;
    if (told != lighthouses_version_ && (told != 0 || addressed.message().has_welcome())) {
      told = lighthouses_version_;
      response.mutable_lighthouses()->Add(lighthouses_.begin(), lighthouses_.end());
    }
    routes[i].stream->Send(response);
    response.clear_lighthouses();
    addressed.clear_channels();
  }
}

void SessionTable::Forget(SessionId session) {
  const auto route = routes_.extract(session);
  if (route.empty()) return;
  Stream* stream = route.mapped().stream;
  Channels& channels = streams_[stream];
  channels.open.erase(route.mapped().channel);
  if (channels.open.empty()) stream->SetIdle(true);
}

}  // namespace lightship::server
