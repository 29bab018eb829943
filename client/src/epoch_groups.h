#pragma once

#include <array>
#include <memory>
#include <vector>

#include "lib/collective/backend.h"
#include "lib/net/data_port.h"
#include "lib/protocol/common/group.h"
#include "lightship/v1/session.pb.h"

namespace lightship::client {

// A rank's data plane in one epoch. Thread-safe.
class EpochGroups {
 public:
  struct Shape {
    int rank = 0;
    int size = 1;
    int contributors = 1;
  };

  // Opens `data_port`, which must outlive this, for the epoch. Connects nothing yet.
  EpochGroups(net::DataPort& data_port, const v1::Hello& identity, const v1::Quorum& quorum,
              const collective::GpuSpec& gpu);
  ~EpochGroups() { CancelAll(); }

  static Shape ShapeOf(protocol::Group group, const v1::Hello& identity, const v1::Quorum& quorum);

  collective::Backend& backend(protocol::Group group) {
    return *backends_[static_cast<int>(group)];
  }

  // Both lane groups, and a heal that is being fetched.
  void CancelLane(const absl::Status& why);

  // When the epoch is over for this rank. NCCL's aborts then run side by side.
  void CancelAll();

  const net::ConnectionKey& heal_key() const { return heal_key_; }
  const net::Peer& donor() const { return donor_; }
  const std::vector<net::Peer>& joiners() const { return joiners_; }
  // Outlives this object if need be, since a fetch runs without any lock.
  std::shared_ptr<const net::Cancellation> heal_cancellation() const { return heal_cancellation_; }

 private:
  std::array<std::unique_ptr<collective::Backend>, protocol::kGroupCount> backends_;
  net::ConnectionKey heal_key_;
  net::Peer donor_;
  std::vector<net::Peer> joiners_;
  std::shared_ptr<net::Cancellation> heal_cancellation_ = std::make_shared<net::Cancellation>();
};

}  // namespace lightship::client
