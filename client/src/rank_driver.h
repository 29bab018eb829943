#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/src/config.h"
#include "client/src/sigterm.h"
#include "lib/base/compute_timer.h"
#include "lib/base/mutex.h"
#include "lib/collective/collective.h"
#include "lib/collective/promise.h"
#include "lib/net/uplink.h"
#include "lib/protocol/rank/rank.h"

namespace lightship::client {

// Runs one protocol::Rank. It gives the Rank a clock and a stream to a lighthouse, carries out its
// effects, and turns its polls into blocking calls. Nothing else changes the Rank.
//
// One mutex guards it. The methods that require the mutex let a caller make several calls, and
// change its own state too, as one atomic action. Those that block let go of it while they wait.
class RankDriver final : private net::Uplink::Listener {
 public:
  // How the driver reaches the data plane and a running heal. Any thread may call these, with the
  // mutex held, so they must neither block nor call the driver.
  struct Hooks {
    std::function<void(const absl::Status&, bool lane_is_well)> cancel_lane;
    std::function<void(const absl::Status&)> cancel_replica;
    std::function<void(v1::LinkTest)> test_links;
    std::function<uint64_t()> heal_bytes;
    std::function<v1::HealProgress()> heal_progress;
    std::function<uint64_t()> collective_bytes;
    std::function<bool()> uses_nccl;
    std::function<void(const absl::Status&)> stopped;  // By an error of the protocol, once.
  };

  struct Admission {
    absl::Status status;
    // Set if a sidecar on loopback has named the host at which peers can reach this rank. The rank
    // has then stopped, and must connect again with its data port on that host.
    std::optional<std::string> relocate_to;
  };

  // `config` must outlive this. No hook is called before Start.
  RankDriver(const Config& config, Hooks hooks);

  base::Mutex& mutex() const ABSL_LOCK_RETURNED(mutex_) { return mutex_; }
  // The rank's name for the log, such as "b/0".
  const std::string& name() const { return name_; }

  // These take the mutex.

  // Starts the uplink's thread, which connects to a lighthouse.
  void Start() ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks until a lighthouse accepts the rank, the rank stops, or the wait is interrupted.
  Admission AwaitAdmission() ABSL_LOCKS_EXCLUDED(mutex_);
  // Closes the stream and joins the uplink's thread. Must come between Start and destruction.
  void Disconnect() ABSL_LOCKS_EXCLUDED(mutex_);

  // Stops the rank. `why` becomes the final error, unless there is one already.
  void Fail(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);
  // Manager states the contract of these three.
  void ExtendDeadline(absl::Duration duration) ABSL_LOCKS_EXCLUDED(mutex_);
  void RequestDrain() ABSL_LOCKS_EXCLUDED(mutex_);
  bool DrainRequested() ABSL_LOCKS_EXCLUDED(mutex_);
  // Rank states the contract of these two.
  void SetDataOrder(const std::string& text) ABSL_LOCKS_EXCLUDED(mutex_);
  void RequestAudit() ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks for the answer to Rank::Propose.
  std::string Agree(uint64_t topic, std::string value) ABSL_LOCKS_EXCLUDED(mutex_);

  // Called on a group's thread when the group's oldest collective ends. It tells the Rank and
  // completes `promise` under one lock, so that no thread sees one without the other.
  void OnCollectiveDone(protocol::Group group, absl::Status result,
                        const collective::Promise& promise) ABSL_LOCKS_EXCLUDED(mutex_);
  // Called on a group's thread. Refuses the round, or fails the rank if no retry can succeed.
  void OnGpuFailure(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);
  // An abort of NCCL's has hung, so the replica drains.
  void OnAbortHung(const std::string& text) ABSL_LOCKS_EXCLUDED(mutex_);
  // Called on a serving thread when the state cannot be sent to a joiner. Refuses the round.
  void OnServeFailure(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);
  // Called on the link tester's thread.
  void OnLinksTested(v1::LinkResult result) ABSL_LOCKS_EXCLUDED(mutex_);

  // These require the mutex.

  const protocol::Rank& rank() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return rank_; }
  // The error that every later step returns, or OK.
  absl::Status final_error() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return final_error_; }

  // Asks for the next round, and blocks until it starts or the rank stops. If the round opens an
  // epoch, `make_groups` is called with the mutex held, before any effect can cancel those groups.
  absl::StatusOr<protocol::Rank::Start> AwaitRound(
      absl::FunctionRef<void(const v1::Quorum&)> make_groups) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Votes, and blocks for the verdict. No collective may be running.
  absl::StatusOr<bool> Vote(std::vector<v1::Metric> metrics) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Records a collective as running until OnCollectiveDone, and returns its place in the order that
  // peers compare.
  collective::CallPosition Issue(protocol::Group group, const collective::Collective& collective)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These block until no collective is running, in one group or in any.
  void AwaitGroup(protocol::Group group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitCollectives() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Each passes its input on to the Rank, which states the contract.
  void Restore(const v1::SavedProgress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetUntil(std::optional<uint64_t> until) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CloseGroup(protocol::Group group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Refuse(v1::Cause::Kind kind, const std::string& text, const std::string& suspect = "")
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetStateHashes(std::vector<v1::StateHash> hashes, protocol::StateHashes::Method method)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartAudit(std::vector<v1::StateHash> hashes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::AuditAnswer AwaitAudit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Healed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CaughtUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { rank_.CaughtUp(); }
  void BlockForLastHeal() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { rank_.BlockForLastHeal(); }
  // Stops the rank with an error. Unlike Fail, it does nothing to one that has already stopped.
  void Stop(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Leaves the job, and blocks until the collectives that this cancels have ended. With `finished`,
  // it first tells a lighthouse that the job is complete, and waits some seconds for the answer.
  void Leave(bool finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

 private:
  void OnOpening() override;
  void OnResponse(const v1::SessionResponse& response) override;
  void OnClosed(const absl::Status& why) override;
  void OnTick() override;

  // Carries out the Rank's effects, and wakes the threads that wait on it.
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReadHealProgress() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DrainIfSignalled() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Config& config_;
  const Hooks hooks_;
  const std::string name_;

  mutable base::Mutex mutex_;
  base::CondVar changed_;
  protocol::Rank rank_ ABSL_GUARDED_BY(mutex_);
  absl::Status final_error_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> relocate_to_ ABSL_GUARDED_BY(mutex_);
  Time excused_until_ ABSL_GUARDED_BY(mutex_) = Time::min();  // Set by ExtendDeadline.
  base::ComputeTimer compute_timer_ ABSL_GUARDED_BY(mutex_);  // A lap goes from vote to vote.
  std::optional<SigtermWatch> sigterm_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<net::Uplink> uplink_ ABSL_GUARDED_BY(mutex_);  // Null after Disconnect.
};

}  // namespace lightship::client
