#include "tests/simulator/network.h"

#include <algorithm>
#include <utility>

namespace lightship::sim {

void Network::Listen(Server& server) {
  const auto seat = std::ranges::find(servers_, server.name(), &Server::name);
  (seat == servers_.end() ? servers_.emplace_back() : *seat) = &server;
}

Stream& Network::Open(Client& client, Server& server) {
  Stream& stream = streams_.emplace_back(Stream{.client = &client, .server = &server});
  stream.session = protocol::SessionId{streams_.size()};
  if (!server.alive()) CloseAtServer(stream);
  return stream;
}

void Network::Send(Stream& stream, v1::RankMessage message) {
  if (Lose(*stream.client, *stream.server, message)) return;
  world_.At(Arrival(*stream.client, *stream.server, stream.at_server), stream.server,
            [&stream, message = std::move(message)]() mutable {
              if (stream.severed || !stream.at_server.open) return;
              stream.server->OnMessage(stream.session, std::move(message));
            });
}

void Network::Send(Stream& stream, const std::shared_ptr<const v1::LighthouseMessage>& message) {
  if (Lose(*stream.server, *stream.client, *message)) return;
  world_.At(Arrival(*stream.server, *stream.client, stream.at_client), stream.client,
            [&stream, message] {
              if (!stream.severed && stream.at_client.open) stream.client->OnMessage(*message);
            });
}

void Network::CloseAtClient(Stream& stream) {
  stream.at_client.open = false;
  TellServer(stream, /*rank_gone=*/true);
}

void Network::CloseAtServer(Stream& stream) {
  stream.at_server.open = false;
  TellClient(stream);
}

void Network::Break(Stream& stream, bool rank_gone) {
  stream.severed = true;
  TellClient(stream);
  TellServer(stream, rank_gone);
}

void Network::Abandon(const Process& process, bool silently) {
  for (Stream& stream : streams_) {
    const bool is_client = stream.client == &process && stream.at_client.open;
    if (!is_client && !(stream.server == &process && stream.at_server.open)) continue;
    // Its last words may not have left the machine.
    if (world_.random.Percent(50)) stream.severed = true;
    if (!silently) is_client ? CloseAtClient(stream) : CloseAtServer(stream);
  }
}

Time Network::Arrival(const Process& from, const Process& to, Stream::End& end) {
  const Time arrival = world_.OpenAt(from.machine(), to.machine()) + world_.Latency();
  return end.last_arrival = std::max(end.last_arrival, arrival);
}

bool Network::Lose(const Process& from, const Process& to,
                   const google::protobuf::Message& message) {
  const bool lost = world_.random.Percent(world_.weather.lost_messages);
  if (world_.fingerprint != nullptr) {
    world_.fingerprint->Add(world_.now().time_since_epoch().count(), from.name(), to.name(),
                            message.SerializeAsString());
  }
  if (world_.trace != nullptr) {
    world_.Trace(from.name(), " -> ", to.name(), lost ? " (lost): " : ": ",
                 message.ShortDebugString());
  }
  return lost;
}

void Network::TellClient(Stream& stream) {
  world_.At(Arrival(*stream.server, *stream.client, stream.at_client), stream.client, [&stream] {
    if (std::exchange(stream.at_client.open, false)) stream.client->OnStreamClosed();
  });
}

void Network::TellServer(Stream& stream, bool rank_gone) {
  world_.At(Arrival(*stream.client, *stream.server, stream.at_server), stream.server,
            [&stream, rank_gone] {
              if (!std::exchange(stream.at_server.open, false)) return;
              stream.server->OnStreamClosed(stream.session, rank_gone);
            });
}

}  // namespace lightship::sim
