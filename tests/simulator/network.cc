#include "tests/simulator/network.h"

#include <algorithm>
#include <utility>

namespace lightship::sim {

Stream& Network::Open(Process& client, const std::string& address,
                      std::function<void(const v1::SessionResponse&)> on_response,
                      std::function<void()> on_closed) {
  Stream& stream = streams_.emplace_back(Stream{.id = streams_.size(),
                                                .client = &client,
                                                .server = servers_[address],
                                                .on_response = std::move(on_response),
                                                .on_closed = std::move(on_closed)});
  if (stream.server == nullptr || !stream.server->alive()) {
    stream.at_server.open = false;
    TellClient(stream);
  }
  return stream;
}

void Network::Send(Stream& stream, v1::RankMessage message) {
  if (!stream.at_server.open || Lose(*stream.client, *stream.server, message)) return;
  world_.At(Arrival(*stream.client, *stream.server, stream.at_server), stream.server,
            [&stream, message = std::move(message)]() mutable {
              if (stream.severed || !stream.at_server.open) return;
              stream.server->OnMessage(stream, std::move(message));
            });
}

void Network::Send(Stream& stream, v1::Delivery delivery) {
  if (Lose(*stream.server, *stream.client, delivery)) return;
  v1::SessionResponse response;
  *response.add_deliveries() = std::move(delivery);
  world_.At(Arrival(*stream.server, *stream.client, stream.at_client), stream.client,
            [&stream, response = std::move(response)] {
              if (!stream.severed && stream.at_client.open) stream.on_response(response);
            });
}

void Network::Close(Stream& stream) {
  stream.at_client.open = false;
  TellServer(stream, /*client_gone=*/true);
}

void Network::Break(Stream& stream, bool client_gone) {
  stream.severed = true;
  TellClient(stream);
  TellServer(stream, client_gone);
}

void Network::Abandon(const Process& process, bool silently) {
  for (Stream& stream : streams_) {
    const bool is_client = stream.client == &process && stream.at_client.open;
    if (!is_client && !(stream.server == &process && stream.at_server.open)) continue;
    // Its last messages may not have left the machine.
    if (world_.random.Percent(50)) stream.severed = true;
    if (!silently) is_client ? Close(stream) : TellClient(stream);
  }
}

Time Network::Arrival(const Process& from, const Process& to, Stream::End& end) {
  // No partition comes between two processes of one machine.
  const Time arrival = from.machine() == to.machine()
                           ? world_.now() + 100us
                           : world_.OpenAt(from.machine(), to.machine()) + world_.Latency();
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
  const Time arrival = stream.server == nullptr
                           ? world_.now() + world_.Latency()
                           : Arrival(*stream.server, *stream.client, stream.at_client);
  world_.At(arrival, stream.client, [&stream] {
    if (std::exchange(stream.at_client.open, false)) stream.on_closed();
  });
}

void Network::TellServer(Stream& stream, bool client_gone) {
  if (!stream.at_server.open) return;
  world_.At(Arrival(*stream.client, *stream.server, stream.at_server), stream.server,
            [&stream, client_gone] {
              if (!std::exchange(stream.at_server.open, false)) return;
              stream.server->OnStreamClosed(stream, client_gone);
            });
}

}  // namespace lightship::sim
