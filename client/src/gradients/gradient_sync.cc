#include "lightship/gradient_sync.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/gradients/buckets.h"
#include "client/src/gradients/clip.h"
#include "client/src/gradients/error_feedback.h"
#include "client/src/gradients/layout_check.h"
#include "client/src/shield.h"
#include "client/src/step_loop.h"
#include "lib/base/mutex.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/fork.h"

namespace lightship {
namespace {

using base::MutexLock;
using client::Attempt;
using client::Buckets;
using protocol::Group;

absl::Status Validate(const GradientSyncOptions& options) {
  if (options.op != ReduceOp::kSum && options.op != ReduceOp::kAverage) {
    return absl::InvalidArgumentError("GradientSync's op must be kSum or kAverage");
  }
  if (!std::isfinite(options.predivide) || options.predivide <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("predivide is ", options.predivide, "; it must be finite and positive"));
  }
  if (options.bucket_bytes == 0) return absl::InvalidArgumentError("bucket_bytes must be positive");
  return absl::OkStatus();
}

// The batches that a rank's local gradients are summed over, and their weight.
struct Contribution {
  std::vector<int64_t> batches;  // Ascending.
  double default_weight = 0;     // Counts if no rank of the replica has called AddWeight.
  double added_weight = 0;
  bool weight_added = false;

  void Add(const Contribution& more) {
    batches.insert(batches.end(), more.batches.begin(), more.batches.end());
    std::ranges::sort(batches);
    default_weight += more.default_weight;
    added_weight += more.added_weight;
    weight_added = weight_added || more.weight_added;
  }
};

// Returns the attempt's batches that `have` does not cover.
std::vector<int64_t> Missing(const Attempt& attempt, const Contribution& have) {
  std::vector<int64_t> missing;
  std::ranges::set_difference(attempt.batches, have.batches, std::back_inserter(missing));
  return missing;
}

// What a GradientSync knows of the caller's backward pass in one attempt. The attempt owns it, so
// nothing in it can be seen in another.
struct Pass {
  std::shared_ptr<const Attempt> attempt;
  Contribution kept;          // Computed in the attempt before, and held in the buckets.
  bool asked = false;         // The caller has called GradientSync::batches.
  bool knew_batches = false;  // By Commit, it had called that or Manager::batches.
  bool marked = false;        // Ready, Unused or Commit has fixed the layout and `computes`.
  bool computes = false;      // What the caller leaves in the gradients counts.
  size_t launched = 0;        // How many buckets have begun to be reduced.
  double added_weight = 0;
  bool weight_added = false;
};

// Returns what the caller has computed in a pass that has reached Commit, without what was kept.
Contribution Computed(const Pass& pass) {
  if (!pass.computes) return {};
  Contribution computed{Missing(*pass.attempt, pass.kept), 1, pass.added_weight, pass.weight_added};
  if (pass.knew_batches) computed.default_weight = static_cast<double>(computed.batches.size());
  return computed;
}

}  // namespace

// Its mutex is taken before the StepLoop's, and is not held while the user's callbacks run.
class [[gnu::visibility("hidden")]] GradientSync::Impl {
 public:
  Impl(std::shared_ptr<client::StepLoop> loop, const GradientSyncOptions& options)
      : loop_(std::move(loop)),
        attached_(loop_->AttachGradientSync()),
        average_(options.op == ReduceOp::kAverage),
        quantizes_(options.wire == WireFormat::kInt8 || options.wire == WireFormat::kInt4),
        broken_(Validate(options)),
        buckets_(options) {
    if (!attached_) {
      broken_ = absl::FailedPreconditionError(
          "this Manager already has a GradientSync; add all the gradients to that one");
    }
  }

  // Runs a call of the public API. `impl` is null if there was no memory for it.
  template <typename Body>
  static auto Call(const std::unique_ptr<Impl>& impl, Body body) -> decltype(body()) {
    if (impl != nullptr) return client::Shielded(*impl->loop_, body);
    return client::FailedWith<decltype(body())>(base::NoMemoryFor("a GradientSync"));
  }

  ~Impl() {
    const MutexLock lock(mutex_);
    if (const auto pass = PassInProgress(); pass != nullptr && pass->launched > 0) {
      loop_->ReportError("GradientSync was destroyed in the middle of a step");
    }
    AwaitReductions();
    if (attached_) loop_->DetachGradientSync();
  }

  void Add(std::string name, Tensor gradient, GradientOptions options, bool moves) {
    const MutexLock lock(mutex_);
    if (!ChangeLayout(absl::StrCat("gradient ", base::Quoted(name), " was added"))) return;
    broken_.Update(buckets_.Add(std::move(name), gradient, options, moves));
    if (broken_.ok() && collective::OnGpu(gradient) && !quantizes_) {
      loop_->ExpectGpu(gradient.device().index);
    }
  }

  absl::Status Reserve() {
    const MutexLock lock(mutex_);
    return Build();
  }

  void Clear() {
    const MutexLock lock(mutex_);
    if (!ChangeLayout("Clear was called")) return;
    buckets_.Clear();
    totals_.clear();
  }

  void Rebind(const std::string& name, Tensor gradient) {
    const MutexLock lock(mutex_);
    if (Check(Enter().status())) Check(buckets_.Rebind(name, gradient));
  }

  std::vector<int64_t> batches() {
    const MutexLock lock(mutex_);
    const auto entered = Enter();
    if (!entered.ok()) return {};
    Pass& pass = **entered;
    pass.asked = true;
    return Missing(*pass.attempt, pass.kept);
  }

  void Mark(const std::string& name, Buckets::Mark mark) {
    const MutexLock lock(mutex_);
    const auto entered = Enter();
    if (!Check(entered.status())) return;
    Pass& pass = **entered;
    if (!Prepare(pass) || !Check(buckets_.SetMark(name, mark))) return;
    while (pass.launched < buckets_.size() && buckets_.full(pass.launched) &&
           (!ByNccl(pass.launched) || loop_->MayLaunchEarly())) {
      GatherAndLaunch(pass);
    }
  }

  void AddWeight(double weight) {
    const MutexLock lock(mutex_);
    const auto entered = Enter();
    if (!Check(entered.status())) return;
    if (!std::isfinite(weight) || weight < 0) {
      Check(absl::InvalidArgumentError(
          absl::StrCat("a weight is ", weight, "; it must be finite and not negative")));
      return;
    }
    Pass& pass = **entered;
    pass.added_weight += weight;
    pass.weight_added = true;
  }

  // Without `stream`, it waits for the GPU to write the result.
  absl::StatusOr<bool> Commit(std::optional<void*> stream) {
    const MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(std::shared_ptr<Pass> pass, Enter());
    loop_->CloseGroup(Group::kLane);
    // A reduce-scatter that nobody waited for may still be writing the gradients.
    loop_->AwaitGroup(Group::kReplica);
    if (Prepare(*pass) && Check(buckets_.CheckMemory())) {
      while (pass->launched < buckets_.size()) GatherAndLaunch(*pass);
    }
    pass->knew_batches = KnowsBatches(*pass);
    Contribution local = Computed(*pass);
    local.Add(std::exchange(pass->kept, {}));
    for (;;) {
      const absl::StatusOr<bool> committed = ReduceAndVote(*pass, local, stream);
      if (committed.value_or(false)) return true;
      absl::Status error = std::exchange(mistake_, {});
      error.Update(committed.status());
      if (!error.ok()) return GiveUp(error);

      const absl::StatusOr<std::shared_ptr<const Attempt>> next = Rejoin();
      if (!next.ok() || *next == nullptr) return GiveUp(next.status());
      pass = Retry(*pass, *next, local);
      if (pass == nullptr) return false;
    }
  }

  bool used(const std::string& name) const {
    const MutexLock lock(mutex_);
    const Buckets::Gradient* gradient = buckets_.Find(name);
    if (gradient == nullptr || !Committed()) return false;
    const size_t index = gradient - buckets_.gradients().data();
    return index + 1 < totals_.size() && totals_[index] > 0;
  }

  absl::StatusOr<double> ClipNorm(double max_norm, double p) {
    const MutexLock lock(mutex_);
    if (!Committed()) {
      return absl::FailedPreconditionError(
          "a norm is of the reduced gradients; take it after a true Commit, before StartStep");
    }
    const client::GroupShape replica = loop_->shape(Group::kReplica);
    std::vector<Tensor> counted;
    std::vector<Tensor> all;
    for (const Buckets::Gradient& gradient : buckets_.gradients()) {
      all.push_back(gradient.tensor);
      if (gradient.options.sharded || replica.rank == 0) counted.push_back(gradient.tensor);
    }
    std::vector<ProcessGroup*> groups;
    if (replica.size > 1) groups.push_back(&loop_->group(Group::kReplica));
    return client::Clip(counted, all, max_norm, p, groups);
  }

 private:
  // Returns the pass of the step in progress, and begins it on the first call in an attempt. Fails
  // outside a step.
  absl::StatusOr<std::shared_ptr<Pass>> Enter() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ASSIGN_OR_RETURN(std::shared_ptr<const Attempt> attempt, loop_->attempt());
    if (std::shared_ptr<Pass> pass = pass_.lock()) return pass;
    // The last pass may have been given up with ShouldCommit, which leaves the buckets as they are.
    AwaitReductions();
    buckets_.ClearMarks();
    buckets_.DiscardKept();
    return Install({.attempt = std::move(attempt)});
  }

  // Hands a pass to its attempt, and makes it the one that Enter returns.
  std::shared_ptr<Pass> Install(Pass value) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto pass = std::make_shared<Pass>(std::move(value));
    loop_->KeepDuring(*pass->attempt, pass);
    pass_ = pass;
    return pass;
  }

  // Null outside a step, and in a step that has not used this object yet.
  std::shared_ptr<const Pass> PassInProgress() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return loop_->attempt().ok() ? pass_.lock() : nullptr;
  }

  // Whether the gradients hold the result of a commit.
  bool Committed() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return loop_->committed() && !pass_.expired();
  }

  bool KnowsBatches(const Pass& pass) const { return pass.asked || loop_->batches_read(); }

  // Prepares for a change to the list of gradients. Returns false if it is too late for one.
  bool ChangeLayout(const std::string& change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (const auto pass = PassInProgress(); pass != nullptr && pass->marked) {
      broken_.Update(absl::FailedPreconditionError(
          change + " after the step's first Ready; do that before the backward pass"));
      return false;
    }
    AwaitReductions();
    checked_epoch_ = 0;
    return true;
  }

  // Returns whether `status` is OK. If not, vetoes the step and saves the error for Commit.
  bool Check(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (status.ok()) return true;
    mistake_.Update(status);
    loop_->ReportError(std::string(status.message()));
    return false;
  }

  // A lack of memory may pass, so it is the one error that does not fail every later step too.
  absl::Status Build() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    RETURN_IF_ERROR(broken_);
    absl::Status built = buckets_.Build();
    if (!absl::IsResourceExhausted(built)) broken_ = built;
    return built;
  }

  bool ByNccl(size_t bucket) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return buckets_.on_gpu(bucket) && buckets_.bits(bucket) == 0 && loop_->uses_nccl();
  }

  // Must be called before a pass touches a bucket. Returns false if the step has been vetoed for a
  // mistake of the caller's.
  bool Prepare(Pass& pass) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!Check(mistake_) || !Check(Build())) return false;
    if (std::exchange(pass.marked, true)) return true;
    // A loop that does not ask what is missing computes its whole share again.
    if (!pass.asked) {
      buckets_.DiscardKept();
      pass.kept = {};
    }
    const Attempt& attempt = *pass.attempt;
    pass.computes =
        attempt.contributing && !(KnowsBatches(pass) && Missing(attempt, pass.kept).empty());
    CheckLayout(attempt);
    return true;
  }

  // Starts to compare the layout with the primary's, once for each epoch and layout.
  void CheckLayout(const Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::exchange(checked_epoch_, attempt.epoch) == attempt.epoch) return;
    // The layout may follow from state that a failed heal has not brought, so it can still come
    // right.
    layout_check_.Start(loop_->group(Group::kGradients), buckets_.Describe(),
                        /*binding=*/!attempt.heal_failed);
  }

  void FinishLayoutCheck() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (const absl::Status differs = layout_check_.Finish(); !Check(differs)) loop_->Fail(differs);
  }

  void GatherAndLaunch(Pass& pass) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    buckets_.Gather(pass.launched, pass.computes);
    Launch(*pass.attempt, pass.launched++);
  }

  // NCCL's buckets are checked only by the layout before them and by the totals after them, which
  // go from host to host once each rank's kernels have ended.
  void Launch(const Attempt& attempt, size_t bucket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (ByNccl(bucket)) FinishLayoutCheck();
    const Tensor packed = buckets_.Pack(bucket);
    collective::Collective sum = {.kind = collective::Kind::kAllreduce,
                                  .input = packed,
                                  .output = packed,
                                  .bits = buckets_.bits(bucket),
                                  .launch = collective::LaunchBy::kCallerUnchecked};
    if (sum.bits != 0 && Rounds()) sum.feedback = feedback_.Lend(attempt, buckets_, bucket);
    // A collective that is refused has vetoed the step.
    if (auto work = loop_->Submit(Group::kGradients, sum); work.ok()) running_.push_back(*work);
  }

  // A replica that is alone sends nothing, and so rounds nothing.
  bool Rounds() const { return quantizes_ && loop_->shape(Group::kGradients).size > 1; }

  // Sums the weight over the replica's ranks, since every lane must divide by the same number.
  double ReplicaWeight(const Pass& pass, const Contribution& local)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool vetoed = !mistake_.ok() || loop_->vetoed();
    std::array<double, 5> sums = {local.added_weight, local.weight_added ? 1.0 : 0.0,
                                  pass.asked ? 1.0 : 0.0, pass.knew_batches ? 1.0 : 0.0,
                                  vetoed ? 1.0 : 0.0};
    const auto& [added, adders, askers, knowers, vetoes] = sums;
    ProcessGroup& replica = loop_->group(Group::kReplica);
    const int ranks = replica.size();
    // If this collective fails, it refuses the step, and the weight no longer matters.
    const bool shared = ranks > 1 && replica.Allreduce(Tensor(sums)).Wait().ok();
    const auto split = [ranks](double count) { return count > 0 && count < ranks; };
    // If only some ranks know their batches, the lanes would divide by different weights, and keep
    // different batches for a retry.
    if (shared && vetoes == 0 && (split(askers) || split(knowers))) {
      Check(absl::FailedPreconditionError(
          "only some of the replica's ranks called batches() in this step; call it on all"));
    }
    return adders > 0 ? added : local.default_weight;
  }

  // Once all the buckets have been launched, reduces the totals and votes. After a commit it moves
  // the result into the caller's gradients.
  absl::StatusOr<bool> ReduceAndVote(const Pass& pass, const Contribution& local,
                                     std::optional<void*> stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const double weight = ReplicaWeight(pass, local);
    loop_->CloseGroup(Group::kReplica);
    // A mistake that was made while Commit was rejoining has not vetoed this attempt yet.
    if (Check(mistake_)) {
      totals_.clear();
      for (const Buckets::Gradient& gradient : buckets_.gradients()) {
        totals_.push_back(gradient.present ? 1 : 0);
      }
      totals_.push_back(weight);
      running_.push_back(loop_->group(Group::kGradients).Allreduce(Tensor(totals_)));
    }
    loop_->CloseGroup(Group::kGradients);
    AwaitReductions();
    ASSIGN_OR_RETURN(const bool committed, loop_->Decide());
    if (committed) {
      buckets_.Unpack(average_ && totals_.back() > 0 ? totals_.back() : 1, totals_);
      if (Rounds()) feedback_.Commit(*pass.attempt, buckets_, totals_);
    }
    RETURN_IF_ERROR(AwaitGpu(stream));
    return committed;
  }

  // Waits for the buckets' work on the GPU, or has `stream` do so. If that failed, the gradients
  // are unknown, perhaps in a committed step, so the rank leaves the job.
  absl::Status AwaitGpu(std::optional<void*> stream = std::nullopt)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    absl::Status status = stream ? buckets_.FinishOnStreams(*stream) : buckets_.Finish();
    if (!status.ok()) loop_->Fail(status);
    return status;
  }

  void AwaitReductions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // This comes first, so that the rest of the backward pass is not timed as a wait for peers.
    AwaitGpu().IgnoreError();
    FinishLayoutCheck();
    // A reduction that fails has already refused the step.
    for (const Work& work : std::exchange(running_, {})) work.Wait().IgnoreError();
  }

  // Lets go of the mutex, because a heal may run the user's callbacks, which may call this object.
  absl::StatusOr<std::shared_ptr<const Attempt>> Rejoin() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const base::MutexUnlock unlock(mutex_);
    return loop_->Rejoin();
  }

  // Whether a refused pass's gradients and metrics may count in the next attempt.
  bool CanCarryOver(const Pass& pass, const Attempt& next, const Contribution& local) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Attempt& last = *pass.attempt;
    const bool same_step = next.lineage == last.lineage && next.step == last.step;
    const bool idle = local.batches.empty() && !pass.computes;
    // A load callback may have added a gradient.
    const bool same_layout = checked_epoch_ == last.epoch;
    return last.contributing && same_step && same_layout && (next.kept || idle) &&
           std::ranges::includes(next.batches, local.batches);
  }

  // Decides what becomes of `local` after a refusal. If it is all that the next attempt needs, this
  // launches the buckets again and returns that attempt's pass. Otherwise the caller has more to
  // compute: this keeps `local` for that pass or drops it, and returns null.
  std::shared_ptr<Pass> Retry(const Pass& refused, const std::shared_ptr<const Attempt>& next,
                              const Contribution& local) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool another_pass = next->recompute || !Missing(*next, local).empty();
    // A loop that does not ask what is missing will compute and record its whole share again.
    if (!CanCarryOver(refused, *next, local) || (another_pass && !refused.asked)) {
      Forget();
      return nullptr;
    }
    if (another_pass) {
      buckets_.Keep();
      buckets_.ZeroGradients();
      AwaitGpu().IgnoreError();
      buckets_.ClearMarks();
      Install({.attempt = next, .kept = local});
      return nullptr;
    }
    Pass repeated = refused;
    repeated.attempt = next;
    std::shared_ptr<Pass> pass = Install(std::move(repeated));
    loop_->Resume();
    loop_->CloseGroup(Group::kLane);
    CheckLayout(*next);
    for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) Launch(*next, bucket);
    return pass;
  }

  // Drops the gradients and the metrics of a refused pass.
  void Forget() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    buckets_.DiscardKept();
    buckets_.ZeroGradients();
    AwaitGpu().IgnoreError();
    loop_->DropMetrics();
  }

  absl::StatusOr<bool> GiveUp(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Forget();
    RETURN_IF_ERROR(error);
    return false;
  }

  const std::shared_ptr<client::StepLoop> loop_;
  const bool attached_;
  const bool average_;
  const bool quantizes_;

  mutable base::Mutex mutex_;
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);   // Fails every step.
  absl::Status mistake_ ABSL_GUARDED_BY(mutex_);  // Fails the next Commit.
  // Expires when its attempt is replaced. Nothing else keeps a pass beyond one call to this object.
  std::weak_ptr<Pass> pass_ ABSL_GUARDED_BY(mutex_);

  // Collectives write to these, so they stay until AwaitReductions, whatever the attempt.
  Buckets buckets_ ABSL_GUARDED_BY(mutex_);
  client::ErrorFeedback feedback_ ABSL_GUARDED_BY(mutex_);
  client::LayoutCheck layout_check_ ABSL_GUARDED_BY(mutex_);
  // Summed over the lane: for each gradient whether it is present, and then the weight.
  std::vector<double> totals_ ABSL_GUARDED_BY(mutex_);
  std::vector<Work> running_ ABSL_GUARDED_BY(mutex_);

  // The epoch in which the layout was last compared, or 0 if it has changed since.
  uint64_t checked_epoch_ ABSL_GUARDED_BY(mutex_) = 0;
};

GradientSync::GradientSync(Manager& manager, GradientSyncOptions options)
    : impl_(client::Shielded(*manager.loop_,
                             [&] { return std::make_unique<Impl>(manager.loop_, options); })) {}

GradientSync::~GradientSync() {
  // A forked child leaks the object, because it would wait for ever for the parent's reductions.
  if (net::InForkedChild()) static_cast<void>(impl_.release());
}

void GradientSync::Add(std::string name, Tensor gradient, GradientOptions options) {
  Impl::Call(impl_, [&] { impl_->Add(std::move(name), gradient, options, /*moves=*/false); });
}

void GradientSync::Add(std::string name, size_t count, DataType type, GradientOptions options,
                       Device device) {
  Impl::Call(impl_, [&] {
    impl_->Add(std::move(name), Tensor(nullptr, count, type, device), options, /*moves=*/true);
  });
}

void GradientSync::Rebind(const std::string& name, Tensor gradient) {
  Impl::Call(impl_, [&] { impl_->Rebind(name, gradient); });
}
void GradientSync::Clear() {
  Impl::Call(impl_, [&] { impl_->Clear(); });
}
std::vector<int64_t> GradientSync::batches() {
  return Impl::Call(impl_, [&] { return impl_->batches(); });
}
void GradientSync::Ready(const std::string& name) {
  Impl::Call(impl_, [&] { impl_->Mark(name, Buckets::Mark::kReady); });
}
void GradientSync::Unused(const std::string& name) {
  Impl::Call(impl_, [&] { impl_->Mark(name, Buckets::Mark::kUnused); });
}
void GradientSync::AddWeight(double weight) {
  Impl::Call(impl_, [&] { impl_->AddWeight(weight); });
}
absl::StatusOr<bool> GradientSync::Commit() {
  return Impl::Call(impl_, [&] { return impl_->Commit(std::nullopt); });
}
absl::StatusOr<bool> GradientSync::CommitOnStream(void* stream) {
  return Impl::Call(impl_, [&] { return impl_->Commit(stream); });
}
absl::Status GradientSync::Reserve() {
  return Impl::Call(impl_, [&] { return impl_->Reserve(); });
}
bool GradientSync::used(const std::string& name) const {
  return Impl::Call(impl_, [&] { return impl_->used(name); });
}

absl::StatusOr<double> GradientSync::Norm(double p) {
  return Impl::Call(impl_,
                    [&] { return impl_->ClipNorm(std::numeric_limits<double>::infinity(), p); });
}

absl::StatusOr<double> GradientSync::ClipNorm(double max_norm, double p) {
  return Impl::Call(impl_, [&] { return impl_->ClipNorm(max_norm, p); });
}

}  // namespace lightship
