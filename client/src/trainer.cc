#include "client/src/trainer.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/cuda/api.h"
#include "lib/net/fork.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::client {
namespace {

using base::Log;
using base::LogLevel;

// How long Close waits for a lighthouse to store that the job has finished.
constexpr Duration kFinishWait = std::chrono::seconds(10);
constexpr Duration kResolveInterval = std::chrono::milliseconds(200);

// The local address that reaches a lighthouse, whose name may not resolve until it has started.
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
    if (first) Log(LogLevel::kInfo, "waiting for a lighthouse: ", host.status().message());
    std::this_thread::sleep_for(kResolveInterval);
    base::WaitHook::Poll();
    if (base::WaitHook::interrupted()) return absl::CancelledError("interrupted");
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<Trainer>> Trainer::Connect(const Options& options) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  ASSIGN_OR_RETURN(Config config, Resolve(options));
  if (config.backend == Backend::kNccl) {
    RETURN_IF_ERROR(base::Annotate(collective::cuda::LoadNccl().status(), "backend is nccl"));
    RETURN_IF_ERROR(base::Annotate(collective::cuda::LoadDriver().status(), "backend is nccl"));
  }
  if (config.data.host.empty()) {
    ASSIGN_OR_RETURN(config.data.host, FindLocalHost(config));
    config.identity.set_may_relocate(config.data.is_local());
  }
  ASSIGN_OR_RETURN(auto data_port, net::DataPort::Listen(config.data));
  config.identity.mutable_endpoint()->set_address(data_port->address().ToString());
  auto trainer = std::make_shared<Trainer>(std::move(config), std::move(data_port));
  Lock lock(trainer->mutex_);
  base::Await(trainer->changed_, lock, [&] {
    return trainer->rank_.admitted() || trainer->rank_.stopped() || base::WaitHook::interrupted();
  });
  const absl::Status error =
      base::WaitHook::interrupted() ? absl::CancelledError("interrupted") : trainer->rank_.error();
  Options relocated = options;
  relocated.advertise = trainer->relocate_to_;
  lock.unlock();
  if (relocated.advertise) {
    trainer.reset();
    return Connect(relocated);
  }
  if (!error.ok()) return error;
  return trainer;
}

Trainer::Trainer(Config config, std::unique_ptr<net::DataPort> data_port)
    : config_(std::move(config)),
      name_(protocol::RankName(config_.identity.replica(), config_.identity.rank())),
      rank_(config_.identity, config_.lighthouse_timeout, Clock::now()),
      data_port_(std::move(data_port)) {
  if (config_.drain_on_sigterm) sigterm_.emplace();
  MakeManagedGroups();
  uplink_ = std::make_unique<net::Uplink>(
      net::Uplink::Settings{config_.lighthouses, rank_.tick_interval(), protocol::kMaxMessageBytes,
                            config_.tls},
      static_cast<Listener&>(*this));
  uplink_->Start();
}

Trainer::~Trainer() { Close(); }

void Trainer::Close() {
  if (net::InForkedChild()) return;
  std::call_once(closed_, [&] {
    Lock lock(mutex_);
    const bool finishes =
        outcome_ == Outcome::kFinished && !busy_ && !rank_.stopped() && rank_.quorum().has_plan();
    final_error_.Update(absl::CancelledError("the Manager has been closed"));
    if (finishes) {
      rank_.Finish();
      Flush();
      if (!changed_.wait_for(lock, kFinishWait, [&] { return rank_.stopped(); })) {
        Log(LogLevel::kWarning, name_, ": could not tell a lighthouse that the job has finished");
      }
    }
    rank_.Fail(final_error_);
    Flush();
    AwaitCollectives(lock);
    sigterm_.reset();
    // Destroyed from the last to the first, and without the mutex, which their threads take.
    const auto data_port = std::move(data_port_);
    const auto groups = std::move(groups_);
    const auto donation = std::move(state_server_);
    const auto uplink = std::move(uplink_);
    lock.unlock();
  });
}

void Trainer::Fail(const absl::Status& why) {
  const Lock lock(mutex_);
  final_error_.Update(why);
  rank_.Fail(why);
  Flush();
}

void Trainer::OnOpening() {
  const Lock lock(mutex_);
  rank_.OnStreamOpened(Clock::now());
  Flush();
}

void Trainer::OnResponse(const v1::SessionResponse& response) {
  const Lock lock(mutex_);
  for (const v1::Delivery& delivery : response.deliveries()) {
    const std::string& host = delivery.message().redirect().relocate_to();
    if (!host.empty() && config_.identity.may_relocate() && !rank_.admitted()) {
      relocate_to_ = host;
      rank_.Fail(absl::UnavailableError("the data port has to move"));
    }
    if (delivery.has_message()) rank_.OnMessage(delivery.message(), Clock::now());
    if (delivery.has_hangup()) rank_.OnHungUp();
  }
  Flush();
}

void Trainer::OnClosed(const absl::Status& why) {
  const Lock lock(mutex_);
  rank_.OnStreamClosed(std::string(why.message()), Clock::now());
  // A rank that is training waits for the fault to be mended, since it may hold the only state.
  if (absl::IsUnauthenticated(why) && !rank_.admitted()) rank_.Fail(why);
  Flush();
}

void Trainer::OnTick() {
  const Lock lock(mutex_);
  const Time now = Clock::now();
  NoteSigterm();
  rank_.SetExcused(now < excused_until_);
  rank_.SetHealBytes(heal_bytes_);
  rank_.Tick(now);
  Flush();
}

void Trainer::Flush() {
  protocol::RankEffects effects = rank_.TakeEffects();
  if (uplink_ != nullptr) {
    if (!effects.messages.empty()) uplink_->Send(std::move(effects.messages));
    if (effects.hang_up) uplink_->Reconnect(effects.redirect, effects.silent);
    // Peers learn at once that this rank is out, however long its process lives on.
    if (rank_.stopped()) uplink_->Stop();
  }
  if (groups_ != nullptr) {
    if (!effects.cancel_lane.ok()) groups_->CancelLane(effects.cancel_lane);
    if (!effects.cancel_replica.ok()) {
      groups_->backend(protocol::Group::kReplica).Cancel(effects.cancel_replica);
    }
  }
  for (const std::string& notice : effects.notices) {
    Log(notice == rank_.quorum().plan().rollback() ? LogLevel::kError : LogLevel::kInfo, name_,
        ": ", notice);
  }
  final_error_.Update(rank_.error());
  changed_.notify_all();
}

void Trainer::NoteSigterm() {
  if (sigterm_ && sigterm_->signalled()) rank_.RequestDrain();
}

void Trainer::RequestDrain() {
  const Lock lock(mutex_);
  rank_.RequestDrain();
}

bool Trainer::DrainRequested() {
  const Lock lock(mutex_);
  NoteSigterm();
  return rank_.drain_requested();
}

void Trainer::ExtendDeadline(absl::Duration duration) {
  const Lock lock(mutex_);
  const absl::Duration bounded =
      std::clamp(duration, absl::ZeroDuration(), absl::FromChrono(protocol::kMaxTimeout));
  excused_until_ = Clock::now() + absl::ToChronoNanoseconds(bounded);
}

void Trainer::Register(const std::function<absl::Status(StateRegistry&)>& add) {
  absl::Status status;
  {
    const Lock lock(mutex_);
    status = RequireBetweenSteps("RegisterState");
    if (status.ok()) status = base::Annotate(add(registry_), "RegisterState");
  }
  if (status.ok()) return;
  Log(LogLevel::kError, name_, ": ", status.message());
  Fail(status);
}

absl::Status Trainer::Restore(const std::string& bytes) {
  const auto progress = protocol::DecodeSavedProgress(bytes);
  if (!progress.ok()) {
    return base::Annotate(progress.status(), "cannot restore what should be SaveProgress's bytes");
  }
  const Lock lock(mutex_);
  RETURN_IF_ERROR(final_error_);
  if (busy_ || rank_.quorum().has_plan()) {
    return absl::FailedPreconditionError(
        "RestoreProgress was called after StartStep; load a checkpoint before the first step");
  }
  rank_.Restore(*progress);
  return absl::OkStatus();
}

std::string Trainer::last_error() const {
  const Lock lock(mutex_);
  return last_error_;
}

std::optional<Outcome> Trainer::outcome() const {
  const Lock lock(mutex_);
  return outcome_;
}

}  // namespace lightship::client
