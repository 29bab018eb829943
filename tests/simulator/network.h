#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "lightship/v1/session.pb.h"
#include "tests/simulator/world.h"

// The streams from ranks to sidecars and lighthouses, and from sidecars to lighthouses. Each keeps
// its order, and a partition holds messages up as TCP would. Single messages can still be lost,
// which is worse than what gRPC does.
namespace lightship::sim {

struct Stream;

// A process that accepts streams. Its name is its address.
class Server : public Process {
 public:
  using Process::Process;
  virtual void OnMessage(Stream& stream, v1::RankMessage message) = 0;
  // With `client_gone`, it looks as if the client has died.
  virtual void OnStreamClosed(Stream& stream, bool client_gone) = 0;
};

struct Stream {
  struct End {
    bool open = true;
    Time last_arrival;
  };

  uint64_t id = 0;
  Process* client = nullptr;
  Server* server = nullptr;  // Null if nothing has ever listened at the address.
  std::function<void(const v1::SessionResponse&)> on_response;
  std::function<void()> on_closed;
  End at_client;
  End at_server;
  bool severed = false;  // What is in flight will not arrive.
};

class Network {
 public:
  explicit Network(World& world) : world_(world) {}

  // The server takes the place of any other with its name.
  void Listen(Server& server) { servers_[server.name()] = &server; }

  // If no live server has the address, the client soon hears that the stream has closed.
  Stream& Open(Process& client, const std::string& address,
               std::function<void(const v1::SessionResponse&)> on_response,
               std::function<void()> on_closed);

  void Send(Stream& stream, v1::RankMessage message);
  void Send(Stream& stream, v1::Delivery delivery);

  // The server hears of it after the messages already sent.
  void Close(Stream& stream);

  // Both ends hear of it, each in its own time.
  void Break(Stream& stream, bool client_gone);

  // For a process that has died. If its machine went with it, its peers hear nothing.
  void Abandon(const Process& process, bool silently);

 private:
  Time Arrival(const Process& from, const Process& to, Stream::End& end);
  bool Lose(const Process& from, const Process& to, const google::protobuf::Message& message);
  void TellClient(Stream& stream);
  void TellServer(Stream& stream, bool client_gone);

  World& world_;
  std::map<std::string, Server*> servers_;
  std::deque<Stream> streams_;
};

}  // namespace lightship::sim
