#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/src/agent_reporter.h"
#include "client/src/attempt.h"
#include "client/src/config.h"
#include "client/src/data_plane.h"
#include "client/src/healer.h"
#include "client/src/link_tester.h"
#include "client/src/rank_driver.h"
#include "lib/base/mutex.h"
#include "lib/protocol/common/metrics.h"
#include "lightship/manager.h"

namespace lightship::client {

// Takes one rank through its steps, and owns the attempt in progress. It is all that Manager,
// GradientSync and the Python module see of the client. Manager states the contract of the methods
// that the two share.
//
// It owns four parts, which do not know one another, and connects them with callbacks:
//
//   RankDriver  the protocol's state machine, the stream to the lighthouse, and the mutex
//   DataPlane   the data port and the process groups
//   Healer      the registered state, and serving, fetching and hashing it
//   LinkTester  the tests of links to other replicas that the lighthouse asks for
//
// The driver's mutex guards this class too, so a check of the step's stage and the input that it
// allows are one atomic action. That mutex is never held while user code runs or a thread is
// joined.
class StepLoop {
 public:
  static absl::StatusOr<std::shared_ptr<StepLoop>> Connect(const Options& options);
  // For the Python module.
  static StepLoop& Of(Manager& manager) { return *manager.loop_; }

  StepLoop(Config config, std::unique_ptr<net::DataPort> data_port);
  ~StepLoop();
  void Close();

  // Calls `read` with the protocol::Rank, under the mutex.
  template <typename Read>
  auto Inspect(Read read) const {
    const base::MutexLock lock(mutex());
    return read(driver_.rank());
  }

  const v1::Hello& identity() const { return config_.identity; }
  std::string last_error() const;
  std::optional<Outcome> outcome() const;
  // The same for the library's own use. A drain that only this has seen earns a warning at Close.
  std::optional<Outcome> PeekOutcome() const;
  std::optional<int64_t> committed_step() const;
  // The rank is out of the job against the program's will, or has drained with no lighthouse or
  // with no sign that the primary lives. So it cannot count on a primary to save the state.
  bool stranded() const;

  // Calls `add` with the registry, under the mutex. Its error is final, as is a call in a step.
  void Register(const std::function<absl::Status(StateRegistry&)>& add);
  absl::Status Restore(const std::string& bytes);
  void ExtendDeadline(absl::Duration duration) { driver_.ExtendDeadline(duration); }
  void RequestDrain() { driver_.RequestDrain(); }
  bool DrainRequested() { return driver_.DrainRequested(); }
  // Rank states the contract of these three.
  void SetDataOrder(const std::string& text) { driver_.SetDataOrder(text); }
  void RequestAudit() { driver_.RequestAudit(); }
  void BlockForLastHeal();
  // Whether some thread is saving the state, or copying what the save callbacks have returned.
  bool saving() { return healer_.registry().saving(); }
  // Blocks for the answer to Rank::Propose.
  std::string Agree(uint64_t topic, std::string value) {
    return driver_.Agree(topic, std::move(value));
  }
  // Between an update and the next step: compares the state with that of the members that call this
  // at the same step, and blocks for the answer. Calling again gives the same answer. If the rank
  // has finished, doubt is a final error.
  absl::StatusOr<v1::AuditAnswer> Audit();
  // Takes the rank out of the job with a final error.
  void Fail(const absl::Status& why);

  absl::StatusOr<bool> StartStep(int64_t until);
  absl::StatusOr<bool> ShouldCommit();
  absl::Status Finish();
  void ReportError(const std::string& reason);
  void Record(const v1::Metric& metric);
  std::vector<int64_t> ReadBatches();

  // The same object in every epoch. It submits to the current epoch's group.
  ProcessGroup& group(protocol::Group group) { return *groups_[static_cast<int>(group)]; }
  GroupShape shape(protocol::Group group) const;
  // Starts a collective, and sets its `gpu_call`. Returns an error if it was refused, and so never
  // started. It blocks only to launch one that is to be launched by its caller.
  absl::StatusOr<Work> Submit(protocol::Group group, collective::Collective& collective);

  // The attempt in progress. Between steps this is the final error, or else FailedPrecondition.
  absl::StatusOr<std::shared_ptr<const Attempt>> attempt() const;

  // For GradientSync.

  // Returns false if one is attached already. While one is, ShouldCommit takes only vetoed steps.
  bool AttachGradientSync();
  void DetachGradientSync();

  // Keeps `value` alive until `attempt` is replaced by the next, and not at all if it has been. A
  // caller that keeps only a weak_ptr thus cannot carry the value into another attempt. The value
  // may be destroyed under the mutex.
  void KeepDuring(const Attempt& attempt, std::shared_ptr<void> value);

  // As DataPlane's.
  void ExpectGpu(int index) { data_plane_.ExpectGpu(index); }
  bool uses_nccl() const { return config_.backend != Backend::kGloo; }
  // Whether a bucket that is full before the commit may go to NCCL at once. Its kernel would wait
  // for any replica that launches later. If that one is waiting in a collective that this trainer
  // has yet to reach, and this trainer synchronises its GPU first, neither would go on. So a
  // trainer whose collectives follow its gradients launches early only in steps that all go through
  // alike.
  bool MayLaunchEarly();

  // Whether this rank has vetoed the latest attempt, and whether ReadBatches was called in it.
  bool vetoed() const;
  bool batches_read() const;
  // Whether the latest attempt was committed, and the rank has not asked for another.
  bool committed() const;

  // Says that the step has no more collectives for this group.
  void CloseGroup(protocol::Group group);
  // Blocks until none of the group's collectives is running.
  void AwaitGroup(protocol::Group group);
  // Like ShouldCommit, but the recorded metrics survive a refusal, until DropMetrics.
  absl::StatusOr<bool> Decide();
  void DropMetrics();
  // After a refusal, begins the next attempt and returns it, or null if the rank is to stop. The
  // caller is still between steps, and enters that attempt with Resume or StartStep.
  absl::StatusOr<std::shared_ptr<const Attempt>> Rejoin();
  void Resume();

 private:
  // Where the training thread is.
  enum class Stage : uint8_t {
    kBetweenSteps,  // In the user's code, with no commit to apply.
    kStarting,      // Inside StartStep or Rejoin, which may run save and load callbacks.
    kInStep,        // In the user's code, after StartStep has returned true.
    kDeciding,      // Inside ShouldCommit or Decide.
    kCommitted,     // In the user's code, between a commit and the next attempt.
  };

  // An attempt and all that ends with it. It is replaced as a whole when the next one begins.
  struct AttemptState {
    std::shared_ptr<const Attempt> terms = std::make_shared<Attempt>();
    bool vetoed = false;
    bool batches_read = false;
    bool bucket_full = false;  // MayLaunchEarly has been called.
    // Set while the state is being hashed for this attempt's audit.
    std::optional<protocol::StateHashes::Method> hashing;
    std::vector<std::shared_ptr<void>> kept_alive;
  };

  base::Mutex& mutex() const ABSL_LOCK_RETURNED(driver_.mutex()) { return driver_.mutex(); }

  // True from StartStep's return until the step's verdict.
  bool in_step() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // True while the training thread is inside a blocking call.
  bool busy() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::Status RequireStep(const char* call) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::Status RequireBetweenSteps(const char* call) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::Status Admit(protocol::Group group, const collective::Collective& collective) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::StatusOr<Work> Start(protocol::Group group, const collective::Collective& collective,
                             absl::Status refused) ABSL_LOCKS_EXCLUDED(mutex());
  absl::Status PrepareForGpu(protocol::Group group, collective::Collective& collective)
      ABSL_LOCKS_EXCLUDED(mutex());
  Outcome FinishedOutcome() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void EndLoop(Outcome outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Veto(const std::string& reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  // These may let go of the mutex for a while.
  template <typename Call>
  auto Unlocked(Call call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    const base::MutexUnlock unlock(mutex());
    return call();
  }
  absl::StatusOr<bool> BeginAttempt() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::StatusOr<bool> EndAttempt() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::StatusOr<protocol::Rank::Start> BeginRound() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  absl::StatusOr<bool> EndRound(std::vector<v1::Metric> metrics)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void MoveState(bool new_epoch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void ServeJoiners() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void FetchState() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void RollState() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  bool Succeeded(const HealResult& result, const HealRoute& route)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  bool StartHashingOrVeto(protocol::StateHashes::Method method)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void LetGoOfState() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void FinishHashing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  std::optional<Healer::Hashes> HashesOrVeto() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  const Config config_;
  AgentReporter agent_;
  Healer healer_;
  RankDriver driver_;
  LinkTester link_tester_;
  std::array<std::unique_ptr<ProcessGroup>, protocol::kGroupCount> groups_;
  std::once_flag closed_;

  Stage stage_ ABSL_GUARDED_BY(mutex()) = Stage::kBetweenSteps;
  AttemptState attempt_ ABSL_GUARDED_BY(mutex());
  // Not part of the attempt, because GradientSync can carry them over to a retry.
  protocol::MetricSet metrics_ ABSL_GUARDED_BY(mutex());
  std::string last_error_ ABSL_GUARDED_BY(mutex());
  std::optional<Outcome> outcome_ ABSL_GUARDED_BY(mutex());
  mutable bool drain_seen_ ABSL_GUARDED_BY(mutex()) = false;  // By the user's program.
  // From a commit until the trainer shows that it has applied the update.
  bool updating_ ABSL_GUARDED_BY(mutex()) = false;
  // A heal or an update may have been left half done. The next heal or commit clears this.
  bool torn_ ABSL_GUARDED_BY(mutex()) = false;
  bool heal_failed_ ABSL_GUARDED_BY(mutex()) = false;  // In the latest round.
  bool finished_early_ ABSL_GUARDED_BY(mutex()) = false;
  bool has_gradient_sync_ ABSL_GUARDED_BY(mutex()) = false;
  // The attempts in which a bucket was full, and whether a collective of the lane ever followed.
  uint64_t attempts_with_buckets_ ABSL_GUARDED_BY(mutex()) = 0;
  bool lane_follows_buckets_ ABSL_GUARDED_BY(mutex()) = false;

  // Destroyed first, because that runs the user's queued continuations, which may call this object.
  DataPlane data_plane_;
};

}  // namespace lightship::client
