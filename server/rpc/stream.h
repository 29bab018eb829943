#pragma once

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lightship/v1/session.pb.h"

namespace lightship::server {

// The server's end of one Session call. For the loop's thread only. No call blocks or calls back.
class Stream {
 public:
  virtual ~Stream() = default;

  // Queues the response's deliveries, which may be batched with others that are waiting. Does
  // nothing after End.
  virtual void Send(const v1::SessionResponse& response) = 0;

  // Reads no more, sends what is queued and then `status`. The first call wins.
  virtual void End(const absl::Status& status) = 0;

  // An idle stream is ended after StreamLimits::idle_timeout. A new one is idle.
  virtual void SetIdle(bool idle) = 0;
};

class StreamHandler {
 public:
  virtual ~StreamHandler() = default;

  // An error ends the stream, and is what its client is told.
  virtual absl::Status OnMessage(Stream& stream, v1::RankMessage message) = 0;

  // Called once for every stream, however it ends. The stream must not be used afterwards.
  virtual void OnEnd(Stream& stream) = 0;
};

}  // namespace lightship::server
