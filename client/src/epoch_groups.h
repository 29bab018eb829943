#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "client/src/state/heal_route.h"
#include "lib/collective/backend.h"
#include "lib/collective/nccl/group.h"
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
  // Opens `data_port` for the epoch. What the lane's groups receive is added to `lane_bytes`, which
  // must outlive this. `previous` is null in the rank's first epoch. Otherwise it must have no
  // collective running, gives up the groups that the quorum says to keep, and may then only be
  // closed. A new group begins to connect at once if the rank has used one of its kind. `nccl` is
  // null if the backend is Gloo.
  EpochGroups(std::shared_ptr<net::DataPort> data_port, const v1::Hello& identity,
              const v1::Quorum& quorum, const collective::NcclRank* nccl,
              std::atomic<uint64_t>& lane_bytes, EpochGroups* previous);
  // Joins the backends' threads, so the caller must hold no mutex that their callbacks take.
  ~EpochGroups();

  collective::Backend& backend(protocol::Group group) {
    return *backends_[static_cast<int>(group)];
  }
  // The lane's two groups share one. Null if the backend is Gloo.
  const std::shared_ptr<collective::NcclGroup>& nccl(protocol::Group group) const {
    return group == protocol::Group::kReplica ? replica_nccl_ : lane_nccl_;
  }
  const HealRoute& heal_route() const { return heal_route_; }

  // Cancels both lane groups, and any heal that is being fetched. If the lane is `well`, its
  // communicator may be kept.
  void CancelLane(const absl::Status& why, bool well);
  void CancelReplica(const absl::Status& why);

  void EndEarlyServing() {
    if (lane_nccl_ != nullptr) lane_nccl_->EndEarlyServing();
  }

  // Cancels every group without waiting for any, so that NCCL's aborts run side by side.
  void CancelAll();

  // Has the groups' threads close their connections and exit, and does not wait for that.
  void Close();

 private:
  const std::shared_ptr<net::DataPort> data_port_;  // Must outlive the backends.
  std::array<std::unique_ptr<collective::Backend>, protocol::kGroupCount> backends_;
  std::shared_ptr<collective::NcclGroup> lane_nccl_;
  std::shared_ptr<collective::NcclGroup> replica_nccl_;
  std::array<GroupShape, protocol::kGroupCount> shapes_;
  std::array<bool, protocol::kGroupCount> used_before_{};  // In some earlier epoch.
  // These two go on from epoch to epoch.
  net::LearnedFlows lane_flows_;
  net::LearnedFlows replica_flows_;
  const std::shared_ptr<net::Cancellation> heal_cancellation_ =
      std::make_shared<net::Cancellation>();
  HealRoute heal_route_;
};

}  // namespace lightship::client
