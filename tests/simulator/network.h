#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "lib/protocol/common/effects.h"
#include "tests/simulator/world.h"

// The streams between ranks and lighthouses. Each keeps its order, and a partition holds messages
// up as TCP would. Single messages can still be lost, as they can in a relay.
namespace lightship::sim {

struct Stream;

class Client : public Process {
 public:
  using Process::Process;
  virtual void OnMessage(const v1::LighthouseMessage& message) = 0;
  virtual void OnStreamClosed() = 0;
};

class Server : public Process {
 public:
  using Process::Process;
  virtual void OnMessage(protocol::SessionId session, v1::RankMessage message) = 0;
  virtual void OnStreamClosed(protocol::SessionId session, bool rank_gone) = 0;
};

struct Stream {
  struct End {
    bool open = true;
    Time last_arrival;
  };

  protocol::SessionId session = protocol::SessionId::kNone;
  Client* client = nullptr;
  Server* server = nullptr;
  End at_client;
  End at_server;
  bool severed = false;  // What is in flight will not arrive.
};

class Network {
 public:
  explicit Network(World& world) : world_(world) {}

  // The server takes the place of any other with its name.
  void Listen(Server& server);
  const std::vector<Server*>& servers() const { return servers_; }

  // If the server is dead, the client soon hears that the stream has closed.
  Stream& Open(Client& client, Server& server);
  Stream& Find(protocol::SessionId session) { return streams_[static_cast<size_t>(session) - 1]; }

  void Send(Stream& stream, v1::RankMessage message);
  void Send(Stream& stream, const std::shared_ptr<const v1::LighthouseMessage>& message);

  // The other end hears of it after the messages already sent.
  void CloseAtClient(Stream& stream);
  void CloseAtServer(Stream& stream);

  // Both ends hear of it, each in its own time.
  void Break(Stream& stream, bool rank_gone);

  // For a process that has died. If its machine went with it, its peers hear nothing.
  void Abandon(const Process& process, bool silently);

 private:
  Time Arrival(const Process& from, const Process& to, Stream::End& end);
  bool Lose(const Process& from, const Process& to, const google::protobuf::Message& message);
  void TellClient(Stream& stream);
  void TellServer(Stream& stream, bool rank_gone);

  World& world_;
  std::vector<Server*> servers_;
  std::deque<Stream> streams_;
};

}  // namespace lightship::sim
