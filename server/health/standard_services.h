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

// gRPC's health checking and reflection beside a server's own services, on its event loop. gRPC's
// own reflection would give a thread to every stream that anyone leaves open.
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
