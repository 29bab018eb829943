#include "client/src/rank_driver.h"

#include <algorithm>
#include <utility>

#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/cuda/api.h"
#include "lib/net/data_port.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::client {
namespace {

using base::Log;
using base::LogLevel;
using base::MutexLock;
using protocol::Group;

// How long Leave waits for a lighthouse to store that the job has finished.
constexpr Duration kFinishWait = std::chrono::seconds(10);

}  // namespace

RankDriver::RankDriver(const Config& config, Hooks hooks)
    : config_(config),
      hooks_(std::move(hooks)),
      name_(protocol::RankName(config.identity.replica(), config.identity.rank())),
      rank_(config.identity, config.lighthouse_timeout, Clock::now()) {
  if (config.drain_on_sigterm) sigterm_.emplace();
  uplink_ =
      std::make_unique<net::Uplink>(net::Uplink::Settings{config.lighthouses, rank_.tick_interval(),
                                                          protocol::kMaxMessageBytes, config.tls},
                                    static_cast<Listener&>(*this));
}

void RankDriver::Start() {
  const MutexLock lock(mutex_);
  uplink_->Start();
}

RankDriver::Admission RankDriver::AwaitAdmission() {
  const MutexLock lock(mutex_);
  base::Await(changed_, mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return rank_.admitted() || rank_.stopped() || base::WaitHook::interrupted();
  });
  return {base::WaitHook::interrupted() ? absl::CancelledError("interrupted") : rank_.error(),
          relocate_to_};
}

void RankDriver::Disconnect() {
  std::unique_ptr<net::Uplink> uplink;  // Outlives the lock, which its thread takes.
  const MutexLock lock(mutex_);
  uplink = std::move(uplink_);
}

void RankDriver::Fail(const absl::Status& why) {
  const MutexLock lock(mutex_);
  final_error_.Update(why);
  Stop(why);
}

void RankDriver::ExtendDeadline(absl::Duration duration) {
  const MutexLock lock(mutex_);
  const absl::Duration bounded =
      std::clamp(duration, absl::ZeroDuration(), absl::FromChrono(protocol::kMaxTimeout));
  excused_until_ = Clock::now() + absl::ToChronoNanoseconds(bounded);
}

void RankDriver::RequestDrain() {
  const MutexLock lock(mutex_);
  rank_.RequestDrain();
}

bool RankDriver::DrainRequested() {
  const MutexLock lock(mutex_);
  DrainIfSignalled();
  return rank_.drain_requested();
}

void RankDriver::OnCollectiveDone(Group group, absl::Status result,
                                  const collective::Promise& promise) {
  if (collective::cuda::IsFinal(result)) Fail(result);
  const MutexLock lock(mutex_);
  rank_.Complete(group, result, net::SuspectOf(result));
  promise.Complete(std::move(result));
  Flush();
}

void RankDriver::OnGpuFailure(const absl::Status& why) {
  if (collective::cuda::IsFinal(why)) return Fail(why);
  const MutexLock lock(mutex_);
  rank_.SetUsesNccl(hooks_.uses_nccl());
  Refuse(protocol::RefusalFor(why), std::string(why.message()), net::SuspectOf(why));
}

void RankDriver::OnAbortHung(const std::string& text) {
  Log(LogLevel::kError, name_, ": ", text);
  const MutexLock lock(mutex_);
  rank_.RequestDrain();
  Refuse(v1::Cause::KIND_LINK, text);
}

void RankDriver::OnServeFailure(const absl::Status& why) {
  const MutexLock lock(mutex_);
  Refuse(v1::Cause::KIND_LINK, std::string(why.message()), net::SuspectOf(why));
}

void RankDriver::OnLinksTested(v1::LinkResult result) {
  const MutexLock lock(mutex_);
  rank_.OnLinksTested(std::move(result));
  Flush();
}

absl::StatusOr<protocol::Rank::Start> RankDriver::AwaitRound(
    absl::FunctionRef<void(const v1::Quorum&)> make_groups) {
  RETURN_IF_ERROR(final_error_);
  DrainIfSignalled();
  rank_.Begin();
  Flush();
  absl::StatusOr<protocol::Rank::Start> start;
  base::Await(changed_, mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    start = rank_.PollBegin();
    return !start.ok() || *start != protocol::Rank::Start::kPending;
  });
  // The new groups must be in place before the effects, which may cancel them.
  if (start.ok() && *start == protocol::Rank::Start::kNewEpoch) make_groups(rank_.quorum());
  Flush();
  return start;
}

absl::StatusOr<bool> RankDriver::Vote(std::vector<v1::Metric> metrics) {
  DrainIfSignalled();
  ReadHealProgress();
  rank_.SetUsesNccl(hooks_.uses_nccl());
  rank_.SetComputeTime(compute_timer_.Lap());
  rank_.Vote(std::move(metrics));
  Flush();
  std::optional<absl::StatusOr<bool>> verdict;
  base::Await(changed_, mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return (verdict = rank_.PollVerdict()).has_value();
  });
  Flush();
  return verdict.value_or(false);
}

collective::CallPosition RankDriver::Issue(Group group, const collective::Collective& collective) {
  return {.step = rank_.attempted_step(),
          .between_steps = rank_.phase() != protocol::Rank::Phase::kInRound,
          .number = rank_.Issue(group, collective::Describe(collective))};
}

void RankDriver::AwaitGroup(Group group) {
  base::Await(changed_, mutex_,
              [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return rank_.running(group) == 0; });
}

void RankDriver::AwaitCollectives() {
  base::Await(changed_, mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return rank_.running(Group::kLane) == 0 && rank_.running(Group::kReplica) == 0 &&
           rank_.running(Group::kGradients) == 0;
  });
}

void RankDriver::Restore(const v1::SavedProgress& progress) { rank_.Restore(progress); }

void RankDriver::SetUntil(std::optional<uint64_t> until) { rank_.SetUntil(until); }

void RankDriver::CloseGroup(Group group) { rank_.Close(group); }

void RankDriver::Refuse(v1::Cause::Kind kind, const std::string& text, const std::string& suspect) {
  rank_.Refuse(kind, text, suspect);
  Flush();
}

void RankDriver::SetStateHashes(std::vector<v1::StateHash> hashes,
                                protocol::StateHashes::Method method) {
  rank_.SetStateHashes(std::move(hashes), method);
}

void RankDriver::SetDataOrder(const std::string& text) {
  const MutexLock lock(mutex_);
  rank_.SetDataOrder(text);
}

void RankDriver::RequestAudit() {
  const MutexLock lock(mutex_);
  rank_.RequestAudit();
}

std::string RankDriver::Agree(uint64_t topic, std::string value) {
  const MutexLock lock(mutex_);
  rank_.Propose(topic, std::move(value));
  Flush();
  std::optional<std::string> choice;
  base::Await(changed_, mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return (choice = rank_.PollChoice()).has_value();
  });
  return choice.value_or("");
}

void RankDriver::StartAudit(std::vector<v1::StateHash> hashes) {
  rank_.StartAudit(std::move(hashes));
  Flush();
}

v1::AuditAnswer RankDriver::AwaitAudit() {
  std::optional<v1::AuditAnswer> answer;
  base::Await(changed_, mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return (answer = rank_.PollAudit()).has_value();
  });
  return answer.value_or(v1::AuditAnswer());
}

void RankDriver::Healed() {
  rank_.Healed();
  Flush();
}

void RankDriver::Stop(const absl::Status& why) {
  rank_.Fail(why);
  Flush();
}

void RankDriver::Leave(bool finished) {
  final_error_.Update(absl::CancelledError("the Manager has been closed"));
  if (finished && !rank_.stopped() && rank_.quorum().has_plan()) {
    rank_.Finish();
    Flush();
    const auto stopped = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return rank_.stopped(); };
    if (!changed_.WaitUntil(mutex_, Clock::now() + kFinishWait, stopped)) {
      Log(LogLevel::kWarning, name_, ": could not tell a lighthouse that the job has finished");
    }
  }
  Stop(final_error());
  AwaitCollectives();
  sigterm_.reset();
}

void RankDriver::OnOpening() {
  const MutexLock lock(mutex_);
  rank_.OnStreamOpened(Clock::now());
  Flush();
}

void RankDriver::OnResponse(const v1::SessionResponse& response) {
  const MutexLock lock(mutex_);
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

void RankDriver::OnClosed(const absl::Status& why) {
  const MutexLock lock(mutex_);
  rank_.OnStreamClosed(std::string(why.message()), Clock::now());
  // A disagreement about TLS is final only for a new rank. One that is already training may hold
  // the only copy of the state, so it keeps trying while somebody mends the fault.
  if (absl::IsUnauthenticated(why) && !rank_.admitted()) rank_.Fail(why);
  Flush();
}

void RankDriver::OnTick() {
  const MutexLock lock(mutex_);
  const Time now = Clock::now();
  DrainIfSignalled();
  rank_.SetExcused(now < excused_until_);
  ReadHealProgress();
  rank_.SetCollectiveBytes(hooks_.collective_bytes());
  rank_.SetUsesNccl(hooks_.uses_nccl());
  rank_.Tick(now);
  Flush();
}

void RankDriver::Flush() {
  protocol::RankEffects effects = rank_.TakeEffects();
  if (uplink_ != nullptr) {
    if (!effects.messages.empty()) uplink_->Send(std::move(effects.messages));
    if (effects.hang_up) uplink_->Reconnect(effects.redirect, effects.silent);
    // Ending the stream tells the job at once that this rank is out, even if its process lives on.
    if (rank_.stopped()) uplink_->Stop();
  }
  if (!effects.cancel_lane.ok()) hooks_.cancel_lane(effects.cancel_lane, effects.lane_is_well);
  if (!effects.cancel_replica.ok()) hooks_.cancel_replica(effects.cancel_replica);
  if (effects.link_test) hooks_.test_links(*std::move(effects.link_test));
  for (const std::string& warning : effects.warnings) Log(LogLevel::kWarning, name_, ": ", warning);
  for (const std::string& notice : effects.notices) {
    Log(notice == rank_.quorum().plan().rollback() ? LogLevel::kError : LogLevel::kInfo, name_,
        ": ", notice);
  }
  if (const absl::Status error = rank_.error(); final_error_.ok() && !error.ok()) {
    final_error_ = error;
    hooks_.stopped(error);
  }
  changed_.NotifyAll();
}

void RankDriver::ReadHealProgress() {
  rank_.SetHealBytes(hooks_.heal_bytes());
  rank_.SetHealProgress(hooks_.heal_progress());
}

void RankDriver::DrainIfSignalled() {
  if (sigterm_ && sigterm_->signalled()) rank_.RequestDrain();
}

}  // namespace lightship::client
