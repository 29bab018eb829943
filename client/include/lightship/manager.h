#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lightship/options.h"
#include "lightship/process_group.h"
#include "lightship/state.h"
#include "lightship/tensor.h"
#include "lightship/work.h"

namespace lightship {

namespace client {
class StepLoop;
}

// Why StartStep returned false.
enum class Outcome : uint8_t {
  kFinished,           // This rank has the state of the last step.
  kFinishedElsewhere,  // The job finished without this rank, whose state may be stale.
  kDrained,            // This replica left on request. The job goes on.
};

// One rank's membership of a job.
//
//   while (manager->StartStep(/*until=*/1000).value()) {
//     ComputeGradients(manager->batches(), gradients);
//     manager->Allreduce(Tensor(gradients), ReduceOp::kAverage).Wait().IgnoreError();
//     if (manager->ShouldCommit().value()) Apply(gradients, weights);
//   }
//
// Change registered state only between a true ShouldCommit and the next StartStep.
//
// RegisterState, RestoreProgress, StartStep, ShouldCommit and Finish are for one thread at a time,
// the training thread. The rest may be called from any. A thread of the Manager's own sends
// heartbeats, whatever the trainer is doing.
//
// A forked child holds none of its sockets open. There, steps, collectives and Connect are
// FailedPrecondition, Close and the destructor do nothing, and nothing else may be called.
//
// The failure of a peer or a lighthouse is no error here: it makes ShouldCommit false, or makes a
// call take longer. A call out of order is FailedPrecondition, and changes nothing. These errors
// are final, and every later step returns the same:
//
//   DeadlineExceeded     No lighthouse answered for lighthouse_timeout.
//   Aborted              A newer process took this replica's name, an operator evicted it, or steps
//                        kept being aborted for retry_timeout, or max_retries times.
//   FailedPrecondition   A peer's state does not fit the state registered here.
//   DataLoss             The replicas' state differs and cannot be mended, or none has any.
//   ResourceExhausted    Memory or threads ran out, as in receiving a peer's state. A call that
//                        cannot return an error then returns an empty value.
//   Cancelled            Close was called.
//
// So are an error from a load callback, and a GPU failure that no retry in this process can mend.
class Manager {
 public:
  // For StartStep: no last step.
  static constexpr int64_t kForever = std::numeric_limits<int64_t>::max();

  // Opens the data port, and blocks until a lighthouse has accepted this rank. The lighthouse may
  // start later, within lighthouse_timeout. InvalidArgument names a bad option, and
  // FailedPrecondition a shared one that differs from the job's. Unauthenticated and
  // PermissionDenied say what is wrong with a token or with TLS. ResourceExhausted means that
  // the process has no room for a rank's threads.
  static absl::StatusOr<std::unique_ptr<Manager>> Connect(const Options& options = {});

  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  // Calls Close, but does not report the job complete if an exception is unwinding the stack.
  ~Manager();

  // Declares what a heal carries: everything that an update changes. All replicas register the
  // same names, outside a step. The tensor's memory and the callbacks must outlive the last step.
  // Other threads use that memory during a step, so a loop that is left in the middle of one, or
  // after a false Commit, must call Close before it frees the memory.
  //
  // A bad name, tensor or callback, or a call within a step, is a final error, which the next
  // StartStep returns, so that no state is ever left out unnoticed.
  void RegisterState(std::string name, Tensor tensor, StateOptions options = {});
  void RegisterState(std::string name, SaveState save, LoadState load, StateOptions options = {});

  // The step and the batches used so far, to keep in a checkpoint beside the state. Later releases
  // read these bytes.
  std::string SaveProgress() const;

  // Goes with loading a checkpoint, before the first StartStep. If the job is alive elsewhere, its
  // state wins. DataLoss if the bytes are damaged.
  absl::Status RestoreProgress(const std::string& bytes);

  // Blocks until this rank is in a quorum, and heals it if it is behind, so step() may jump.
  // Returns false once `until` steps are committed or the rank is to stop; outcome() says which.
  // All ranks of a replica enter and leave together. Collectives still work after kFinished, for a
  // last evaluation, but not after the other outcomes.
  absl::StatusOr<bool> StartStep(int64_t until = kForever);

  // Waits for the running collectives, votes, and blocks for the verdict, which is the same on
  // every rank. True: apply the update. False: apply nothing, and go back to StartStep.
  //
  // Unknown means that this rank was away so long that nobody remembers the verdict. Apply
  // nothing. It is final for a replica of several ranks; one of a single rank may go on.
  absl::StatusOr<bool> ShouldCommit();

  // Vetoes the step on all ranks. Outside a step it only sets last_error().
  //
  // One case escapes: the lighthouse fails before it hears the veto, and this rank does not reach
  // the next one within heartbeat_timeout. The others, having all voted yes, then commit with what
  // this rank has put into their collectives. This rank gets false, and is healed. A veto that
  // comes before the step's last collective is started is never lost, since that one then fails.
  void ReportError(const std::string& reason);

  // The global indices of the batches that this replica is to compute in this step. Each index is
  // in exactly one committed step. All ranks of a replica get the same. Empty outside a step.
  std::vector<int64_t> batches() const;

  // The group across replicas, of the ranks that have this rank's index. A failed collective
  // refuses the step. One between steps runs over the last quorum, and cannot change its commit.
  // The reference is valid for the life of the Manager.
  ProcessGroup& process_group();

  // The ranks of this replica. Another replica's failure does not disturb it. A failure here
  // between a commit and the next StartStep has the replica healed.
  ProcessGroup& replica_group();

  // On process_group().
  Work Allreduce(Tensor tensor, ReduceOp op = ReduceOp::kSum);
  Work Allreduce(Tensor tensor, ReduceOp op, double weight);

  // Adds a scalar to this step's vote, at no extra round trip. After a commit, metrics() has it
  // reduced over all the contributing ranks and calls that recorded it. kAverage is the weighted
  // mean. Up to 32 names in a step. Bad input, or a call outside a step, is logged and left out.
  void Record(const std::string& name, double value, ReduceOp op = ReduceOp::kAverage,
              double weight = 1);

  // Those of the last commit. Empty if both the lighthouse and a replica were lost in that step.
  std::map<std::string, double> metrics() const;

  // For `duration` from now, or until the next call, no replica is dropped as a straggler. For a
  // long evaluation or save.
  void ExtendDeadline(absl::Duration duration);

  // Asks for this whole replica to leave at a step boundary, so that no step is aborted.
  void RequestDrain();

  // Whether this rank has had a RequestDrain or a SIGTERM. A trainer whose steps are long can then
  // give up its step with ReportError, and leave at once.
  bool drain_requested() const;

  // Ends the job early, between steps: as if StartStep had returned false with kFinished.
  absl::Status Finish();

  // Leaves the job, and fails the running collectives and blocked calls. After kFinished it first
  // tells the lighthouse that the job is complete, which may take a few seconds if that is down.
  // May be called again.
  void Close();

  // The committed steps in this rank's state.
  int64_t step() const;
  // step(), if the registered state is exactly that of a committed step, and so may be saved with
  // SaveProgress. Nothing during a heal or after a failed one, after a lost audit, and from a
  // commit until the next StartStep or Finish, since the update may be half applied. It still works
  // after a final error and after Close. The ranks of a replica may then be a step apart.
  // State that changes before a commit, such as running statistics, includes the refused attempts.
  std::optional<int64_t> committed_step() const;
  // The number of the last quorum, or 0.
  int64_t epoch() const;
  // The contributors in that quorum.
  int num_participants() const;
  // False in a step in which this replica has no batches: it is being healed with kOverlapped or
  // kRolling, or it is a hot spare. It still runs the step's collectives and applies the update.
  bool contributing() const;
  // True on all ranks of exactly one contributor: the one to write checkpoints.
  bool is_primary() const;
  // This rank's index in its replica, and how many ranks that has. Neither changes.
  int rank() const;
  int ranks_per_replica() const;
  // The replica's name, as given or generated. The reference is valid for the life of the Manager.
  const std::string& replica() const;
  // Why the last step was refused. Empty after a commit.
  std::string last_error() const;
  // Set once StartStep has returned false, or by Finish. The next StartStep decides it anew.
  std::optional<Outcome> outcome() const;

 private:
  friend class GradientSync;
  friend class client::StepLoop;
  explicit Manager(std::shared_ptr<client::StepLoop> loop);

  std::shared_ptr<client::StepLoop> loop_;
};

}  // namespace lightship
