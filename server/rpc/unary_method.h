#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_unary_call.h>

#include <functional>
#include <list>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/rpc/event_loop.h"

namespace lightship::server {

// Serves one unary method on an event loop, for as long as the gRPC server runs.
template <typename Request, typename Response>
class UnaryMethod {
 public:
  using Writer = grpc::ServerAsyncResponseWriter<Response>;
  // The generated RequestXxx method, bound to its service and queue.
  using Await = std::function<void(grpc::ServerContext*, Request*, Writer*, void* tag)>;
  using Handle =
      std::function<absl::StatusOr<Response>(const grpc::ServerContext&, const Request&)>;
  // Queues a task for another thread, or returns the error that the client should get instead.
  using Executor = std::function<absl::Status(std::function<void()> task)>;

  // With an `executor`, responses are built and serialised on its thread. Without one, that happens
  // on the loop.
  UnaryMethod(Await await, Handle handle, Executor executor = nullptr)
      : await_(std::move(await)), handle_(std::move(handle)), executor_(std::move(executor)) {
    AwaitCall();
  }

  // True once the server has been shut down and every call has ended.
  bool drained() const { return calls_.empty(); }

 private:
  struct Call {
    grpc::ServerContext context;
    Request request;
    Writer writer{&context};
    EventLoop::Completion on_arrival;
    EventLoop::Completion on_finished;
  };
  using Calls = std::list<Call>;

  void AwaitCall() {
    const auto call = calls_.emplace(calls_.end());
    call->on_arrival = [this, call](bool ok) { ok ? Answer(*call) : End(call); };
    call->on_finished = [this, call](bool) { End(call); };
    await_(&call->context, &call->request, &call->writer, &call->on_arrival);
  }

  void Answer(Call& call) {
    AwaitCall();
    const auto respond = [this, &call] { Finish(call, handle_(call.context, call.request)); };
    if (!executor_) return respond();
    if (const absl::Status queued = executor_(respond); !queued.ok()) Finish(call, queued);
  }

  // Sends the response or its error.
  static void Finish(Call& call, const absl::StatusOr<Response>& response) {
    if (response.ok()) return call.writer.Finish(*response, grpc::Status::OK, &call.on_finished);
    call.writer.FinishWithError({static_cast<grpc::StatusCode>(response.status().code()),
                                 std::string(response.status().message())},
                                &call.on_finished);
  }

  // A call cannot be freed while its own completion runs, so it is kept until the next call ends.
  void End(typename Calls::iterator call) {
    ended_.clear();
    ended_.splice(ended_.end(), calls_, call);
  }

  const Await await_;
  const Handle handle_;
  const Executor executor_;
  Calls calls_;
  Calls ended_;
};

}  // namespace lightship::server
