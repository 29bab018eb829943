#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_unary_call.h>

#include <list>
#include <utility>

#include "server/monitor/monitor.h"
#include "server/rpc/unary_method.h"

namespace lightship::server {

// Like UnaryMethod, but the answer is made and encoded on the monitor's thread. The event loop only
// hands the call over.
template <typename Request, typename Response>
class ReadingMethod {
 public:
  using Unary = UnaryMethod<Request, Response>;

  ReadingMethod(monitor::Monitor& monitor, typename Unary::Await await,
                typename Unary::Handle handle)
      : monitor_(monitor), await_(std::move(await)), handle_(std::move(handle)) {
    AwaitCall();
  }

  bool drained() const { return calls_.empty(); }

 private:
  struct Call {
    grpc::ServerContext context;
    Request request;
    typename Unary::Writer writer{&context};
    EventLoop::Completion on_arrival;
    EventLoop::Completion on_finished;
  };
  using Calls = std::list<Call>;

  void AwaitCall() {
    const auto call = calls_.emplace(calls_.end());
    call->on_arrival = [this, call](bool ok) { ok ? HandOver(*call) : End(call); };
    call->on_finished = [this, call](bool) { End(call); };
    await_(&call->context, &call->request, &call->writer, &call->on_arrival);
  }

  void HandOver(Call& call) {
    AwaitCall();
    if (monitor_.Post([this, &call] { Finish(call, handle_(call.context, call.request)); })) return;
    Finish(call, absl::UnavailableError("too many are reading at once; try again"));
  }

  static void Finish(Call& call, const absl::StatusOr<Response>& response) {
    Unary::Finish(call.writer, response, &call.on_finished);
  }

  // The call's own completion is running, so it is freed when the next one ends.
  void End(typename Calls::iterator call) {
    ended_.clear();
    ended_.splice(ended_.end(), calls_, call);
  }

  monitor::Monitor& monitor_;
  const typename Unary::Await await_;
  const typename Unary::Handle handle_;
  Calls calls_;
  Calls ended_;
};

}  // namespace lightship::server
