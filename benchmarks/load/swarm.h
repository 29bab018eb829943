#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>

#include "benchmarks/load/node.h"
#include "benchmarks/load/streams.h"

namespace lightship::load {

// A job of simulated nodes, each on a stream of its own.
class Swarm {
 public:
  struct Shape {
    size_t replicas = 0;
    size_t ranks_per_replica = 0;
    size_t ranks_per_node = 0;  // It divides the number before it.
    size_t losses = 0;          // This many replicas can be lost before the job stalls.
  };

  // Returns once all train together.
  Swarm(const net::Address& lighthouse, const Shape& shape);

  // Returns when the first rank has committed one more step.
  void RunRound();

  // Ends a replica, and returns when all the others' ranks have committed a step without it.
  void LoseReplica();

  // Has the ranks compute for this long, and so send only heartbeats.
  void Compute(Duration length);

  // Moves to the lighthouse that has succeeded a dead one, and returns when every node has
  // committed a step that the successor decided. Ends the process if the quorum has changed
  // meanwhile.
  void FailOver(const net::Address& successor);

 private:
  void Connect(const net::Address& lighthouse, size_t nodes);
  void RunUntil(const std::function<bool()>& done);
  void RunUntilAllCommit(uint64_t least_step = 0);
  void Flush(size_t node);

  const size_t nodes_per_replica_;
  std::unique_ptr<Streams> streams_;
  std::deque<Node> nodes_;
  Time next_tick_;
};

}  // namespace lightship::load
