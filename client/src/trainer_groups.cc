// The managed process groups: the same objects in every epoch, over that epoch's backends.

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/trainer.h"
#include "lib/base/status_macros.h"
#include "lib/base/wait_hook.h"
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

absl::StatusOr<Work> Trainer::Submit(Group group, const collective::Collective& collective) {
  RETURN_IF_ERROR(net::RefuseForkedChild());
  const Lock lock(mutex_);
  if (const absl::Status refused = Admit(group, collective); !refused.ok()) {
    // Peers may be waiting in it. Between steps the lighthouse sees that it was skipped.
    if (in_step_) Veto(absl::StrCat("a collective was refused: ", refused.message()));
    return refused;
  }
  const collective::Place place{.step = rank_.attempted_step(),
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
