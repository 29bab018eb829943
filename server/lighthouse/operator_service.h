#pragma once

#include <memory>
#include <vector>

#include "lib/protocol/lighthouse/lighthouse.h"
#include "server/lighthouse/access.h"
#include "server/monitor/monitor.h"
#include "server/rpc/event_loop.h"

namespace grpc {
class Service;
}

namespace lightship::server {

// Serves v1.OperatorService, v1.AgentService, health and reflection on the loop that runs `core`,
// and v1.StatusService from the monitor.
class OperatorService {
 public:
  OperatorService(protocol::Lighthouse& core, monitor::Monitor& monitor,
                  const AccessPolicy& access);
  ~OperatorService();

  // To be registered with the gRPC server, which must be running by Start.
  std::vector<grpc::Service*> services() const;
  void Start(EventLoop& loop);

  // True once the gRPC server has been shut down and no call is in flight.
  bool drained() const;

 private:
  struct Impl;
  protocol::Lighthouse& core_;
  monitor::Monitor& monitor_;
  const AccessPolicy& access_;
  const std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::server
