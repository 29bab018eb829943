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
#include "lib/collective/gpu_input.h"
#include "lib/protocol/common/capabilities.h"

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

}  // namespace

absl::StatusOr<std::unique_ptr<net::DataPort>> OpenDataPort(Config& config) {
  if (config.backend == Backend::kNccl) {
    RETURN_IF_ERROR(base::Annotate(collective::cuda::LoadNccl().status(), "backend is nccl"));
    RETURN_IF_ERROR(base::Annotate(collective::cuda::LoadDriver().status(), "backend is nccl"));
  }
  if (config.data.host.empty()) {
    ASSIGN_OR_RETURN(config.data.host, FindLocalHost(config));
    config.identity.set_may_relocate(config.data.is_local());
  }
  ASSIGN_OR_RETURN(auto port, net::DataPort::Listen(config.data));
  config.identity.mutable_endpoint()->set_address(port->address().ToString());
  config.identity.mutable_capabilities()->add_offers(protocol::kQuickChangeCapability);
  LinkTester::Offer(*port, config.identity);
  return port;
}

DataPlane::DataPlane(const Config& config, std::unique_ptr<net::DataPort> port,
                     GpuFailed gpu_failed)
    : config_(config),
      gpu_{.abort_timeout = config.abort_timeout, .failed = std::move(gpu_failed)},
      port_(std::move(port)) {
  for (auto& thread : continuations_) thread = std::make_shared<collective::ContinuationThread>();
}

std::unique_ptr<EpochGroups> DataPlane::StartEpoch(const v1::Quorum& quorum) {
  const base::MutexLock lock(mutex_);
  INVARIANT(port_ != nullptr);
  std::unique_ptr<EpochGroups> previous =
      std::exchange(groups_, std::make_unique<EpochGroups>(port_, config_.identity, quorum, gpu_,
                                                           lane_bytes_, groups_.get()));
  if (previous == nullptr) return nullptr;
  previous->Close();
  // NCCL's abort waits for the whole device, so it must be over before the new groups use that.
  if (gpu_index_ >= 0) return previous;
  return std::exchange(retired_, std::move(previous));
}

bool DataPlane::has_groups() const {
  const base::MutexLock lock(mutex_);
  return groups_ != nullptr;
}

absl::Status DataPlane::PrepareForGpu(collective::Collective& collective) {
  collective.by_nccl = config_.backend != Backend::kGloo;
  RETURN_IF_ERROR(collective::MarkGpuInput(collective));
  const int index = collective.input.device().index;
  int first = -1;
  if (gpu_index_.compare_exchange_strong(first, index) || first == index) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the tensor is on GPU ", index,
                                                 ", but this rank's collectives are on GPU ", first,
                                                 "; run one rank for each GPU"));
}

collective::Promise DataPlane::MakePromise(protocol::Group group) const {
  return collective::Promise(continuations_[static_cast<int>(group)]);
}

absl::Status DataPlane::Submit(protocol::Group group, const collective::Collective& collective,
                               collective::CallPosition position, collective::Backend::Done done) {
  const base::MutexLock lock(mutex_);
  INVARIANT(groups_ != nullptr);
  return groups_->backend(group).Submit(collective, position, std::move(done));
}

HealRoute DataPlane::heal_route() const {
  const base::MutexLock lock(mutex_);
  INVARIANT(groups_ != nullptr);
  return groups_->heal_route();
}

void DataPlane::CancelLane(const absl::Status& why) {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->CancelLane(why);
}

void DataPlane::CancelReplica(const absl::Status& why) {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->backend(protocol::Group::kReplica).Cancel(why);
}

void DataPlane::CancelAll() {
  const base::MutexLock lock(mutex_);
  if (groups_ != nullptr) groups_->CancelAll();
}

void DataPlane::Close() {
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
