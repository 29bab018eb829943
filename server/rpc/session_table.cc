#include "server/rpc/session_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace lightship::server {

using protocol::SessionId;

absl::Status SessionTable::OnMessage(Stream& stream, v1::RankMessage message) {
  if (message.body_case() == v1::RankMessage::BODY_NOT_SET) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a message on channel ", message.channel(),
        " is malformed: it is no Hello, Report or Hangup; is the client from a later release?"));
  }
  const Time now = Clock::now();
  return message.has_hello() ? OnHello(stream, message.channel(), message.hello(), now)
                             : OnFollowUp(stream, message, now);
}

absl::Status SessionTable::OnHello(Stream& stream, uint64_t channel, const v1::Hello& hello,
                                   Time now) {
  Channels& channels = streams_[&stream];
  channels.stream = &stream;
  if (channels.open.contains(channel)) {
    return absl::FailedPreconditionError(
        absl::StrCat("channel ", channel, " is open already; each Hello needs a new one"));
  }
  if (channels.open.size() >= max_channels_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a stream carries at most ", max_channels_, " ranks; use more streams"));
  }
  const SessionId session{++last_session_};
  channels.open.emplace(channel, session);
  channels.highest = std::max(channels.highest, channel);
  routes_.emplace(session, Route{&channels, channel, hello.relayed()});
  stream.SetIdle(false);
  core_.OnHello(session, hello, now);
  return absl::OkStatus();
}

absl::Status SessionTable::OnFollowUp(Stream& stream, v1::RankMessage& message, Time now) {
  const auto channels = streams_.find(&stream);
  if (channels == streams_.end() || message.channel() > channels->second.highest) {
    return absl::FailedPreconditionError(
        absl::StrCat("channel ", message.channel(), " has not been opened; send a Hello first"));
  }
  if (!message.more_channels().empty()) return OnMergedReport(channels->second, message, now);
  const auto open = channels->second.open.find(message.channel());
  // The client may have sent this before it saw that we closed the channel.
  if (open == channels->second.open.end()) return absl::OkStatus();
  const SessionId session = open->second;
  if (message.has_report()) {
    core_.OnReport({&session, 1}, std::move(*message.mutable_report()), now);
  } else {
    Forget(session);
    core_.OnClose(session, /*rank_gone=*/true, now);
  }
  return absl::OkStatus();
}

absl::Status SessionTable::OnMergedReport(const Channels& channels, v1::RankMessage& message,
                                          Time now) {
  const size_t count = 1 + message.more_channels_size();
  if (!core_.takes_merged_reports() || !message.has_report() || count > max_channels_) {
    return absl::InvalidArgumentError(
        absl::StrCat("a message is malformed: only a report to a lighthouse can have "
                     "more_channels, and only for up to ",
                     max_channels_, " ranks"));
  }
  std::vector<SessionId> sessions;
  sessions.reserve(count);
  const auto add = [&](uint64_t channel) {
    const auto open = channels.open.find(channel);
    sessions.push_back(open != channels.open.end() ? open->second : SessionId::kNone);
  };
  add(message.channel());
  std::ranges::for_each(message.more_channels(), add);
  core_.OnReport(sessions, std::move(*message.mutable_report()), now);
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
  delivery.set_may_merge(send.message.has_welcome() && core_.takes_merged_reports());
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
  std::vector<Channels*> streams;
  for (size_t i = 0; i < sessions.size(); ++i) {
    // A large job's routes do not fit into the cache.
    constexpr size_t kLookAhead = 8;
    if (i + kLookAhead < sessions.size()) routes_.prefetch(sessions[i + kLookAhead]);
    const auto route = routes_.find(sessions[i]);
    if (route == routes_.end()) continue;
    Channels* channels = route->second.channels;
    if (channels->addressed.empty()) streams.push_back(channels);
    channels->addressed.push_back(route->second.channel);
  }

  v1::SessionResponse response;
  v1::Delivery& addressed = *response.add_deliveries() = std::move(delivery);
  for (Channels* channels : streams) {
    addressed.mutable_channels()->Assign(channels->addressed.begin(), channels->addressed.end());
    channels->addressed.clear();
    uint64_t& told = channels->lighthouses_told;
    if (told != lighthouses_version_ && (told != 0 || addressed.message().has_welcome())) {
      told = lighthouses_version_;
      response.mutable_lighthouses()->Add(lighthouses_.begin(), lighthouses_.end());
    }
    channels->stream->Send(response);
    response.clear_lighthouses();
  }
}

void SessionTable::Forget(SessionId session) {
  const auto route = routes_.extract(session);
  if (route.empty()) return;
  Channels& channels = *route.mapped().channels;
  channels.open.erase(route.mapped().channel);
  if (channels.open.empty()) channels.stream->SetIdle(true);
}

}  // namespace lightship::server
