#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "client/src/state/heal_route.h"
#include "lib/collective/backend.h"
#include "lib/net/data_port.h"
#include "lib/protocol/common/group.h"
#include "lightship/v1/session.pb.h"

namespace lightship::client {

// A rank's place in a process group.
struct GroupShape {
  int rank = 0;
  int size = 1;
  int contributors = 1;
};

// Before the first quorum, a lane group has only this rank.
GroupShape ShapeOf(protocol::Group group, const v1::Hello& identity, const v1::Quorum& quorum);

// The backends of a rank's process groups in one epoch. Thread-safe.
class EpochGroups {
 public:
  // Opens `data_port` for the epoch. Connects nothing yet. What the lane's groups receive is added
  // to `lane_bytes`, which must outlive this.
  EpochGroups(std::shared_ptr<net::DataPort> data_port, const v1::Hello& identity,
              const v1::Quorum& quorum, const collective::GpuSpec& gpu,
              std::atomic<uint64_t>& lane_bytes);
  // Joins the backends' threads, so the caller must hold no mutex that their callbacks take.
  ~EpochGroups() { CancelAll(); }

  collective::Backend& backend(protocol::Group group) {
    return *backends_[static_cast<int>(group)];
  }
  const HealRoute& heal_route() const { return heal_route_; }

  // Cancels both lane groups, and any heal that is being fetched.
  void CancelLane(const absl::Status& why);

  // Cancels every group without waiting for any, so that NCCL's aborts run side by side.
  void CancelAll();

 private:
  const std::shared_ptr<net::DataPort> data_port_;  // Must outlive the backends.
  std::array<std::unique_ptr<collective::Backend>, protocol::kGroupCount> backends_;
  const std::shared_ptr<net::Cancellation> heal_cancellation_ =
      std::make_shared<net::Cancellation>();
  HealRoute heal_route_;
};

}  // namespace lightship::client
