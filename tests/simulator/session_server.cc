#include "tests/simulator/session_server.h"

#include "tests/simulator/history.h"

namespace lightship::sim {

using protocol::SessionId;

SessionServer::SessionServer(World& world, Network& network, std::string address, Machines machine)
    : Server(std::move(address), machine), world_(world), network_(network) {
  world_.Trace(name(), " starts");
  network_.Listen(*this);
}

void SessionServer::Kill(bool silently) {
  if (!alive()) return;
  world_.Trace(name(), " is gone");
  MarkDead();
  network_.Abandon(*this, silently);
}

void SessionServer::OnMessage(Stream& stream, v1::RankMessage message) {
  const Channel channel(stream.id, message.channel());
  const auto open = sessions_.find(channel);
  if (message.has_hello()) {
    if (open != sessions_.end()) {
      return world_.Violate(kWellFormed, stream.client->name() + " opens a channel twice");
    }
    const SessionId session{++last_session_};
    sessions_[channel] = session;
    routes_[session] = {&stream, message.channel(), message.hello().relayed()};
    OnHello(session, message.hello());
  } else if (!message.more_channels().empty()) {
    world_.Reach(Path::kReportsMerged);
    if (!takes_merged_reports()) return world_.Violate(kWellFormed, name() + " cannot unmerge");
    std::vector<SessionId> merged = {open != sessions_.end() ? open->second : SessionId::kNone};
    for (const uint64_t more : message.more_channels()) {
      const auto found = sessions_.find({stream.id, more});
      merged.push_back(found != sessions_.end() ? found->second : SessionId::kNone);
    }
    OnReport(merged, std::move(*message.mutable_report()));
  } else if (open == sessions_.end()) {
    return;  // The message has crossed a hangup, or its channel's Hello was lost.
  } else if (const SessionId session = open->second; message.has_report()) {
    OnReport({session}, std::move(*message.mutable_report()));
  } else {
    Forget(session);
    OnClose(session, /*rank_gone=*/true);
  }
  Flush();
}

void SessionServer::OnStreamClosed(Stream& stream, bool client_gone) {
  world_.Trace(name(), " sees the stream of ", stream.client->name(), " close");
  auto next = sessions_.lower_bound({stream.id, 0});
  while (next != sessions_.end() && next->first.first == stream.id) {
    const SessionId session = (next++)->second;
    // The end of a sidecar's stream says nothing about the ranks behind it.
    const bool relayed = Forget(session).relayed;
    OnClose(session, client_gone && !relayed);
  }
  Flush();
}

void SessionServer::Deliver(const protocol::Send& send) {
  v1::Delivery delivery;
  *delivery.mutable_message() = send.message;
  delivery.set_may_merge(send.message.has_welcome() && takes_merged_reports());
  Multicast(send.to, delivery);
}

void SessionServer::HangUp(const std::vector<SessionId>& sessions) {
  if (sessions.empty()) return;
  v1::Delivery delivery;
  delivery.mutable_hangup();
  Multicast(sessions, delivery);
  for (const SessionId session : sessions) {
    if (routes_.contains(session)) Forget(session);
  }
}

// Sends one delivery on each stream, for all of that stream's channels.
void SessionServer::Multicast(const std::vector<SessionId>& sessions,
                              const v1::Delivery& delivery) {
  std::map<uint64_t, std::pair<Stream*, v1::Delivery>> by_stream;
  for (const SessionId session : sessions) {
    const auto found = routes_.find(session);
    if (found == routes_.end()) continue;
    const Route& route = found->second;
    by_stream.try_emplace(route.stream->id, route.stream, delivery)
        .first->second.second.add_channels(route.channel);
  }
  for (auto& [id, addressed] : by_stream) {
    network_.Send(*addressed.first, std::move(addressed.second));
  }
}

SessionServer::Route SessionServer::Forget(SessionId session) {
  const Route route = routes_.extract(session).mapped();
  sessions_.erase({route.stream->id, route.channel});
  return route;
}

}  // namespace lightship::sim
