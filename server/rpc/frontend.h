#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "server/rpc/listener.h"
#include "server/rpc/rpc_server.h"
#include "server/rpc/session_table.h"
#include "server/rpc/stream_service.h"

namespace lightship::server {

// What lighthouse and sidecar have in common: listening sockets, a gRPC server for ranks' sessions,
// and the one thread that runs them. Call Open, then Run, and at the end Stop.
class Frontend {
 public:
  // The lighthouse or sidecar behind the frontend. Every method is called on the loop's thread.
  class Driver : public SessionHandler {
   public:
    virtual void OnTick(Time now) = 0;
    // Called after each event, so that the driver can deliver the messages that it caused.
    virtual void OnTurn(SessionTable& sessions) = 0;
    // True if the driver's own gRPC services have no operation in flight.
    virtual bool drained() const { return true; }
  };

  // Each of `listen` is one address, or several with commas.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::vector<std::string>& listen,
                                                        uint16_t default_port);

  // `bytes_per_second` is as for StreamService.
  Frontend(std::unique_ptr<Listener> listener, const StreamLimits& limits, Duration tick,
           Driver& driver, size_t bytes_per_second = 0);

  // Starts gRPC, with the driver's own asynchronous services beside the sessions. With an
  // authority in `tls`, clients need a certificate from it.
  absl::Status Open(std::vector<grpc::Service*> services, const net::TlsFiles& tls);

  // Runs the loop on the caller's thread. Before Run only.
  void RunUntil(const std::function<bool()>& done);

  // Runs the loop on a thread of its own.
  void Run(bool accept);

  // Frees the ports, ends every stream with `why`, and joins the thread.
  void Stop(const absl::Status& why);

  // The first address listened on, with the real port.
  const std::string& address() const { return address_; }
  // The time of the loop's latest tick. Safe from any thread.
  Time last_turn() const { return last_turn_; }
  EventLoop& loop() { return rpc_->loop(); }

  // Runs `task` on the loop, and waits for its result. Between Run and Stop only.
  template <typename Task>
  std::invoke_result_t<Task> OnLoop(Task task) {
    const auto call = std::make_shared<std::packaged_task<std::invoke_result_t<Task>()>>(task);
    auto result = call->get_future();
    loop().Post([call] { (*call)(); });
    return result.get();
  }

 private:
  const std::string address_;
  const Duration tick_;
  Driver& driver_;
  std::unique_ptr<Listener> listener_;
  SessionTable sessions_;
  StreamService streams_;
  std::unique_ptr<RpcServer> rpc_;
  Time next_tick_;
  Time resumed_at_;
  std::atomic<Time> last_turn_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lightship::server
