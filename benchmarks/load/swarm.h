#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "benchmarks/load/streams.h"
#include "lib/protocol/rank/rank.h"

namespace lightship::load {

// A job of simulated ranks with default settings, one replica to a stream. They run the real rank
// protocol, but compute nothing, and their heals take no time.
class Swarm {
 public:
  // Returns once all train together. `losses` replicas can be lost before the job stalls.
  Swarm(const net::Address& lighthouse, size_t replicas, size_t ranks_per_replica, size_t losses);

  // Returns when the first rank has committed one more step.
  void RunRound();

  // Ends a replica, and returns when all the others' ranks have committed a step without it.
  void LoseReplica();

 private:
  struct SimulatedRank {
    protocol::Rank rank;
    uint64_t channel = 0;  // 0 while the rank has no open channel.
    uint64_t channels_used = 0;
    uint64_t committed_with = 0;  // How many members its last committed step had.
  };

  void RunUntil(const std::function<bool()>& done);
  void Tick();
  void OnResponse(size_t replica, const v1::SessionResponse& response);
  void Advance(SimulatedRank& simulated);
  void Flush(size_t replica);

  const size_t ranks_per_replica_;
  Streams streams_;
  std::vector<std::vector<SimulatedRank>> replicas_;
  size_t settled_ = 0;  // Ranks whose last step had every live replica as a contributor.
  Time next_tick_;
};

}  // namespace lightship::load
