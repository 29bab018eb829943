#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "lib/base/clock.h"

namespace lightship::net {

// What a connection is for.
enum class Purpose : uint8_t {
  kLane,
  kReplica,
  kGradients,
  kHeal,
  kLinkTest,
  // Agreeing on a communicator of NCCL's: the lane's, the replica's, or one to test a link with.
  kLaneNccl,
  kReplicaNccl,
  kNcclTest,
};

// Identifies and authenticates the connections of one purpose in one epoch.
struct ConnectionKey {
  std::string job;
  uint64_t epoch = 0;
  std::string secret;  // From the quorum. Both ends prove that they know it; it is never sent.
  Purpose purpose = Purpose::kLane;
  std::string self;  // This rank's name, as Peer::name gives it.
  Duration connect_timeout = std::chrono::seconds(5);
  bool encrypt = false;  // Both ends must agree on this. Link tests never have it.
  // Tells apart the connections of a StripedLink. The hello has it as part of the initiator's name.
  int flow = 0;
};

}  // namespace lightship::net
