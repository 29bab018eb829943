#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/rpc/event_loop.h"

namespace grpc {
class Service;
}

namespace lightship::server {

// Serves gRPC's health checking and reflection protocols beside a server's own services, from its
// event loop. Neither asks for a token, and gRPC's own implementations do not fit that:
//
// - Its health service answers from its own threads with the last status that was set, so a leader
//   whose loop is stuck would go on saying SERVING. It also adds Watch, with no limit on streams.
// - Its reflection service takes a thread for each open stream, from the pool that also answers
//   unknown methods. It echoes a request of any size, so a client that never reads the answers can
//   make each stream hold tens of megabytes.
class StandardServices {
 public:
  // `names` are the full names of the server's services. The server as a whole is healthy whenever
  // it answers, and each of those while `serving` says so.
  StandardServices(std::vector<std::string> names, std::function<bool()> serving);
  ~StandardServices();

  // To be registered with the gRPC server, which must be running by Start.
  std::vector<grpc::Service*> services() const;
  void Start(EventLoop& loop);

  // True once the gRPC server has been shut down and no call is in flight.
  bool drained() const;

 private:
  class Impl;
  const std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::server
