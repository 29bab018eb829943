#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "server/rpc/event_loop.h"
#include "server/rpc/stream.h"
#include "server/rpc/stream_limits.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace lightship::server {

// Serves LighthouseService.Session on an event loop: takes calls, and moves their messages to and
// from a handler. For the loop's thread only.
//
// A stream that has used a millisecond of the loop's time goes to the back of a queue, and is not
// read meanwhile. So a flood slows only its sender, whom gRPC's flow control holds back.
class StreamService {
 public:
  // Unless it is 0, each stream is read no faster than `bytes_per_second`.
  StreamService(const StreamLimits& limits, size_t bytes_per_second, StreamHandler& handler);
  ~StreamService();

  // To be registered with the gRPC server, which must be running by Start.
  grpc::Service* service() const;
  void Start(EventLoop& loop);

  // Starts the writes that have been queued, and tells the handler of streams that have ended. True
  // if there were any such, in which case the handler may have more to send.
  bool Flush();

  // When the first stream in the queue may go on, or kNever.
  Time next_due() const { return queue_.empty() ? kNever : queue_.begin()->first; }

  // Lets streams that are due go on, for about a millisecond in all.
  void Resume(Time now);

  // Ends the streams that have run out of time. Call it often.
  void Tick(Time now);

  // Ends every stream with `status`, and those still to come.
  void EndAll(const absl::Status& status);

  // True once the gRPC server has been shut down and no operation is in flight.
  bool drained() const { return calls_.empty(); }

 private:
  class Call;
  class RawService;

  void AwaitCall();
  void Admit(Call& call);

  const StreamLimits limits_;
  const size_t bytes_per_second_;
  StreamHandler& handler_;
  const std::unique_ptr<RawService> service_;
  EventLoop* loop_ = nullptr;
  // Includes the call that waits for the next client.
  std::unordered_map<Call*, std::unique_ptr<Call>> calls_;
  // The calls that have changed since the last Flush.
  std::vector<Call*> touched_;
  std::multimap<Time, Call*> queue_;
  absl::Status closing_;
  std::set<std::pair<Time, Call*>> deadlines_;
};

}  // namespace lightship::server
