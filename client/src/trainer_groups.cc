// The managed process groups: the same objects in every epoch, over that epoch's backends.

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/trainer.h"
#include "lib/base/status_macros.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/gpu_input.h"
#include "lib/collective/memory.h"
#include "lib/net/fork.h"

namespace lightship::client {
namespace {

using protocol::Group;

// Each pins the caller's memory. GradientSync bounds its own by the number of buckets.
constexpr size_t kMaxRunning = 1024;

class ManagedGroup final : public ProcessGroup {
 public:
  ManagedGroup(Trainer& trainer, Group group) : trainer_(trainer), group_(group) {}

  int rank() const override { return trainer_.shape(group_).rank; }
  int size() const override { return trainer_.shape(group_).size; }

 private:
  Work Submit(const collective::Collective& collective) override {
    const absl::StatusOr<Work> work = trainer_.Submit(group_, collective);
    return work.ok() ? *work : Work(work.status());
  }

  Trainer& trainer_;
  Group group_;
};

}  // namespace

void Trainer::MakeManagedGroups() {
  for (int group = 0; group < protocol::kGroupCount; ++group) {
    managed_[group] = std::make_unique<ManagedGroup>(*this, static_cast<Group>(group));
    continuations_[group] = std::make_shared<collective::ContinuationThread>();
  }
}

EpochGroups::Shape Trainer::shape(Group group) const {
  const Lock lock(mutex_);
  return EpochGroups::ShapeOf(group, config_.identity, rank_.quorum());
}

absl::Status Trainer::Admit(Group group, const collective::Collective& collective) const {
  RETURN_IF_ERROR(final_error_);
  if (rank_.stopped()) return absl::FailedPreconditionError("this rank has left the job");
  const EpochGroups::Shape shape = EpochGroups::ShapeOf(group, config_.identity, rank_.quorum());
  RETURN_IF_ERROR(collective::Validate(collective, shape.rank, shape.size, shape.contributors));
  if (groups_ == nullptr) {
    return absl::FailedPreconditionError("there is no quorum yet; call StartStep first");
  }
  if (busy_ || rank_.closed(group)) {
    return absl::FailedPreconditionError(
        "a collective was started during StartStep or a commit; start it before or after");
  }
  if (group != Group::kGradients && rank_.running(group) >= kMaxRunning) {
    return absl::ResourceExhaustedError(absl::StrCat(
        kMaxRunning, " collectives are already running; wait for some, or join the tensors"));
  }
  return absl::OkStatus();
}

absl::Status Trainer::PrepareForGpu(Group group, collective::Collective& collective) {
  const EpochGroups::Shape now = shape(group);
  RETURN_IF_ERROR(collective::Validate(collective, now.rank, now.size, now.contributors));
  collective.by_nccl = config_.backend != Backend::kGloo;
  const absl::Status marked = collective::MarkGpuInput(collective);
  if (collective::cuda::IsFinal(marked)) Fail(marked);
  RETURN_IF_ERROR(marked);
  const int index = collective.input.device().index;
  int first = -1;
  if (gpu_index_.compare_exchange_strong(first, index) || first == index) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the tensor is on GPU ", index,
                                                 ", but this rank's collectives are on GPU ", first,
                                                 "; run one rank for each GPU"));
}

void Trainer::OnGpuFailure(const absl::Status& why) {
  if (collective::cuda::IsFinal(why)) return Fail(why);
  const Lock lock(mutex_);
  rank_.Refuse(absl::IsUnavailable(why) ? v1::Cause::KIND_LINK : v1::Cause::KIND_VETO,
               std::string(why.message()));
  Flush();
}

absl::StatusOr<Work> Trainer::Submit(Group group, collective::Collective collective) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  absl::Status refused;
  if (collective::OnGpu(collective.input)) refused = PrepareForGpu(group, collective);
  const Lock lock(mutex_);
  if (refused.ok()) refused = Admit(group, collective);
  if (!refused.ok()) {
    // Peers may be waiting in it. Between steps the lighthouse sees that it was skipped.
    if (in_step_) Veto(absl::StrCat("a collective was refused: ", refused.message()));
    return refused;
  }
  const collective::CallPosition place{
      .step = rank_.attempted_step(),
      .between_steps = rank_.phase() != Phase::kInRound,
      .number = rank_.Issue(group, collective::Describe(collective))};
  const collective::Promise promise(continuations_[static_cast<int>(group)]);
  groups_->backend(group).Submit(collective, place, [this, group, promise](absl::Status result) {
    const Lock done_lock(mutex_);
    rank_.Complete(group, result, net::SuspectOf(result));
    promise.Complete(std::move(result));
    Flush();
  });
  return promise.work();
}

void Trainer::CloseGroup(Group group) {
  const Lock lock(mutex_);
  if (in_step_) rank_.Close(group);
}

void Trainer::AwaitGroup(Group group) {
  Lock lock(mutex_);
  base::Await(changed_, lock, [&] { return rank_.running(group) == 0; });
}

void Trainer::AwaitCollectives(Lock& lock) {
  base::Await(changed_, lock, [&] {
    return rank_.running(Group::kLane) + rank_.running(Group::kReplica) +
               rank_.running(Group::kGradients) ==
           0;
  });
}

}  // namespace lightship::client
