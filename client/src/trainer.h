#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/src/config.h"
#include "client/src/epoch_groups.h"
#include "client/src/sigterm.h"
#include "client/src/state/registry.h"
#include "client/src/state/transfer.h"
#include "lib/collective/promise.h"
#include "lib/net/uplink.h"
#include "lib/protocol/common/metrics.h"
#include "lib/protocol/rank/rank.h"
#include "lightship/manager.h"

namespace lightship::client {

// Drives one protocol::Rank: gives it a stream, a clock and a data plane, and turns its polls into
// blocking calls. Manager states the contract of the methods that they share.
//
// trainer.cc has its life and the stream, trainer_steps.cc the steps and heals, and
// trainer_groups.cc the collectives. One mutex guards it. That is never held while user code runs,
// or while a thread is joined.
class Trainer final : private net::Uplink::Listener {
 public:
  // One attempt at a step, as the trainer's code sees it.
  struct Attempt {
    uint64_t serial = 0;  // Grows with each.
    uint64_t epoch = 0;
    uint64_t lineage = 0;
    uint64_t step = 0;
    std::vector<int64_t> batches;
    bool contributing = false;
    bool kept = false;       // All the replica's ranks may use what they computed in the last one.
    bool recompute = false;  // Some replica has to compute before this one can be reduced.
    bool batches_read = false;
  };

  static absl::StatusOr<std::shared_ptr<Trainer>> Connect(const Options& options);
  // For the Python module.
  static Trainer& Of(Manager& manager) { return *manager.trainer_; }

  Trainer(Config config, std::unique_ptr<net::DataPort> data_port);
  ~Trainer() override;
  void Close();

  // Calls `read` with the state machine, under the mutex.
  template <typename Read>
  auto Inspect(Read read) const {
    const std::lock_guard lock(mutex_);
    return read(rank_);
  }

  const v1::Hello& identity() const { return config_.identity; }
  std::string last_error() const;
  std::optional<Outcome> outcome() const;

  // Runs `add` on the registry. Its failure is final.
  void Register(const std::function<absl::Status(StateRegistry&)>& add);
  absl::Status Restore(const std::string& bytes);
  void ExtendDeadline(absl::Duration duration);
  void RequestDrain();
  bool DrainRequested();
  void Fail(const absl::Status& why);

  absl::StatusOr<bool> StartStep(int64_t until);
  absl::StatusOr<bool> ShouldCommit();
  absl::Status Finish();
  void ReportError(const std::string& reason);
  void Record(const v1::Metric& metric);
  std::vector<int64_t> ReadBatches();

  ProcessGroup& group(protocol::Group group) { return *managed_[static_cast<int>(group)]; }
  EpochGroups::Shape shape(protocol::Group group) const;
  // An error if the collective was refused, and so never started.
  absl::StatusOr<Work> Submit(protocol::Group group, collective::Collective collective);

  // For GradientSync.

  // False if there is one already. While there is, only a vetoed step may go through ShouldCommit.
  bool AttachGradientSync();
  void DetachGradientSync();
  // The attempt in progress. FailedPrecondition between steps, or the final error.
  absl::StatusOr<Attempt> attempt() const;
  // The serial of the last attempt, if that was committed and no other has begun, or else 0.
  uint64_t committed_serial() const;
  bool vetoed() const;
  void CloseGroup(protocol::Group group);
  // Blocks until none of the group's collectives is running.
  void AwaitGroup(protocol::Group group);
  // ShouldCommit, but recorded metrics stay after a refusal.
  absl::StatusOr<bool> Decide();
  void DropMetrics();
  // After a refusal, starts the next attempt, or returns nothing if the rank is to stop. The
  // trainer's code stays between steps until Resume or StartStep.
  absl::StatusOr<std::optional<Attempt>> Rejoin();
  void Resume();

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Phase = protocol::Rank::Phase;

  void OnOpening() override;
  void OnResponse(const v1::SessionResponse& response) override;
  void OnClosed(const absl::Status& why) override;
  void OnTick() override;

  // These must not have the mutex.
  absl::Status PrepareForGpu(protocol::Group group, collective::Collective& collective);
  void OnGpuFailure(const absl::Status& why);

  // These need the mutex. Those that take the lock may let go of it for a while.
  void Flush();
  void NoteSigterm();
  void AwaitCollectives(Lock& lock);
  absl::Status RequireStep(const char* call) const;
  absl::Status RequireBetweenSteps(const char* call) const;
  absl::StatusOr<bool> EnterAttempt(Lock& lock);
  absl::StatusOr<protocol::Rank::Start> AwaitRound(Lock& lock);
  void Donate(Lock& lock);
  void Fetch(Lock& lock);
  void HashState(Lock& lock);
  absl::StatusOr<bool> Vote(Lock& lock, std::vector<v1::Metric> metrics);
  absl::StatusOr<bool> Decide(Lock& lock);
  template <typename T>
  void DestroyUnlocked(Lock& lock, std::unique_ptr<T> object);
  void Veto(const std::string& reason);
  absl::Status Admit(protocol::Group group, const collective::Collective& collective) const;
  void MakeManagedGroups();

  const Config config_;
  const std::string name_;
  StateRegistry registry_;  // For the training thread.
  std::atomic<uint64_t> heal_bytes_ = 0;
  std::atomic<int> gpu_index_ = -1;  // That of the first collective on a GPU.
  std::array<std::unique_ptr<ProcessGroup>, protocol::kGroupCount> managed_;
  std::once_flag closed_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  protocol::Rank rank_;
  std::optional<SigtermWatch> sigterm_;
  // Shared with whoever destroys one of its users without the mutex.
  std::shared_ptr<net::DataPort> data_port_;
  std::unique_ptr<EpochGroups> groups_;
  std::unique_ptr<StateServer> state_server_;
  std::array<std::shared_ptr<collective::ContinuationThread>, protocol::kGroupCount> continuations_;
  std::unique_ptr<net::Uplink> uplink_;

  // A sidecar on loopback knows better where peers can reach this rank.
  std::optional<std::string> relocate_to_;
  Attempt attempt_;
  bool in_step_ = false;  // The trainer's code is between StartStep and its verdict.
  bool busy_ = false;     // The training thread is inside a blocking call.
  bool vetoed_ = false;
  bool committed_ = false;
  bool finished_early_ = false;
  bool has_gradient_sync_ = false;
  absl::Status final_error_;
  protocol::MetricSet metrics_;
  std::string last_error_;
  std::optional<Outcome> outcome_;
  Time excused_until_ = Time::min();
};

}  // namespace lightship::client
