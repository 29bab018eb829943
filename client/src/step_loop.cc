#include "client/src/step_loop.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/src/shield.h"
#include "lib/base/invariant.h"
#include "lib/base/log.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/cuda/api.h"
#include "lib/collective/gpu_call.h"
#include "lib/collective/memory.h"
#include "lib/net/fork.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"

namespace lightship::client {
namespace {

using base::Log;
using base::LogLevel;
using base::MutexLock;
using base::MutexUnlock;
using protocol::Group;
using protocol::Part;
using protocol::Rank;

// A heal that takes this long is worth a warning.
constexpr Duration kNotableHeal = std::chrono::seconds(1);

// Limits a group's running collectives, since each pins the caller's memory. GradientSync's group
// is exempt, because the number of buckets bounds it.
constexpr size_t kMaxRunning = 1024;

// The ProcessGroup that user code holds.
class ManagedGroup final : public ProcessGroup {
 public:
  ManagedGroup(StepLoop& loop, Group group) : loop_(loop), group_(group) {}

  int rank() const override { return loop_.shape(group_).rank; }
  int size() const override { return loop_.shape(group_).size; }

 private:
  Work Submit(const collective::Collective& collective) override {
    collective::Collective call = collective;
    const absl::StatusOr<Work> work = Shielded(loop_, [&] { return loop_.Submit(group_, call); });
    return work.ok() ? *work : Work(work.status());
  }

  StepLoop& loop_;
  Group group_;
};

absl::Status Reentered(const char* call) {
  return absl::FailedPreconditionError(absl::StrCat(
      call,
      " was called while StartStep or a commit is running; use one training thread, and "
      "do not call it from a save or load callback"));
}

std::string CannotAudit(const absl::Status& why) {
  return absl::StrCat("cannot save the state for an audit: ", why.message());
}

// Returns nothing if the rank goes on.
std::optional<Outcome> OutcomeOf(Rank::Start start) {
  if (start == Rank::Start::kDrained) return Outcome::kDrained;
  if (start == Rank::Start::kFinished) return Outcome::kFinished;
  if (start == Rank::Start::kFinishedElsewhere) return Outcome::kFinishedElsewhere;
  return std::nullopt;
}

// Describes the attempt in the round that `rank` has just entered.
Attempt AttemptAfter(const Attempt& previous, const Rank& rank, bool heal_failed) {
  const v1::Quorum& quorum = rank.quorum();
  const bool first_of_epoch = previous.epoch != quorum.plan().epoch();
  const std::vector<uint64_t> batches = rank.batches();
  return {.serial = previous.serial + 1,
          .epoch = quorum.plan().epoch(),
          .lineage = quorum.plan().lineage(),
          .step = rank.attempted_step(),
          .batches = {batches.begin(), batches.end()},
          .contributing = rank.contributing(),
          .kept = first_of_epoch && quorum.member().kept(),
          .recompute = first_of_epoch && quorum.plan().recompute(),
          .heal_failed = heal_failed};
}

}  // namespace

absl::StatusOr<std::shared_ptr<StepLoop>> StepLoop::Connect(const Options& options) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  ASSIGN_OR_RETURN(Config config, Resolve(options));
  ASSIGN_OR_RETURN(auto data_port, OpenDataPort(config));
  auto loop = std::make_shared<StepLoop>(std::move(config), std::move(data_port));
  const RankDriver::Admission admission = loop->driver_.AwaitAdmission();
  if (admission.relocate_to) {
    loop.reset();
    Options relocated = options;
    relocated.advertise = admission.relocate_to;
    return Connect(relocated);
  }
  RETURN_IF_ERROR(admission.status);
  return loop;
}

StepLoop::StepLoop(Config config, std::unique_ptr<net::DataPort> data_port)
    : config_(std::move(config)),
      agent_(config_.agent),
      healer_(std::bind_front(&RankDriver::OnServeFailure, &driver_)),
      driver_(config_, {.cancel_lane = std::bind_front(&DataPlane::CancelLane, &data_plane_),
                        .cancel_replica = std::bind_front(&DataPlane::CancelReplica, &data_plane_),
                        .test_links = std::bind_front(&LinkTester::Start, &link_tester_),
                        .heal_bytes = std::bind_front(&Healer::bytes_fetched, &healer_),
                        .heal_progress = std::bind_front(&Healer::progress, &healer_),
                        .collective_bytes = std::bind_front(&DataPlane::lane_bytes, &data_plane_),
                        .uses_nccl = std::bind_front(&DataPlane::lane_uses_nccl, &data_plane_),
                        .stopped = std::bind_front(&AgentReporter::OnError, &agent_)}),
      link_tester_(config_.identity, std::bind_front(&DataPlane::TestNccl, &data_plane_),
                   std::bind_front(&RankDriver::OnLinksTested, &driver_)),
      data_plane_(config_, std::move(data_port),
                  {.gpu_failed = std::bind_front(&RankDriver::OnGpuFailure, &driver_),
                   .abort_hung = std::bind_front(&RankDriver::OnAbortHung, &driver_)}) {
  for (int group = 0; group < protocol::kGroupCount; ++group) {
    groups_[group] = std::make_unique<ManagedGroup>(*this, static_cast<Group>(group));
  }
  driver_.Start();
}

StepLoop::~StepLoop() { Close(); }

void StepLoop::Close() {
  if (net::InForkedChild()) return;
  std::call_once(closed_, [this] {
    {
      const MutexLock lock(mutex());
      const bool finished = outcome_ == Outcome::kFinished && !busy();
      // Until now the program could have gone on to a later `until`.
      if ((finished && driver_.final_error().ok()) || outcome_ == Outcome::kFinishedElsewhere) {
        agent_.OnFinished();
      }
      if (outcome_ == Outcome::kDrained && !drain_seen_) {
        Log(LogLevel::kWarning, driver_.name(), ": this replica was drained at step ",
            driver_.rank().position().step(),
            ", before the end of training, and the program never looked at `outcome`. Do not take "
            "its model for the result. Exit with 75 after a drain, or start it with `lightship "
            "run`, so that a scheduler starts it again");
      }
      driver_.Leave(finished);
    }
    // The rank has stopped, so no other thread can start an epoch, a collective or a heal now.
    // These join threads that take the mutex.
    driver_.Disconnect();
    link_tester_.Stop();
    healer_.Close();
    data_plane_.Close();
  });
}

void StepLoop::Fail(const absl::Status& why) {
  {
    const MutexLock lock(mutex());
    // The trainer may get this error in place of the verdict, and so never apply the update.
    torn_ = torn_ || updating_;
  }
  driver_.Fail(why);
}

std::string StepLoop::last_error() const {
  const MutexLock lock(mutex());
  return last_error_;
}

std::optional<Outcome> StepLoop::outcome() const {
  const MutexLock lock(mutex());
  drain_seen_ = drain_seen_ || outcome_ == Outcome::kDrained;
  return outcome_;
}

std::optional<Outcome> StepLoop::PeekOutcome() const {
  const MutexLock lock(mutex());
  return outcome_;
}

std::optional<int64_t> StepLoop::committed_step() const {
  const MutexLock lock(mutex());
  const Rank& rank = driver_.rank();
  if (updating_ || torn_ || !rank.holds_committed_state()) return std::nullopt;
  return rank.position().step();
}

bool StepLoop::stranded() const {
  const MutexLock lock(mutex());
  const absl::Status& error = driver_.final_error();
  const Rank& rank = driver_.rank();
  return rank.left_unheard() || rank.left_primary_in_doubt() ||
         !(error.ok() || absl::IsCancelled(error));
}

void StepLoop::Register(const std::function<absl::Status(StateRegistry&)>& add) {
  absl::Status status;
  {
    const MutexLock lock(mutex());
    status = RequireBetweenSteps("RegisterState");
    if (status.ok()) status = base::Annotate(add(healer_.registry()), "RegisterState");
  }
  if (status.ok()) return;
  Log(LogLevel::kError, driver_.name(), ": ", status.message());
  Fail(status);
}

void StepLoop::BlockForLastHeal() {
  const MutexLock lock(mutex());
  driver_.BlockForLastHeal();
}

absl::Status StepLoop::Restore(const std::string& bytes) {
  const auto progress = protocol::DecodeSavedProgress(bytes);
  if (!progress.ok()) {
    return base::Annotate(progress.status(), "cannot restore what should be SaveProgress's bytes");
  }
  const MutexLock lock(mutex());
  RETURN_IF_ERROR(driver_.final_error());
  if (busy() || driver_.rank().quorum().has_plan()) {
    return absl::FailedPreconditionError(
        "RestoreProgress was called after StartStep; load a checkpoint before the first step");
  }
  driver_.Restore(*progress);
  return absl::OkStatus();
}

// Starting a step, with any heal that comes first.

absl::StatusOr<bool> StepLoop::StartStep(int64_t until) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  const MutexLock lock(mutex());
  updating_ = false;
  if (!busy() && !driver_.final_error().ok()) LetGoOfState();
  RETURN_IF_ERROR(RequireBetweenSteps("StartStep"));
  outcome_.reset();
  const bool limited = until != Manager::kForever && !finished_early_;
  driver_.SetUntil(limited ? std::optional<uint64_t>(std::max<int64_t>(until, 0)) : std::nullopt);
  for (;;) {
    const v1::Position& position = driver_.rank().position();
    if (finished_early_ ||
        (std::cmp_greater_equal(position.step(), until) && !position.damaged())) {
      EndLoop(FinishedOutcome());
      LetGoOfState();
      return false;
    }
    // The rank is already in a round if Rejoin began an attempt, or if an earlier StartStep began
    // one and then found that a heal had taken it past `until`.
    if (driver_.rank().phase() != Rank::Phase::kInRound) {
      ASSIGN_OR_RETURN(const bool begun, BeginAttempt());
      if (!begun) return false;
    } else if (std::cmp_less(attempt_.terms->step, until)) {
      stage_ = Stage::kInStep;
      return true;
    } else {
      // The job is past `until` and this rank lacks its state, so it votes no and asks for a heal.
      stage_ = Stage::kStarting;
      RETURN_IF_ERROR(EndAttempt().status());
    }
  }
}

absl::StatusOr<std::shared_ptr<const Attempt>> StepLoop::Rejoin() {
  const MutexLock lock(mutex());
  RETURN_IF_ERROR(RequireBetweenSteps("Commit"));
  ASSIGN_OR_RETURN(const bool begun, BeginAttempt());
  outcome_.reset();
  FinishHashing();  // The caller may be about to leave its loop, and free its state.
  return begun ? attempt_.terms : nullptr;
}

void StepLoop::Resume() {
  const MutexLock lock(mutex());
  stage_ = Stage::kInStep;
}

// Blocks until the rank is in a round that attempts a step, passing through any epochs that only
// heal. Returns false if the rank is to stop.
absl::StatusOr<bool> StepLoop::BeginAttempt() {
  stage_ = Stage::kStarting;
  const absl::Cleanup done = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    stage_ = Stage::kBetweenSteps;
  };
  const Rank& rank = driver_.rank();
  driver_.AwaitCollectives();
  for (;;) {
    Unlocked([&] { data_plane_.BeforeAttempt(); });
    ASSIGN_OR_RETURN(const Rank::Start start, BeginRound());
    if (const std::optional<Outcome> outcome = OutcomeOf(start)) {
      EndLoop(*outcome);
      data_plane_.CancelAll();
      return false;
    }
    MoveState(/*new_epoch=*/start == Rank::Start::kNewEpoch);
    if (!rank.quorum().plan().heal_only()) break;
    RETURN_IF_ERROR(EndRound({}).status());
  }
  const protocol::StateHashes::Method method = rank.audit_method();
  const bool hashing = rank.audit_due() && !rank.round_is_lost() && StartHashingOrVeto(method);
  if (const absl::Status error = driver_.final_error(); !error.ok()) {
    LetGoOfState();
    return error;
  }
  attempt_ = {.terms = std::make_shared<Attempt>(AttemptAfter(*attempt_.terms, rank, heal_failed_)),
              .hashing = hashing ? std::optional(method) : std::nullopt};
  return true;
}

absl::StatusOr<Rank::Start> StepLoop::BeginRound() {
  std::unique_ptr<EpochGroups> retired;
  absl::StatusOr<Rank::Start> start = driver_.AwaitRound(
      [&](const v1::Quorum& quorum) { retired = data_plane_.StartEpoch(quorum); });
  if (retired != nullptr) {
    const MutexUnlock unlock(mutex());
    retired.reset();
  }
  return start;
}

// Does this rank's part in any heal of the round that it has just entered.
void StepLoop::MoveState(bool new_epoch) {
  const Rank& rank = driver_.rank();
  heal_failed_ = false;
  if (new_epoch) {
    const bool whole = rank.part() <= Part::kSpare;
    const MutexUnlock unlock(mutex());
    healer_.Rest(whole);
  }
  // A quorum has no secret if its epoch ended before this rank heard of it.
  if (rank.stopped() || rank.quorum().secret().empty()) return;
  if (rank.must_serve()) ServeJoiners();
  if (rank.part() == Part::kHealer && new_epoch) FetchState();
  if (rank.part() == Part::kRolling) RollState();
}

void StepLoop::ServeJoiners() {
  const HealRoute route = data_plane_.heal_route();
  const uint64_t round = driver_.rank().round();
  const absl::Status serving = Unlocked([&] { return healer_.Serve(route, round); });
  if (serving.ok() || driver_.rank().stopped()) return;
  Log(LogLevel::kError, driver_.name(), ": ", serving.message());
  // Naming the joiner as a suspect makes it back off, so that the rest can train meanwhile.
  driver_.Refuse(v1::Cause::KIND_LINK, std::string(serving.message()),
                 route.joiners.empty() ? "" : route.joiners[0].replica);
}

void StepLoop::FetchState() {
  const Rank& rank = driver_.rank();
  const HealRoute route = data_plane_.heal_route();
  const bool rolls = config_.identity.rolling_heal();
  const bool in_place = rolls && rank.position().damaged();
  const bool was_torn = std::exchange(torn_, true);
  const Time start = Clock::now();
  const uint64_t bytes_before = healer_.bytes_fetched();
  const HealResult result = Unlocked([&] { return healer_.Fetch(route, in_place); });
  if (result.kind == HealResult::Kind::kTransferFailed) torn_ = was_torn;
  if (!Succeeded(result, route)) return;
  torn_ = false;
  driver_.Healed();
  const v1::Plan& plan = rank.quorum().plan();
  Log(LogLevel::kDebug, driver_.name(), ": healed to step ", plan.step(), " by ",
      route.donor.name());
  const Duration took = Clock::now() - start;
  if (!result.differed.empty()) {
    Log(took < kNotableHeal ? LogLevel::kInfo : LogLevel::kWarning, driver_.name(),
        ": the last step of the rolling heal took ", base::FormatDuration(took), " to fetch ",
        healer_.bytes_fetched() - bytes_before,
        " bytes. These had not arrived or did not stay current: ", base::ListOf(result.differed));
  } else if (!rolls && took >= kNotableHeal && plan.step() > 0 &&
             plan.holders() >= config_.identity.settings().min_replicas()) {
    Log(LogLevel::kWarning, driver_.name(), ": the other replicas waited for up to ",
        base::FormatDuration(took), " while this one was healed. With heal=rolling they would not");
  }
}

void StepLoop::RollState() {
  const HealRoute route = data_plane_.heal_route();
  const uint64_t round = driver_.rank().round();
  const bool afresh = driver_.rank().starts_rolling();
  const HealResult result = Unlocked([&] { return healer_.Roll(route, round, afresh); });
  Succeeded(result, route);
}

// Refuses the round or stops the rank if the result calls for it.
bool StepLoop::Succeeded(const HealResult& result, const HealRoute& route) {
  if (result.kind == HealResult::Kind::kTransferFailed) {
    driver_.Refuse(v1::Cause::KIND_LINK, absl::StrCat("the heal failed: ", result.error.message()),
                   net::SuspectOf(result.error));
  } else if (result.kind == HealResult::Kind::kCannotInstall) {
    driver_.Stop(base::Annotate(result.error, "cannot take the state of " + route.donor.name()));
  }
  heal_failed_ = result.kind != HealResult::Kind::kDone;
  return !heal_failed_;
}

bool StepLoop::StartHashingOrVeto(protocol::StateHashes::Method method) {
  // Regular audits take the samples in turn.
  const uint64_t turn = driver_.rank().attempted_step() /
                        std::max(config_.identity.settings().audit_every(), uint32_t{1});
  const absl::Status started = Unlocked([&] {
    return healer_.StartHashing(method.sample ? std::optional(turn) : std::nullopt,
                                method.beside_compute);
  });
  if (!started.ok()) driver_.Refuse(v1::Cause::KIND_VETO, CannotAudit(started));
  return started.ok();
}

std::optional<Healer::Hashes> StepLoop::HashesOrVeto() {
  absl::StatusOr<Healer::Hashes> hashes = Unlocked([&] { return healer_.TakeHashes(); });
  if (hashes.ok()) return *std::move(hashes);
  driver_.Refuse(v1::Cause::KIND_VETO, CannotAudit(hashes.status()));
  return std::nullopt;
}

// Gives the rank the hashes for this attempt's vote, if there are to be any.
void StepLoop::FinishHashing() {
  const auto method = std::exchange(attempt_.hashing, std::nullopt);
  if (!method || driver_.rank().round_is_lost()) return;
  if (auto hashes = HashesOrVeto()) {
    driver_.SetStateHashes(std::move(hashes->list), {method->sample, hashes->provisional});
  }
}

// For a caller that is done with its steps while a round is open, and may now free its state.
void StepLoop::LetGoOfState() {
  FinishHashing();
  Unlocked([&] { return healer_.EndRound(); });
}

absl::StatusOr<v1::AuditAnswer> StepLoop::Audit() {
  const MutexLock lock(mutex());
  updating_ = false;
  if (driver_.rank().can_start_audit()) {
    RETURN_IF_ERROR(RequireBetweenSteps("an audit"));
    const Stage before = std::exchange(stage_, Stage::kStarting);
    if (auto hashes = StartHashingOrVeto({}) ? HashesOrVeto() : std::nullopt) {
      driver_.StartAudit(std::move(hashes->list));
    }
    stage_ = before;
  }
  v1::AuditAnswer answer = driver_.AwaitAudit();
  if (!answer.doubted() || outcome_ != Outcome::kFinished) return answer;
  // No step is left in which this rank could be healed.
  outcome_.reset();
  const absl::Status wrong = absl::DataLossError(answer.finding());
  driver_.Stop(wrong);
  return wrong;
}

// Inside a step.

void StepLoop::ReportError(const std::string& reason) {
  const MutexLock lock(mutex());
  if (in_step()) return Veto(reason);
  last_error_ = reason;
}

void StepLoop::Veto(const std::string& reason) {
  attempt_.vetoed = true;
  driver_.Refuse(v1::Cause::KIND_VETO, reason);
}

void StepLoop::Record(const v1::Metric& metric) {
  const MutexLock lock(mutex());
  absl::Status status = protocol::Validate(metric);
  if (status.ok() && !in_step()) status = absl::FailedPreconditionError("no step is in progress");
  if (status.ok() && !metrics_.Add(metric)) {
    status = absl::InvalidArgumentError(absl::StrCat("a step takes up to ", protocol::kMaxMetrics,
                                                     " names, each with one operation"));
  }
  if (status.ok()) return;
  Log(LogLevel::kWarning, driver_.name(), ": ", base::Quoted(metric.name()),
      " was not recorded: ", status.message());
}

void StepLoop::DropMetrics() {
  const MutexLock lock(mutex());
  metrics_ = {};
}

std::vector<int64_t> StepLoop::ReadBatches() {
  const MutexLock lock(mutex());
  if (!in_step()) return {};
  attempt_.batches_read = true;
  return attempt_.terms->batches;
}

absl::StatusOr<std::shared_ptr<const Attempt>> StepLoop::attempt() const {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  const MutexLock lock(mutex());
  RETURN_IF_ERROR(RequireStep("GradientSync"));
  return attempt_.terms;
}

void StepLoop::KeepDuring(const Attempt& attempt, std::shared_ptr<void> value) {
  const MutexLock lock(mutex());
  if (&attempt == attempt_.terms.get()) attempt_.kept_alive.push_back(std::move(value));
}

bool StepLoop::MayLaunchEarly() {
  // A trainer's first pass may be unlike its later ones.
  constexpr uint64_t kPassesToWatch = 2;
  const MutexLock lock(mutex());
  if (!std::exchange(attempt_.bucket_full, true)) ++attempts_with_buckets_;
  if (attempts_with_buckets_ > kPassesToWatch && !lane_follows_buckets_) return true;
  const Rank& rank = driver_.rank();
  const v1::Plan& plan = rank.quorum().plan();
  const uint32_t batches = config_.identity.settings().global_batches();
  return rank.round() >= kPassesToWatch && protocol::HoldersAfter(plan, 1) == plan.members() &&
         (batches == 0 || batches >= plan.members());
}

bool StepLoop::vetoed() const {
  const MutexLock lock(mutex());
  return attempt_.vetoed;
}

bool StepLoop::batches_read() const {
  const MutexLock lock(mutex());
  return attempt_.batches_read;
}

bool StepLoop::AttachGradientSync() {
  const MutexLock lock(mutex());
  return !std::exchange(has_gradient_sync_, true);
}

void StepLoop::DetachGradientSync() {
  const MutexLock lock(mutex());
  has_gradient_sync_ = false;
}

// Collectives.

GroupShape StepLoop::shape(Group group) const {
  const MutexLock lock(mutex());
  return ShapeOf(group, config_.identity, driver_.rank().quorum());
}

absl::StatusOr<Work> StepLoop::Submit(Group group, collective::Collective& collective) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  const bool on_gpu = collective::OnGpu(collective.input);
  absl::StatusOr<Work> work =
      Start(group, collective, on_gpu ? PrepareForGpu(group, collective) : absl::OkStatus());
  if (work.ok() && collective.by_nccl && collective.launch != collective::LaunchBy::kBackend &&
      !work->done()) {
    const bool average = collective.op == ReduceOp::kAverage;
    collective.gpu_call->Launch(collective, average ? shape(group).contributors : 1);
  }
  return work;
}

absl::StatusOr<Work> StepLoop::Start(Group group, const collective::Collective& collective,
                                     absl::Status refused) {
  const MutexLock lock(mutex());
  if (refused.ok()) refused = Admit(group, collective);
  if (!refused.ok()) {
    // Peers may be waiting in this collective, and the veto frees them. Between steps there is
    // nothing to veto, but the lighthouse notices that this rank skipped it.
    if (in_step()) Veto(absl::StrCat("a collective was refused: ", refused.message()));
    if (updating_ && group == Group::kReplica &&
        config_.identity.settings().ranks_per_replica() > 1) {
      torn_ = true;
    }
    // The program has done nothing wrong, and its loop is about to end as drained.
    if (driver_.rank().left_unheard()) return Work(absl::AbortedError("this rank has drained"));
    return refused;
  }
  const collective::Promise promise = data_plane_.MakePromise(group);
  const collective::CallPosition position = driver_.Issue(group, collective);
  if (group != Group::kReplica) healer_.CountReduction(1);
  if (group == Group::kLane && in_step() && attempt_.bucket_full) lane_follows_buckets_ = true;
  const auto done = [this, group, promise](absl::Status result) {
    if (group != Group::kReplica) healer_.CountReduction(-1);
    driver_.OnCollectiveDone(group, std::move(result), promise);
  };
  const absl::Status queued =
      base::CatchAsStatus([&] { return data_plane_.Submit(group, collective, position, done); });
  if (queued.ok()) return promise.work();
  // A rank with no thread or memory for a collective cannot train.
  driver_.Stop(queued);
  const MutexUnlock unlock(mutex());
  done(queued);
  return queued;
}

absl::Status StepLoop::PrepareForGpu(Group group, collective::Collective& collective) {
  const GroupShape now = shape(group);
  RETURN_IF_ERROR(collective::Validate(collective, now.rank, now.size, now.contributors));
  // The lane has one communicator, and its ranks launch their buckets at different points among
  // the trainer's own collectives. So those go through the host while a step has buckets.
  bool beside_buckets = false;
  if (group == Group::kLane) {
    const MutexLock lock(mutex());
    beside_buckets = has_gradient_sync_ && in_step();
  }
  absl::Status prepared =
      data_plane_.PrepareForGpu(collective, !beside_buckets && collective.bits == 0);
  if (collective::cuda::IsFinal(prepared)) Fail(prepared);
  return prepared;
}

absl::Status StepLoop::Admit(Group group, const collective::Collective& collective) const {
  RETURN_IF_ERROR(driver_.final_error());
  const Rank& rank = driver_.rank();
  if (rank.stopped()) return absl::FailedPreconditionError("this rank has left the job");
  const GroupShape shape = ShapeOf(group, config_.identity, rank.quorum());
  RETURN_IF_ERROR(collective::Validate(collective, shape.rank, shape.size, shape.contributors));
  if (!data_plane_.has_groups()) {
    return absl::FailedPreconditionError("there is no quorum yet; call StartStep first");
  }
  if (busy() || rank.closed(group)) {
    return absl::FailedPreconditionError(
        "a collective was started during StartStep or a commit; start it before or after");
  }
  if (group != Group::kGradients && rank.running(group) >= kMaxRunning) {
    return absl::ResourceExhaustedError(absl::StrCat(
        kMaxRunning, " collectives are already running; wait for some, or join the tensors"));
  }
  return absl::OkStatus();
}

void StepLoop::CloseGroup(Group group) {
  const MutexLock lock(mutex());
  if (in_step()) driver_.CloseGroup(group);
}

void StepLoop::AwaitGroup(Group group) {
  const MutexLock lock(mutex());
  driver_.AwaitGroup(group);
}

// Ending a step.

absl::StatusOr<bool> StepLoop::ShouldCommit() {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  const MutexLock lock(mutex());
  RETURN_IF_ERROR(RequireStep("ShouldCommit"));
  if (has_gradient_sync_ && !attempt_.vetoed) {
    return absl::FailedPreconditionError(
        "ShouldCommit would commit gradients that have not been reduced; call "
        "GradientSync::Commit in its place");
  }
  stage_ = Stage::kDeciding;
  absl::StatusOr<bool> verdict = EndAttempt();
  metrics_ = {};
  return verdict;
}

absl::StatusOr<bool> StepLoop::Decide() {
  const MutexLock lock(mutex());
  RETURN_IF_ERROR(RequireStep("Commit"));
  stage_ = Stage::kDeciding;
  return EndAttempt();
}

// Waits for the collectives, votes, and blocks for the verdict. The stage must be a busy one.
absl::StatusOr<bool> StepLoop::EndAttempt() {
  INVARIANT(busy());
  for (const Group group : {Group::kLane, Group::kReplica, Group::kGradients}) {
    driver_.CloseGroup(group);
  }
  driver_.AwaitCollectives();
  FinishHashing();
  absl::StatusOr<bool> verdict =
      EndRound(attempt_.terms->contributing ? metrics_.Result() : std::vector<v1::Metric>());
  stage_ = verdict.value_or(false) ? Stage::kCommitted : Stage::kBetweenSteps;
  const Rank& rank = driver_.rank();
  last_error_ = verdict.ok() ? rank.refusal() : std::string(verdict.status().message());
  if (stage_ == Stage::kCommitted) {
    metrics_ = {};
    updating_ = true;
    torn_ = false;
    // A replica that fails after each heal must not pass the others' steps off as its progress.
    if (attempt_.terms->contributing) agent_.OnCommit(attempt_.terms->step + 1);
    // The rest of the last step may take long, as with an evaluation, and is no hang.
    if (rank.until() == attempt_.terms->step + 1) {
      agent_.OnLoopEnd(/*late=*/FinishedOutcome() == Outcome::kFinishedElsewhere);
    }
  } else if (verdict.ok()) {
    Log(LogLevel::kWarning, driver_.name(), ": step ", attempt_.terms->step,
        " was not committed: ", last_error_,
        " (it began with enough replicas: ", rank.quorum().plan().holders(), ", for min_replicas ",
        config_.identity.settings().min_replicas(), ")");
  }
  return verdict;
}

absl::StatusOr<bool> StepLoop::EndRound(std::vector<v1::Metric> metrics) {
  data_plane_.EndEarlyServing();
  // Saying so in this vote and not in the next saves a step, which in DiLoCo is a long time.
  if (driver_.rank().part() == Part::kRolling &&
      Unlocked([&] { return healer_.CaughtUpEarly(); })) {
    driver_.CaughtUp();
  }
  absl::StatusOr<bool> verdict = driver_.Vote(std::move(metrics));
  // The user's code is about to change the state, or to read it.
  if (Unlocked([&] { return healer_.EndRound(); })) driver_.CaughtUp();
  return verdict;
}

bool StepLoop::committed() const {
  const MutexLock lock(mutex());
  return stage_ == Stage::kCommitted;
}

absl::Status StepLoop::Finish() {
  const MutexLock lock(mutex());
  updating_ = false;
  RETURN_IF_ERROR(RequireBetweenSteps("Finish"));
  finished_early_ = true;
  LetGoOfState();
  driver_.SetUntil(std::nullopt);
  if (!driver_.rank().stopped()) EndLoop(FinishedOutcome());
  return absl::OkStatus();
}

void StepLoop::EndLoop(Outcome outcome) {
  outcome_ = outcome;
  if (outcome == Outcome::kDrained) return agent_.OnDrained();
  agent_.OnLoopEnd(/*late=*/outcome == Outcome::kFinishedElsewhere);
}

// A replica that is still rolling has the state of no step, whatever its loop thinks.
Outcome StepLoop::FinishedOutcome() const {
  const bool partial = config_.identity.rolling_heal() && driver_.rank().position().damaged();
  return partial ? Outcome::kFinishedElsewhere : Outcome::kFinished;
}

// Which calls each stage allows.

bool StepLoop::in_step() const { return stage_ == Stage::kInStep || stage_ == Stage::kDeciding; }

bool StepLoop::busy() const { return stage_ == Stage::kStarting || stage_ == Stage::kDeciding; }

absl::Status StepLoop::RequireStep(const char* call) const {
  if (busy()) return Reentered(call);
  if (in_step()) return absl::OkStatus();
  RETURN_IF_ERROR(driver_.final_error());
  return absl::FailedPreconditionError(
      absl::StrCat(call, " was called outside a step; call StartStep first"));
}

absl::Status StepLoop::RequireBetweenSteps(const char* call) const {
  RETURN_IF_ERROR(driver_.final_error());
  if (busy()) return Reentered(call);
  if (!in_step()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      call,
      " was called inside a step; end the step with ShouldCommit first, after ReportError "
      "if it is to be given up"));
}

}  // namespace lightship::client
