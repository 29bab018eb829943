#pragma once

#include <cstddef>
#include <cstdint>

#include "benchmarks/load/streams.h"

// The least that coordinating a step can cost. Over the same kind of gRPC stream, each client sends
// an empty message, and the server answers them all once it has heard from all.
namespace lightship::load {

// Prints its address, and serves that many streams until the process is ended.
[[noreturn]] void ServeBarrier(size_t streams);

class BarrierClients {
 public:
  BarrierClients(const net::Address& server, size_t count);

  // Returns when the first stream has passed the barrier once more.
  void RunRound();

 private:
  void Arrive(size_t stream);

  Streams streams_;
  uint64_t rounds_ = 0;
};

}  // namespace lightship::load
