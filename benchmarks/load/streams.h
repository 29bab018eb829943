#pragma once

#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>
#include <vector>

#include "lib/base/clock.h"
#include "lib/net/address.h"
#include "lightship/v1/session.pb.h"

namespace lightship::load {

// Many Session streams, each on a connection of its own, all run by the caller's thread. A stream
// that breaks ends the process, since the measurement would then mean nothing.
class Streams {
 public:
  using Handler = std::function<void(size_t stream, const v1::SessionResponse&)>;

  Streams(const net::Address& server, size_t count, Handler handler);
  ~Streams();

  // Add queues a message and Flush starts a write. Messages that queue up during a write are sent
  // together.
  v1::RankMessage& Add(size_t stream);
  void Flush(size_t index);

  // Reads no more from a stream, which the server may then end. What is queued is still sent.
  void Abandon(size_t stream);

  // Handles one completion, or returns at the deadline.
  void RunOne(Time deadline);

 private:
  struct Stream;

  Handler handler_;
  grpc::CompletionQueue queue_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace lightship::load
