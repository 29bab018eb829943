#pragma once

#include <memory>

#include "lib/protocol/lighthouse.h"
#include "server/lighthouse/access.h"
#include "server/rpc/event_loop.h"

namespace grpc {
class Service;
}

namespace lightship::server {

// Serves v1.OperatorService on the loop that runs `core`.
class OperatorService {
 public:
  OperatorService(protocol::Lighthouse& core, const Access& access);
  ~OperatorService();

  // To be registered with the gRPC server, which must be running by Start.
  grpc::Service* service() const;
  void Start(EventLoop& loop);

  // True once the gRPC server has been shut down and no call is in flight.
  bool drained() const;

 private:
  struct Impl;
  protocol::Lighthouse& core_;
  const Access& access_;
  const std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::server
