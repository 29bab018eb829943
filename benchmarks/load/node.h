#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "lib/protocol/rank/rank.h"
#include "lib/protocol/relay/relay.h"

namespace lightship::load {

// Simulated ranks of one replica, and their sidecar. They run the real rank protocol and the real
// relay, but compute nothing, and their heals and link tests take no time. As in a real job, each
// rank has a loss, a compute time and counts of bytes of its own.
class Node {
 public:
  // `hello` is that of the first rank, whose incarnation the others count on from.
  Node(v1::Hello hello, const std::string& host, uint32_t ranks);

  void Tick();
  void OnResponse(const v1::SessionResponse& response);
  // While they compute, the ranks send only heartbeats.
  void SetComputing(bool computing);
  // The sidecar's stream has broken, and it has opened another.
  void Reconnect();
  // Ends the ranks, and leaves the sidecar to say so.
  void Kill();

  // What the sidecar has to send to the lighthouse.
  std::vector<v1::RankMessage> TakeMessages();

  uint64_t step() const { return trainers_.front().rank.position().step(); }
  uint64_t epoch() const { return trainers_.front().rank.quorum().plan().epoch(); }
  // Whether the last step that each rank committed had this many contributors.
  bool committed_with(size_t replicas) const;

 private:
  struct Trainer {
    protocol::Rank rank;
    uint32_t lane = 0;
    uint64_t incarnation = 0;
    uint64_t session = 0;  // 0 while the rank has none.
    uint64_t sessions_used = 0;
    uint64_t committed_with = 0;
  };

  // Passes messages between the ranks and the relay until neither has more.
  void Exchange();
  void Train(Trainer& trainer) const;
  void TellRelay(Trainer& trainer);

  protocol::Relay relay_;
  std::vector<Trainer> trainers_;
  bool computing_ = false;
};

}  // namespace lightship::load
