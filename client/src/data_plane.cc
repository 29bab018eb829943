#include "client/src/data_plane.h"

#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/link_tester.h"
#include "lib/base/invariant.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/cuda/api.h"
#include "lib/collective/cuda/room.h"
#include "lib/collective/gpu_call.h"
#include "lib/collective/nccl/pair.h"
#include "lib/net/tls_session.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/messages.h"

namespace lightship::client {
namespace {

constexpr Duration kResolveInterval = std::chrono::milliseconds(200);

// Returns the local address that reaches a lighthouse. A lighthouse's name may not resolve until it
// has started, so this keeps trying for lighthouse_timeout.
absl::StatusOr<std::string> FindLocalHost(const Config& config) {
  const Time deadline = Clock::now() + config.lighthouse_timeout;
  for (bool first = true;; first = false) {
    absl::StatusOr<std::string> host;
    for (const net::Address& lighthouse : config.lighthouses) {
      host = net::LocalHostFor(lighthouse);
      if (host.ok()) return host;
    }
    if (Clock::now() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrCat("no lighthouse for ", base::FormatDuration(config.lighthouse_timeout),
                       " (lighthouse_timeout): ", host.status().message()));
    }
    if (first) {
      base::Log(base::LogLevel::kInfo, "waiting for a lighthouse: ", host.status().message());
    }
    std::this_thread::sleep_for(kResolveInterval);
    base::WaitHook::Poll();
    if (base::WaitHook::interrupted()) return absl::CancelledError("interrupted");
  }
}

// The ranks of one machine that have all been given one port take that and those after it.
absl::StatusOr<std::unique_ptr<net::DataPort>> ListenOnAPortOfItsOwn(const Config& config) {
  auto given = net::DataPort::Listen(config.data);
  if (given.ok() || config.data.port == 0) return given;
  net::Address next = config.data;
  for (int tried = 1; tried < config.local_ranks && next.port < UINT16_MAX; ++tried) {
    ++next.port;
    if (auto port = net::DataPort::Listen(next); port.ok()) return port;
  }
  return given;
}

}  // namespace

absl::StatusOr<std::unique_ptr<net::DataPort>> OpenDataPort(Config& config) {
  if (config.backend == Backend::kNccl) {
    RETURN_IF_ERROR(base::Annotate(collective::cuda::LoadNccl().status(), "backend is nccl"));
    RETURN_IF_ERROR(base::Annotate(collective::cuda::LoadDriver().status(), "backend is nccl"));
  }
  if (config.identity.settings().encrypt()) RETURN_IF_ERROR(net::TlsSession::Prepare());
  if (config.data.host.empty()) {
    ASSIGN_OR_RETURN(config.data.host, FindLocalHost(config));
    config.identity.set_may_relocate(config.data.is_local());
  }
  ASSIGN_OR_RETURN(auto port, ListenOnAPortOfItsOwn(config));
  config.identity.mutable_endpoint()->set_address(port->address().ToString());
  config.identity.mutable_capabilities()->add_offers(protocol::kQuickChangeCapability);
  config.identity.mutable_capabilities()->add_offers(protocol::kStripesCapability);
  config.identity.mutable_capabilities()->add_offers(protocol::kSharedQuorumCapability);
  LinkTester::Offer(*port, config.identity);
  return port;
}

DataPlane::DataPlane(const Config& config, std::unique_ptr<net::DataPort> port, Hooks hooks)
    : config_(config),
      nccl_{.watchdog = std::make_shared<collective::AbortWatchdog>(
                protocol::RankName(config.identity.replica(), config.identity.rank()),
                config.abort_timeout, std::move(hooks.abort_hung)),
            .failed = std::move(hooks.gpu_failed)},
      port_(std::move(port)) {
  for (auto& thread : continuations_) thread = std::make_shared<collective::ContinuationThread>();
}

std::unique_ptr<EpochGroups> DataPlane::StartEpoch(const v1::Quorum& quorum) {
  const base::MutexLock lock(mutex_);
  INVARIANT(port_ != nullptr);
  const collective::NcclRank* nccl = config_.backend == Backend::kGloo ? nullptr : &nccl_;
  std::unique_ptr<EpochGroups> previous =
      std::exchange(groups_, std::make_unique<EpochGroups>(port_, config_.identity, quorum, nccl,
                                                           lane_bytes_, groups_.get()));
  if (auto* gpu = expected_gpu_.load()) groups_->nccl(protocol::Group::kLane)->Start(*gpu);
  if (previous == nullptr) return nullptr;
  previous->Close();
  return std::exchange(retired_, std::move(previous));
}

bool DataPlane::has_groups() const {
  const base::MutexLock lock(mutex_);
  return groups_ != nullptr;
}

absl::Status DataPlane::PrepareForGpu(collective::Collective& collective, bool may_use_nccl) {
  collective.by_nccl = may_use_nccl && config_.backend != Backend::kGloo;
  ASSIGN_OR_RETURN(collective.gpu_call, collective::GpuCall::Mark(collective));
  const int index = collective.input.device().index;
  int first = -1;
  if (gpu_index_.compare_exchange_strong(first, index) || first == index) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the tensor is on GPU ", index,
                                                 ", but this rank's collectives are on GPU ", first,
                                                 "; run one rank for each GPU"));
}

// What is wrong with NCCL or the GPU is left for the first collective to report.
void DataPlane::ExpectGpu(int index) {
  if (config_.backend == Backend::kGloo || expected_gpu_ != nullptr) return;
  const absl::StatusOr<collective::cuda::Gpu*> gpu = collective::cuda::Gpu::Get(index);
  if (!gpu.ok() || !collective::cuda::LoadNccl().ok()) return;
  const base::MutexLock lock(mutex_);
  expected_gpu_ = *gpu;
  if (groups_ != nullptr) groups_->nccl(protocol::Group::kLane)->Start(**gpu);
}

void DataPlane::BeforeAttempt() const {
  nccl_.watchdog->NoteTrainer();
  collective::cuda::MakeRoomIfAsked();
}

bool DataPlane::lane_uses_nccl() const {
  const base::MutexLock lock(mutex_);
  const auto* nccl = groups_ == nullptr ? nullptr : groups_->nccl(protocol::Group::kLane).get();
  return nccl != nullptr && nccl->gpu() != nullptr;
}

void DataPlane::EndEarlyServing() {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->EndEarlyServing();
}

absl::Status DataPlane::TestNccl(const net::Peer& peer, Time deadline,
                                 const net::Cancellation& cancellation) {
  HealRoute route;
  if (const base::MutexLock lock(mutex_); groups_ != nullptr) route = groups_->heal_route();
  if (route.nccl == nullptr || route.nccl->gpu() == nullptr) return absl::OkStatus();
  const int rank = route.key.self < peer.name() ? 0 : 1;
  collective::GroupSpec pair = {route.key, rank, 2, 2, {{1 - rank, peer}}};
  pair.key.purpose = net::Purpose::kNcclTest;
  return collective::TestNcclLink(*route.nccl->gpu(), route.port, std::move(pair), nccl_.watchdog,
                                  deadline, cancellation);
}

collective::Promise DataPlane::MakePromise(protocol::Group group) const {
  return collective::Promise(continuations_[static_cast<int>(group)]);
}

absl::Status DataPlane::Submit(protocol::Group group, const collective::Collective& collective,
                               collective::CallPosition position, collective::Backend::Done done) {
  const base::MutexLock lock(mutex_);
  INVARIANT(groups_ != nullptr);
  if (group != protocol::Group::kReplica) groups_->EndEarlyServing();
  if (collective.by_nccl) collective.gpu_call->Assign(groups_->nccl(group));
  return groups_->backend(group).Submit(collective, position, std::move(done));
}

HealRoute DataPlane::heal_route() const {
  const base::MutexLock lock(mutex_);
  INVARIANT(groups_ != nullptr);
  return groups_->heal_route();
}

void DataPlane::CancelLane(const absl::Status& why, bool well) {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->CancelLane(why, well);
}

void DataPlane::CancelReplica(const absl::Status& why) {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->CancelReplica(why);
}

void DataPlane::CancelAll() {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->CancelAll();
}

void DataPlane::Close() {
  nccl_.watchdog->Close();
  // These outlive the lock, and are destroyed from the last to the first.
  std::shared_ptr<net::DataPort> port;
  std::unique_ptr<EpochGroups> retired;
  std::unique_ptr<EpochGroups> groups;
  const base::MutexLock lock(mutex_);
  port = std::move(port_);
  retired = std::move(retired_);
  groups = std::move(groups_);
}

}  // namespace lightship::client
