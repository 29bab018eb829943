#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "lib/collective/backend.h"
#include "lib/collective/nccl/agreement.h"
#include "lib/collective/nccl/communicator.h"
#include "lib/collective/nccl/launch_order.h"
#include "lib/collective/nccl/watchdog.h"

namespace lightship::collective {

class GlooAlgorithms;

// What all of a rank's NcclGroups share, in all epochs.
struct NcclRank {
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();
  std::shared_ptr<AbortWatchdog> watchdog;
  // If set, this hears of a failure before the abort that follows it is over. That abort may wait
  // until the peers have been told to abort too.
  std::function<void(const absl::Status&)> failed;
};

// The use of NCCL by a set of ranks during one epoch. Thread-safe.
//
// Its thread sets up the communicator in the background, and later aborts it or passes it on to
// the next epoch's group. The hosts talk only then, and not for each launch. A communicator is kept
// if the same ranks hold it in the same places, and all have launched the same on it.
class NcclGroup {
 public:
  // What becomes of the communicator after a cancellation.
  enum class Fate : uint8_t {
    // For a step that was given up while all ranks were well. If they have all launched the same,
    // those kernels end by themselves and it is kept. Otherwise it is aborted.
    kKeepIfInStep,
    kKeep,  // No kernel may be running.
    kAbort,
  };

  // `previous` is the group of the epoch before, or null. It must have no kernel running. If that
  // was started, this starts at once.
  NcclGroup(std::shared_ptr<net::DataPort> port, GroupSpec spec, NcclRank rank,
            std::shared_ptr<NcclGroup> previous);
  ~NcclGroup() { Close(); }
  // Aborts unless the communicator was passed on, and joins the thread.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_, calls_);

  // Begins the set-up, unless that has been done. All ranks must start. Does not block, and neither
  // do the next four.
  void Start(cuda::Gpu& gpu) ABSL_LOCKS_EXCLUDED(mutex_);
  cuda::Gpu* gpu() const ABSL_LOCKS_EXCLUDED(mutex_);  // Null before Start.
  // Refuses all later launches with `why`. The first reason stands, and a later fate wins only
  // over kKeepIfInStep.
  void Cancel(absl::Status why, Fate fate) ABSL_LOCKS_EXCLUDED(mutex_);
  // Aborts if anybody is still waiting for the group at that time, or once `sooner` has fired. That
  // must outlive the group.
  void SetDeadline(Time deadline, const net::Cancellation* sooner) ABSL_LOCKS_EXCLUDED(mutex_);
  const GroupSpec& spec() const { return spec_; }
  const std::shared_ptr<LaunchOrder>& order() const { return rank_.order; }

  // Reports a fault that was found on this rank, aborts, and returns the group's first error.
  absl::Status Fail(const absl::Status& error) ABSL_LOCKS_EXCLUDED(mutex_, calls_);

  // Puts a collective on the GPU behind `inputs`, and returns the event of its end. Blocks for the
  // set-up, for awaited joiners and for `turn`, but not for the GPU. The tensors must not be empty.
  absl::StatusOr<cuda::Event> Launch(const Collective& collective, double divisor,
                                     std::span<const cuda::Event> inputs,
                                     const LaunchOrder::Turn& turn)
      ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  // Blocks until the GPU has passed `end` with no error from NCCL.
  absl::Status Await(const cuda::Event& end) ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  // After a failure or a cancellation: blocks until the GPU has let go of a launch's tensors, or
  // the abort has hung. `end` is null for a launch that failed.
  void AwaitRelease(const cuda::Event* end) ABSL_LOCKS_EXCLUDED(mutex_);

  // The rest is for heals. Their transfers share the communicator with the lane's collectives, so
  // both ends must agree on their place among those. That place is the start of a round.

  // Whether tensors on `device` can be sent, once the set-up is over.
  bool can_send_from(Device device) const ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks for at most `patience` in all calls, and says whether the communicator is ready.
  bool AwaitReady(Duration patience) ABSL_LOCKS_EXCLUDED(mutex_);
  // For a donor at the start of a round. No collective is launched until `awaited` joiners are
  // done. Others may fetch until the first collective of the round is asked for.
  void BeginServing(int awaited) ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteJoinerDone() ABSL_LOCKS_EXCLUDED(mutex_);
  void EndEarlyServing() ABSL_LOCKS_EXCLUDED(mutex_);
  bool serves_early() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Each blocks until the GPU has done it. Send calls `announce` just before it launches, upon
  // which the peer must call Receive. For a joiner that is not `awaited` it may be too late, and
  // then Send returns false and has done nothing.
  absl::StatusOr<bool> Send(std::span<const Tensor> tensors, int peer, bool awaited,
                            absl::FunctionRef<absl::Status()> announce)
      ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  absl::Status Receive(std::span<const Tensor> tensors, int peer)
      ABSL_LOCKS_EXCLUDED(mutex_, calls_);

 private:
  struct Held {
    std::unique_ptr<Communicator> communicator;
    uint64_t history = 0;  // As in NcclStanding.
  };
  using Queue = absl::FunctionRef<absl::Status(Communicator&)>;

  void Run(cuda::Gpu& gpu) ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  absl::Status Serve(cuda::Gpu& gpu) ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  absl::Status SetUp(cuda::Gpu& gpu, GlooAlgorithms& hosts) ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  std::vector<NcclStanding> Exchange(GlooAlgorithms& hosts, NcclStanding own)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void Hold(Held held) ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  Held Release() ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  // Blocks until the fate is known, and then gives up the communicator if that has been kept.
  Held PassOn() ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  void Abort() ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  void ClosePrevious();

  absl::Status AwaitSetUp(absl::FunctionRef<bool()> also) ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  absl::StatusOr<cuda::Event> Enqueue(Queue queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(calls_);
  absl::StatusOr<bool> Transfer(std::span<const Tensor> tensors, bool only_early, Queue queue)
      ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  absl::StatusOr<bool> Idle() ABSL_LOCKS_EXCLUDED(mutex_, calls_);
  // An error once waits for NCCL are to end.
  absl::Status GoOn() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status why() const ABSL_LOCKS_EXCLUDED(mutex_);

  const std::shared_ptr<net::DataPort> port_;
  const GroupSpec spec_;
  const NcclRank rank_;
  std::shared_ptr<NcclGroup> previous_;  // The thread's, once that has started.
  net::Cancellation stop_;               // Fires with any fate but kKeepIfInStep.

  // Held during calls to NCCL, and so never by a thread that cancels.
  base::Mutex calls_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::unique_ptr<Communicator> communicator_ ABSL_GUARDED_BY(calls_);

  mutable base::Mutex mutex_;
  base::CondVar changed_;
  cuda::Gpu* gpu_ ABSL_GUARDED_BY(mutex_) = nullptr;  // Set by Start.
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;  // The thread has yet to keep or to abort.
  uint64_t history_ ABSL_GUARDED_BY(mutex_) = 0;
  bool ready_ ABSL_GUARDED_BY(mutex_) = false;
  // Why the set-up has failed. It is reported only if a collective needs the communicator.
  absl::Status set_up_error_ ABSL_GUARDED_BY(mutex_);
  Time ready_by_ ABSL_GUARDED_BY(mutex_) = kNever;  // Until when heals wait for the set-up.
  absl::Status why_ ABSL_GUARDED_BY(mutex_);
  std::optional<Fate> fate_ ABSL_GUARDED_BY(mutex_);
  Time deadline_ ABSL_GUARDED_BY(mutex_) = kNever;
  const net::Cancellation* sooner_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int awaited_joiners_ ABSL_GUARDED_BY(mutex_) = 0;
  bool serves_early_ ABSL_GUARDED_BY(mutex_) = false;
  int transfers_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lightship::collective
