#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "lib/collective/nccl/group.h"
#include "lib/net/data_port.h"

namespace lightship::client {

// The peers with which a rank exchanges state in one epoch, and how it connects to them.
struct HealRoute {
  std::shared_ptr<net::DataPort> port;
  net::ConnectionKey key;
  bool chunks = false;                 // As in v1::Plan.
  uint32_t passes_on = 0;              // As in v1::Quorum.
  net::Peer donor;                     // Set if this rank is to be healed.
  std::vector<net::Peer> more_donors;  // With chunks, these have the replicated state too.
  std::vector<net::Peer> joiners;      // The ranks whose donor this one is.
  // Fires when the epoch's lane groups are cancelled. It is shared because a fetch runs without a
  // lock, and so may outlive the groups.
  std::shared_ptr<const net::Cancellation> cancellation;

  // The lane's, by which chunks go from GPU to GPU. Null if the backend is Gloo.
  std::shared_ptr<collective::NcclGroup> nccl;
  int awaited_joiners = 0;  // How many of `joiners` are healed in the first round, and do not roll.
  Duration nccl_patience{};  // How long a joiner waits for NCCL's set-up.
};

}  // namespace lightship::client
