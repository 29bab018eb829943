// Starting a step, with any heal that comes first, and deciding it.

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/src/trainer.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/base/wait_hook.h"
#include "lib/net/fork.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"

namespace lightship::client {
namespace {

using base::Log;
using base::LogLevel;
using protocol::Group;
using Start = protocol::Rank::Start;

template <typename Work>
auto Unlocked(std::unique_lock<std::mutex>& lock, const Work& work) {
  lock.unlock();
  const absl::Cleanup relock = [&] { lock.lock(); };
  return work();
}

absl::Status Reentered(const char* call) {
  return absl::FailedPreconditionError(absl::StrCat(
      call,
      " was called while StartStep or a commit is running; use one training thread, and "
      "do not call it from a save or load callback"));
}

}  // namespace

template <typename T>
void Trainer::DestroyUnlocked(Lock& lock, std::unique_ptr<T> object) {
  if (object == nullptr) return;
  Unlocked(lock, [&, data_port = data_port_] { object.reset(); });
}

absl::Status Trainer::RequireStep(const char* call) const {
  if (busy_) return Reentered(call);
  if (in_step_) return absl::OkStatus();
  RETURN_IF_ERROR(final_error_);
  return absl::FailedPreconditionError(
      absl::StrCat(call, " was called outside a step; call StartStep first"));
}

absl::Status Trainer::RequireBetweenSteps(const char* call) const {
  RETURN_IF_ERROR(final_error_);
  if (busy_) return Reentered(call);
  if (!in_step_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      call,
      " was called inside a step; end the step with ShouldCommit first, after ReportError "
      "if it is to be given up"));
}

absl::StatusOr<bool> Trainer::StartStep(int64_t until) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  Lock lock(mutex_);
  RETURN_IF_ERROR(RequireBetweenSteps("StartStep"));
  outcome_.reset();
  for (;;) {
    const v1::Position& position = rank_.position();
    if (finished_early_ ||
        (std::cmp_greater_equal(position.step(), until) && !position.damaged())) {
      outcome_ = Outcome::kFinished;
      return false;
    }
    // An attempt is waiting here if Rejoin began it, or if a heal went past an earlier `until`.
    if (rank_.phase() != Phase::kInRound) {
      ASSIGN_OR_RETURN(const bool entered, EnterAttempt(lock));
      if (!entered) return false;
    } else if (std::cmp_less(attempt_.step, until)) {
      in_step_ = true;
      return true;
    } else {
      // The job is past `until` and this rank lacks its state, so it votes no and asks for a heal.
      RETURN_IF_ERROR(Decide(lock).status());
    }
  }
}

absl::StatusOr<std::optional<Trainer::Attempt>> Trainer::Rejoin() {
  Lock lock(mutex_);
  RETURN_IF_ERROR(RequireBetweenSteps("Commit"));
  ASSIGN_OR_RETURN(const bool entered, EnterAttempt(lock));
  outcome_.reset();
  return entered ? std::optional(attempt_) : std::nullopt;
}

void Trainer::Resume() {
  const Lock lock(mutex_);
  in_step_ = true;
}

// Goes through any epochs that only heal. False if the rank is to stop.
absl::StatusOr<bool> Trainer::EnterAttempt(Lock& lock) {
  busy_ = true;
  const absl::Cleanup done = [&] { busy_ = false; };
  committed_ = false;
  AwaitCollectives(lock);
  for (;;) {
    ASSIGN_OR_RETURN(const Start start, AwaitRound(lock));
    if (start == Start::kDrained || start == Start::kFinishedElsewhere) {
      outcome_ = start == Start::kDrained ? Outcome::kDrained : Outcome::kFinishedElsewhere;
      if (groups_ != nullptr) groups_->CancelAll();
      return false;
    }
    if (start == Start::kNewEpoch && !rank_.quorum().secret().empty()) {
      rank_.contributing() ? Donate(lock) : Fetch(lock);
    }
    if (!rank_.quorum().plan().heal_only()) break;
    RETURN_IF_ERROR(Vote(lock, {}).status());
  }
  if (rank_.audit_due()) HashState(lock);
  RETURN_IF_ERROR(final_error_);

  const v1::Quorum& quorum = rank_.quorum();
  const bool first = attempt_.epoch != quorum.plan().epoch();
  const std::vector<uint64_t> batches = rank_.batches();
  attempt_ = {.serial = attempt_.serial + 1,
              .epoch = quorum.plan().epoch(),
              .lineage = quorum.plan().lineage(),
              .step = rank_.attempted_step(),
              .batches = {batches.begin(), batches.end()},
              .contributing = rank_.contributing(),
              .kept = first && quorum.member().kept(),
              .recompute = first && quorum.plan().recompute()};
  vetoed_ = false;
  return true;
}

absl::StatusOr<Start> Trainer::AwaitRound(Lock& lock) {
  RETURN_IF_ERROR(final_error_);
  NoteSigterm();
  rank_.Begin();
  Flush();
  absl::StatusOr<Start> start;
  base::Await(changed_, lock, [&] {
    start = rank_.PollBegin();
    return !start.ok() || *start != Start::kPending;
  });
  // The new groups must be in place before the effects, which may cancel them.
  std::unique_ptr<EpochGroups> old;
  if (start.ok() && *start == Start::kNewEpoch) {
    const collective::GpuSpec gpu = {.abort_timeout = config_.abort_timeout,
                                     .failed = [this](const auto& why) { OnGpuFailure(why); }};
    old = std::exchange(
        groups_, std::make_unique<EpochGroups>(*data_port_, config_.identity, rank_.quorum(), gpu));
  }
  Flush();
  DestroyUnlocked(lock, std::move(old));
  return start;
}

void Trainer::Donate(Lock& lock) {
  if (rank_.quorum().joiners().empty()) return;
  absl::StatusOr<Snapshot> snapshot = Unlocked(lock, [&] { return registry_.Capture(); });
  if (rank_.stopped()) return;
  if (!snapshot.ok()) {
    // Blaming the joiner too makes it back off, so that the rest can train meanwhile.
    rank_.Refuse(v1::Cause::KIND_LINK,
                 absl::StrCat("cannot save the state for a heal: ", snapshot.status().message()),
                 rank_.quorum().joiners(0).replica());
    Log(LogLevel::kError, name_,
        ": cannot save the state for a heal: ", snapshot.status().message());
    return Flush();
  }
  state_server_ = std::make_unique<StateServer>(
      *data_port_, groups_->heal_key(), groups_->joiners(), *std::move(snapshot),
      [this](const absl::Status& why) {
        const Lock failed_lock(mutex_);
        rank_.Refuse(v1::Cause::KIND_LINK, std::string(why.message()), net::SuspectOf(why));
        Flush();
      });
}

void Trainer::Fetch(Lock& lock) {
  if (rank_.stopped()) return;
  const net::ConnectionKey key = groups_->heal_key();
  const net::Peer donor = groups_->donor();
  const auto cancellation = groups_->heal_cancellation();
  absl::Status installed;
  const absl::Status fetched = Unlocked(lock, [&] {
    const auto snapshot = FetchSnapshot(key, donor, *cancellation, heal_bytes_);
    if (snapshot.ok()) installed = registry_.Install(*snapshot);
    return snapshot.status();
  });
  if (absl::IsResourceExhausted(fetched)) installed = fetched;
  if (!installed.ok()) {
    // Another try would go the same way.
    rank_.Fail(base::Annotate(installed, "cannot take the state of " + donor.name()));
  } else if (!fetched.ok()) {
    rank_.Refuse(v1::Cause::KIND_LINK, absl::StrCat("the heal failed: ", fetched.message()),
                 net::SuspectOf(fetched));
  } else {
    rank_.Healed();
    Log(LogLevel::kDebug, name_, ": healed to step ", rank_.position().step(), " by ",
        donor.name());
  }
  Flush();
}

void Trainer::HashState(Lock& lock) {
  const auto hashes = Unlocked(lock, [&] { return registry_.Hash(); });
  if (!hashes.ok()) {
    return Veto(absl::StrCat("cannot save the state for an audit: ", hashes.status().message()));
  }
  std::vector<v1::StateHash> list(hashes->size());
  for (size_t i = 0; i < list.size(); ++i) {
    list[i].set_name((*hashes)[i].name);
    list[i].set_hash((*hashes)[i].hash);
  }
  rank_.SetStateHashes(std::move(list));
}

absl::StatusOr<bool> Trainer::Vote(Lock& lock, std::vector<v1::Metric> metrics) {
  NoteSigterm();
  rank_.Vote(std::move(metrics));
  Flush();
  std::optional<absl::StatusOr<bool>> verdict;
  base::Await(changed_, lock, [&] { return (verdict = rank_.PollVerdict()).has_value(); });
  Flush();
  // The trainer is about to change the state that this serves.
  DestroyUnlocked(lock, std::move(state_server_));
  return verdict.value_or(false);
}

absl::StatusOr<bool> Trainer::ShouldCommit() {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  Lock lock(mutex_);
  RETURN_IF_ERROR(RequireStep("ShouldCommit"));
  if (has_gradient_sync_ && !vetoed_) {
    return absl::FailedPreconditionError(
        "ShouldCommit would commit gradients that have not been reduced; call "
        "GradientSync::Commit in its place");
  }
  absl::StatusOr<bool> verdict = Decide(lock);
  metrics_ = {};
  return verdict;
}

absl::StatusOr<bool> Trainer::Decide() {
  Lock lock(mutex_);
  RETURN_IF_ERROR(RequireStep("Commit"));
  return Decide(lock);
}

absl::StatusOr<bool> Trainer::Decide(Lock& lock) {
  busy_ = true;
  for (const Group group : {Group::kLane, Group::kReplica, Group::kGradients}) rank_.Close(group);
  AwaitCollectives(lock);
  absl::StatusOr<bool> verdict =
      Vote(lock, attempt_.contributing ? metrics_.Result() : std::vector<v1::Metric>());
  busy_ = in_step_ = false;
  committed_ = verdict.value_or(false);
  last_error_ = verdict.ok() ? rank_.refusal() : std::string(verdict.status().message());
  if (committed_) {
    metrics_ = {};
  } else if (verdict.ok()) {
    const uint32_t replicas = rank_.quorum().plan().holders();
    Log(LogLevel::kWarning, name_, ": step ", attempt_.step, " was not committed: ", last_error_,
        " (it began with enough replicas: ", replicas, ", for min_replicas ",
        config_.identity.settings().min_replicas(), ")");
  }
  return verdict;
}

absl::Status Trainer::Finish() {
  const Lock lock(mutex_);
  RETURN_IF_ERROR(RequireBetweenSteps("Finish"));
  finished_early_ = true;
  if (!rank_.stopped()) outcome_ = Outcome::kFinished;
  return absl::OkStatus();
}

void Trainer::ReportError(const std::string& reason) {
  const Lock lock(mutex_);
  if (in_step_) return Veto(reason);
  last_error_ = reason;
}

void Trainer::Veto(const std::string& reason) {
  vetoed_ = true;
  rank_.Refuse(v1::Cause::KIND_VETO, reason);
  Flush();
}

void Trainer::Record(const v1::Metric& metric) {
  const Lock lock(mutex_);
  absl::Status status = protocol::Validate(metric);
  if (status.ok() && !in_step_) status = absl::FailedPreconditionError("no step is in progress");
  if (status.ok() && !metrics_.Add(metric)) {
    status = absl::InvalidArgumentError(absl::StrCat("a step takes up to ", protocol::kMaxMetrics,
                                                     " names, each with one operation"));
  }
  if (status.ok()) return;
  Log(LogLevel::kWarning, name_, ": ", base::Quoted(metric.name()),
      " was not recorded: ", status.message());
}

void Trainer::DropMetrics() {
  const Lock lock(mutex_);
  metrics_ = {};
}

std::vector<int64_t> Trainer::ReadBatches() {
  const Lock lock(mutex_);
  if (!in_step_) return {};
  attempt_.batches_read = true;
  return attempt_.batches;
}

absl::StatusOr<Trainer::Attempt> Trainer::attempt() const {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  const Lock lock(mutex_);
  RETURN_IF_ERROR(RequireStep("GradientSync"));
  return attempt_;
}

bool Trainer::vetoed() const {
  const Lock lock(mutex_);
  return vetoed_;
}

uint64_t Trainer::committed_serial() const {
  const Lock lock(mutex_);
  return committed_ ? attempt_.serial : 0;
}

bool Trainer::AttachGradientSync() {
  const Lock lock(mutex_);
  return !std::exchange(has_gradient_sync_, true);
}

void Trainer::DetachGradientSync() {
  const Lock lock(mutex_);
  has_gradient_sync_ = false;
}

}  // namespace lightship::client
