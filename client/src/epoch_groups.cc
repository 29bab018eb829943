#include "client/src/epoch_groups.h"

#include <algorithm>
#include <string>
#include <utility>

#include "lib/base/invariant.h"
#include "lib/protocol/common/messages.h"

namespace lightship::client {

using collective::NcclGroup;
using protocol::Group;

namespace {

absl::string_view HostIn(absl::string_view address) {
  return address.substr(0, address.rfind(':'));
}

net::LearnedFlows OneFlow() { return std::make_shared<std::atomic<int>>(1); }

}  // namespace

GroupShape ShapeOf(Group group, const v1::Hello& identity, const v1::Quorum& quorum) {
  if (group == Group::kReplica) {
    const auto ranks = static_cast<int>(identity.settings().ranks_per_replica());
    return {static_cast<int>(identity.rank()), ranks, ranks};
  }
  if (!quorum.has_plan()) return {};
  return {static_cast<int>(quorum.member().index()), static_cast<int>(quorum.plan().members()),
          static_cast<int>(quorum.plan().holders())};
}

EpochGroups::EpochGroups(std::shared_ptr<net::DataPort> data_port, const v1::Hello& identity,
                         const v1::Quorum& quorum, const collective::NcclRank* nccl,
                         std::atomic<uint64_t>& lane_bytes, EpochGroups* previous)
    : data_port_(std::move(data_port)),
      lane_flows_(previous != nullptr ? previous->lane_flows_ : OneFlow()),
      replica_flows_(previous != nullptr ? previous->replica_flows_ : OneFlow()) {
  const auto lane = static_cast<int>(identity.rank());
  const auto self = std::ranges::find(quorum.siblings(), identity.rank(), &v1::Peer::index);
  INVARIANT(self != quorum.siblings().end());
  const absl::string_view own_host = HostIn(self->address());
  const auto peer_at = [&](const std::string& replica, int rank, const std::string& address) {
    return net::Peer{replica, rank, address, HostIn(address) == own_host};
  };
  const auto peer_of = [&](const v1::Peer& peer) {
    return peer_at(peer.replica(), lane, peer.address());
  };
  heal_route_.key = {.job = identity.job(),
                     .epoch = quorum.plan().epoch(),
                     .secret = quorum.secret(),
                     .purpose = net::Purpose::kHeal,
                     .self = protocol::RankName(identity.replica(), identity.rank()),
                     .connect_timeout = protocol::ConnectTimeout(identity.settings()),
                     .encrypt = identity.settings().encrypt()};
  // A quorum has no secret if its epoch ended before this rank heard of it. Its groups are then
  // cancelled before they are used.
  if (!quorum.secret().empty()) data_port_->Open(heal_route_.key);
  heal_route_.port = data_port_;
  heal_route_.chunks = quorum.plan().chunks();
  heal_route_.passes_on = quorum.passes_on();
  heal_route_.donor = peer_of(quorum.donor());
  for (const v1::Peer& more : quorum.more_donors()) {
    heal_route_.more_donors.push_back(peer_of(more));
  }
  for (const v1::Peer& joiner : quorum.joiners()) {
    heal_route_.joiners.push_back(peer_of(joiner));
    if (protocol::PartOf(quorum.plan(), joiner.index()) == protocol::Part::kHealer) {
      ++heal_route_.awaited_joiners;
    }
  }
  heal_route_.nccl_patience =
      std::chrono::milliseconds(identity.settings().straggler_timeout_ms()) / 4;
  heal_route_.cancellation = heal_cancellation_;

  std::vector<collective::GroupPeer> across;
  for (const v1::Peer& peer : quorum.lane()) {
    across.push_back({static_cast<int>(peer.index()), peer_of(peer)});
  }
  std::vector<collective::GroupPeer> siblings;
  for (const v1::Peer& peer : quorum.siblings()) {
    const auto rank = static_cast<int>(peer.index());
    if (rank != lane) siblings.push_back({rank, peer_at(identity.replica(), rank, peer.address())});
  }
  const auto spec_of = [&](Group group, net::Purpose purpose) {
    const auto [rank, size, contributors] = ShapeOf(group, identity, quorum);
    collective::GroupSpec spec{heal_route_.key, rank, size, contributors,
                               group == Group::kReplica ? siblings : across};
    spec.key.purpose = purpose;
    return spec;
  };
  if (nccl != nullptr) {
    heal_route_.nccl = lane_nccl_ = std::make_shared<NcclGroup>(
        data_port_, spec_of(Group::kLane, net::Purpose::kLaneNccl), *nccl,
        previous != nullptr ? std::move(previous->lane_nccl_) : nullptr);
    replica_nccl_ = std::make_shared<NcclGroup>(
        data_port_, spec_of(Group::kReplica, net::Purpose::kReplicaNccl), *nccl,
        previous != nullptr ? std::move(previous->replica_nccl_) : nullptr);
  }
  for (const auto& [group, purpose] : {std::pair(Group::kLane, net::Purpose::kLane),
                                       std::pair(Group::kReplica, net::Purpose::kReplica),
                                       std::pair(Group::kGradients, net::Purpose::kGradients)}) {
    const auto slot = static_cast<size_t>(group);
    const GroupShape shape = shapes_[slot] = ShapeOf(group, identity, quorum);
    const bool used = previous != nullptr && previous->backends_[slot]->used();
    used_before_[slot] = used || (previous != nullptr && previous->used_before_[slot]);
    const bool keep = group == Group::kReplica ? quorum.member().keeps_replica_group()
                                               : quorum.plan().keeps_lane_groups();
    collective::GroupSpec spec = spec_of(group, purpose);
    // The shape can differ only for a rank that has missed an epoch, and whose step is refused.
    if (keep && used && previous->shapes_[slot].rank == shape.rank &&
        previous->shapes_[slot].size == shape.size) {
      backends_[slot] = std::move(previous->backends_[slot]);
      backends_[slot]->EnterEpoch(std::move(spec.key), shape.contributors);
      continue;
    }
    if (group != Group::kReplica) spec.bytes_received = &lane_bytes;
    if (quorum.plan().stripes())
      spec.flows = group == Group::kReplica ? replica_flows_ : lane_flows_;
    backends_[slot] = collective::MakeGlooBackend(*data_port_, std::move(spec));
    if (used_before_[slot] && !quorum.secret().empty() && !quorum.plan().heal_only()) {
      backends_[slot]->Connect();
    }
  }
}

EpochGroups::~EpochGroups() {
  if (lane_nccl_ != nullptr) CancelAll();
  Close();
  backends_ = {};
  for (const auto& nccl : {lane_nccl_, replica_nccl_}) {
    if (nccl != nullptr) nccl->Close();
  }
}

void EpochGroups::CancelLane(const absl::Status& why, bool well) {
  backend(Group::kLane).Cancel(why);
  backend(Group::kGradients).Cancel(why);
  heal_cancellation_->Cancel(why);
  if (lane_nccl_ == nullptr) return;
  lane_nccl_->Cancel(why, well ? NcclGroup::Fate::kKeepIfInStep : NcclGroup::Fate::kAbort);
}

void EpochGroups::CancelReplica(const absl::Status& why) {
  backend(Group::kReplica).Cancel(why);
  if (replica_nccl_ != nullptr) replica_nccl_->Cancel(why, NcclGroup::Fate::kAbort);
}

void EpochGroups::CancelAll() {
  const absl::Status closed = absl::CancelledError("the group was closed");
  CancelLane(closed, /*well=*/false);
  CancelReplica(closed);
}

void EpochGroups::Close() {
  for (const auto& backend : backends_) {
    if (backend != nullptr) backend->Close();
  }
}

}  // namespace lightship::client
