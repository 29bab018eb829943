#include "lightship/gradient_sync.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/gradients/buckets.h"
#include "client/src/gradients/clip.h"
#include "client/src/gradients/layout_check.h"
#include "client/src/trainer.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/fork.h"

namespace lightship {
namespace {

using client::Buckets;
using protocol::Group;
using Attempt = client::Trainer::Attempt;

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

// What a rank's local gradients are the sum of.
struct Contribution {
  std::vector<int64_t> batches;  // Ascending.
  double default_weight = 0;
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

std::vector<int64_t> Missing(const Attempt& attempt, const Contribution& have) {
  std::vector<int64_t> missing;
  std::ranges::set_difference(attempt.batches, have.batches, std::back_inserter(missing));
  return missing;
}

}  // namespace

class [[gnu::visibility("hidden")]] GradientSync::Impl {
 public:
  Impl(std::shared_ptr<client::Trainer> trainer, const GradientSyncOptions& options)
      : trainer_(std::move(trainer)),
        attached_(trainer_->AttachGradientSync()),
        average_(options.op == ReduceOp::kAverage),
        broken_(Validate(options)),
        buckets_(options) {
    if (!attached_) {
      broken_ = absl::FailedPreconditionError(
          "this Manager already has a GradientSync; add all the gradients to that one");
    }
  }

  ~Impl() {
    if (Current() && pass_.launched > 0) {
      trainer_->ReportError("GradientSync was destroyed in the middle of a step");
    }
    AwaitReductions();
    if (attached_) trainer_->DetachGradientSync();
  }

  void Add(std::string name, Tensor gradient, GradientOptions options, bool moves) {
    const Lock lock(mutex_);
    if (!ChangeLayout(absl::StrCat("gradient ", base::Quoted(name), " was added"))) return;
    broken_.Update(buckets_.Add(std::move(name), gradient, options, moves));
  }

  void Clear() {
    const Lock lock(mutex_);
    if (!ChangeLayout("Clear was called")) return;
    buckets_.Clear();
    totals_.clear();
  }

  void Rebind(const std::string& name, Tensor gradient) {
    const Lock lock(mutex_);
    if (Check(Enter())) Check(buckets_.Rebind(name, gradient));
  }

  std::vector<int64_t> batches() {
    const Lock lock(mutex_);
    if (!Enter().ok()) return {};
    pass_.asked = true;
    return Missing(attempt_, kept_);
  }

  void Mark(const std::string& name, Buckets::Mark mark) {
    const Lock lock(mutex_);
    if (!Check(Enter()) || !Prepare()) return;
    if (!Check(buckets_.SetMark(name, mark))) return;
    while (pass_.launched < buckets_.size() && buckets_.full(pass_.launched)) GatherAndLaunch();
  }

  void AddWeight(double weight) {
    const Lock lock(mutex_);
    if (!Check(Enter())) return;
    if (!std::isfinite(weight) || weight < 0) {
      Check(absl::InvalidArgumentError(
          absl::StrCat("a weight is ", weight, "; it must be finite and not negative")));
      return;
    }
    pass_.added_weight += weight;
    pass_.weight_added = true;
  }

  absl::StatusOr<bool> Commit() {
    Lock lock(mutex_);
    RETURN_IF_ERROR(Enter());
    trainer_->CloseGroup(Group::kLane);
    // A reduce-scatter that nobody waited for may still be writing the gradients.
    trainer_->AwaitGroup(Group::kReplica);
    if (Prepare() && Check(buckets_.CheckMemory())) {
      while (pass_.launched < buckets_.size()) GatherAndLaunch();
    }
    pass_.knew_batches = knows_batches();
    Contribution local = Computed();
    local.Add(std::exchange(kept_, {}));
    for (;;) {
      const absl::StatusOr<bool> committed = ReduceAndVote(local);
      if (committed.value_or(false)) return true;
      absl::Status error = std::exchange(mistake_, {});
      error.Update(committed.status());
      if (!error.ok()) return GiveUp(error);

      // Heals may run in here, and call the user's code.
      lock.unlock();
      const absl::StatusOr<std::optional<Attempt>> next = trainer_->Rejoin();
      lock.lock();
      if (!next.ok() || !next->has_value()) return GiveUp(next.status());
      if (!Retry(next->value_or(Attempt()), local)) return false;
    }
  }

  bool used(const std::string& name) const {
    const Lock lock(mutex_);
    const Buckets::Gradient* gradient = buckets_.Find(name);
    if (gradient == nullptr || !Committed()) return false;
    const size_t index = gradient - buckets_.gradients().data();
    return index + 1 < totals_.size() && totals_[index] > 0;
  }

  absl::StatusOr<double> ClipNorm(double max_norm, double p) {
    const Lock lock(mutex_);
    if (!Committed()) {
      return absl::FailedPreconditionError(
          "a norm is of the reduced gradients; take it after a true Commit, before StartStep");
    }
    const client::EpochGroups::Shape replica = trainer_->shape(Group::kReplica);
    std::vector<Tensor> counted;
    std::vector<Tensor> all;
    for (const Buckets::Gradient& gradient : buckets_.gradients()) {
      all.push_back(gradient.tensor);
      if (gradient.options.sharded || replica.rank == 0) counted.push_back(gradient.tensor);
    }
    std::vector<ProcessGroup*> groups;
    if (replica.size > 1) groups.push_back(&trainer_->group(Group::kReplica));
    return client::Clip(counted, all, max_norm, p, groups);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // The trainer's code at work, from StartStep to Commit.
  struct Pass {
    bool asked = false;         // It called batches().
    bool knew_batches = false;  // It called that or the Manager's.
    bool marked = false;        // The layout is fixed, and so is `computes`.
    bool computes = false;      // What it leaves in the gradients counts.
    size_t launched = 0;
    double added_weight = 0;
    bool weight_added = false;
  };

  bool Current() const {
    const absl::StatusOr<Attempt> attempt = trainer_->attempt();
    return attempt.ok() && attempt->serial == attempt_.serial;
  }

  bool ChangeLayout(const std::string& change) {
    if (Current() && pass_.marked) {
      broken_.Update(absl::FailedPreconditionError(
          change + " after the step's first Ready; do that before the backward pass"));
      return false;
    }
    AwaitReductions();
    checked_epoch_ = 0;
    return true;
  }

  bool knows_batches() const { return pass_.asked || attempt_.batches_read; }

  bool Committed() const {
    return attempt_.serial != 0 && trainer_->committed_serial() == attempt_.serial;
  }

  // Catches up with the Manager, whose steps begin and may end without a word to this class.
  absl::Status Enter() {
    ASSIGN_OR_RETURN(Attempt attempt, trainer_->attempt());
    const bool begun = attempt.serial != attempt_.serial;
    attempt_ = std::move(attempt);
    if (!begun) return absl::OkStatus();
    AwaitReductions();
    pass_ = {};
    buckets_.ClearMarks();
    if (attempt_.serial != kept_for_) DiscardKept();
    return absl::OkStatus();
  }

  // False, after a veto, for a mistake of the caller's.
  bool Check(const absl::Status& status) {
    if (status.ok()) return true;
    mistake_.Update(status);
    trainer_->ReportError(std::string(status.message()));
    return false;
  }

  // Before the first bucket of a pass is touched.
  bool Prepare() {
    if (broken_.ok()) broken_ = buckets_.Build();
    if (!Check(broken_) || !Check(mistake_)) return false;
    if (std::exchange(pass_.marked, true)) return true;
    // A loop that does not ask what is missing computes its whole share again.
    if (!pass_.asked) DiscardKept();
    pass_.computes =
        attempt_.contributing && !(knows_batches() && Missing(attempt_, kept_).empty());
    CheckLayout();
    return true;
  }

  void CheckLayout() {
    if (std::exchange(checked_epoch_, attempt_.epoch) == attempt_.epoch) return;
    layout_check_.Start(trainer_->group(Group::kGradients), buckets_.Describe());
  }

  Contribution Computed() const {
    if (!pass_.computes) return {};
    Contribution computed{Missing(attempt_, kept_), 1, pass_.added_weight, pass_.weight_added};
    if (knows_batches()) computed.default_weight = static_cast<double>(computed.batches.size());
    return computed;
  }

  void GatherAndLaunch() {
    buckets_.Gather(pass_.launched, pass_.computes);
    Launch(pass_.launched++);
  }

  void Launch(size_t bucket) {
    running_.push_back(trainer_->group(Group::kGradients).Allreduce(buckets_.Pack(bucket)));
  }

  // The weight of the whole replica, which every lane must divide by.
  double ReplicaWeight(const Contribution& local) {
    const bool vetoed = !mistake_.ok() || trainer_->vetoed();
    std::array<double, 5> sums = {local.added_weight, local.weight_added ? 1.0 : 0.0,
                                  pass_.asked ? 1.0 : 0.0, pass_.knew_batches ? 1.0 : 0.0,
                                  vetoed ? 1.0 : 0.0};
    const auto& [added, adders, askers, knowers, vetoes] = sums;
    ProcessGroup& replica = trainer_->group(Group::kReplica);
    // A failure refuses the step.
    const int ranks = replica.size();
    const bool shared = ranks > 1 && replica.Allreduce(Tensor(sums)).Wait().ok();
    const auto split = [ranks](double count) { return count > 0 && count < ranks; };
    // The lanes would divide by different weights, and keep different batches.
    if (shared && vetoes == 0 && (split(askers) || split(knowers))) {
      Check(absl::FailedPreconditionError(
          "only some of the replica's ranks called batches() in this step; call it on all"));
    }
    return adders > 0 ? added : local.default_weight;
  }

  // With all the buckets launched.
  absl::StatusOr<bool> ReduceAndVote(const Contribution& local) {
    const double weight = ReplicaWeight(local);
    trainer_->CloseGroup(Group::kReplica);
    // One made while Commit was rejoining has not vetoed this attempt yet.
    if (Check(mistake_)) {
      totals_.clear();
      for (const Buckets::Gradient& gradient : buckets_.gradients()) {
        totals_.push_back(gradient.present ? 1 : 0);
      }
      totals_.push_back(weight);
      running_.push_back(trainer_->group(Group::kGradients).Allreduce(Tensor(totals_)));
    }
    trainer_->CloseGroup(Group::kGradients);
    AwaitReductions();
    ASSIGN_OR_RETURN(const bool committed, trainer_->Decide());
    if (committed) buckets_.Unpack(average_ && totals_.back() > 0 ? totals_.back() : 1);
    RETURN_IF_ERROR(AwaitGpu());
    return committed;
  }

  // After a failure the gradients are unknown, perhaps in a committed step, so the rank must leave.
  absl::Status AwaitGpu() {
    absl::Status status = buckets_.Finish();
    if (!status.ok()) trainer_->Fail(status);
    return status;
  }

  void AwaitReductions() {
    if (const absl::Status differs = layout_check_.Finish(); !Check(differs)) {
      trainer_->Fail(differs);
    }
    // One that fails has refused the step by itself.
    for (const Work& work : std::exchange(running_, {})) work.Wait().IgnoreError();
    AwaitGpu().IgnoreError();
  }

  // Whether this pass's gradients and metrics may count in the next attempt.
  bool StillGood(const Attempt& next, const Contribution& local) const {
    const bool same_step = next.lineage == attempt_.lineage && next.step == attempt_.step;
    const bool idle = local.batches.empty() && !pass_.computes;
    // A load callback may have added a gradient.
    const bool same_layout = checked_epoch_ == attempt_.epoch;
    return attempt_.contributing && same_step && same_layout && (next.kept || idle) &&
           std::ranges::includes(next.batches, local.batches);
  }

  // Reduces `local` again in the next attempt, or else sets it aside for the caller's next pass.
  bool Retry(const Attempt& next, const Contribution& local) {
    const bool another_pass = next.recompute || !Missing(next, local).empty();
    // A loop that does not ask what is missing will compute and record its whole share again.
    if (!StillGood(next, local) || (another_pass && !pass_.asked)) {
      Forget();
      return false;
    }
    if (another_pass) {
      buckets_.Keep();
      buckets_.ZeroGradients();
      AwaitGpu().IgnoreError();
      kept_ = local;
      kept_for_ = next.serial;
      return false;
    }
    attempt_ = next;
    trainer_->Resume();
    trainer_->CloseGroup(Group::kLane);
    CheckLayout();
    for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) Launch(bucket);
    return true;
  }

  void Forget() {
    buckets_.DiscardKept();
    buckets_.ZeroGradients();
    AwaitGpu().IgnoreError();
    trainer_->DropMetrics();
  }

  absl::StatusOr<bool> GiveUp(const absl::Status& error) {
    Forget();
    RETURN_IF_ERROR(error);
    return false;
  }

  void DiscardKept() {
    buckets_.DiscardKept();
    kept_ = {};
  }

  const std::shared_ptr<client::Trainer> trainer_;
  const bool attached_;
  const bool average_;

  mutable std::mutex mutex_;
  absl::Status broken_;   // Fails every step.
  absl::Status mistake_;  // Fails the next Commit.
  Buckets buckets_;
  client::LayoutCheck layout_check_;
  uint64_t checked_epoch_ = 0;

  Attempt attempt_;
  Pass pass_;
  Contribution kept_;
  uint64_t kept_for_ = 0;  // The serial of the one attempt that may use it.
  std::vector<Work> running_;
  // Summed over the lane: for each gradient whether it is present, and then the weight.
  std::vector<double> totals_;
};

GradientSync::GradientSync(Manager& manager, GradientSyncOptions options)
    : impl_(std::make_unique<Impl>(manager.trainer_, options)) {}

GradientSync::~GradientSync() {
  // Its reductions are the parent's, and would never end here.
  if (net::InForkedChild()) static_cast<void>(impl_.release());
}

void GradientSync::Add(std::string name, Tensor gradient, GradientOptions options) {
  impl_->Add(std::move(name), gradient, options, /*moves=*/false);
}

void GradientSync::Add(std::string name, size_t count, DataType type, GradientOptions options,
                       Device device) {
  impl_->Add(std::move(name), Tensor(nullptr, count, type, device), options, /*moves=*/true);
}

void GradientSync::Rebind(const std::string& name, Tensor gradient) {
  impl_->Rebind(name, gradient);
}
void GradientSync::Clear() { impl_->Clear(); }
std::vector<int64_t> GradientSync::batches() { return impl_->batches(); }
void GradientSync::Ready(const std::string& name) { impl_->Mark(name, Buckets::Mark::kReady); }
void GradientSync::Unused(const std::string& name) { impl_->Mark(name, Buckets::Mark::kUnused); }
void GradientSync::AddWeight(double weight) { impl_->AddWeight(weight); }
absl::StatusOr<bool> GradientSync::Commit() { return impl_->Commit(); }
bool GradientSync::used(const std::string& name) const { return impl_->used(name); }

absl::StatusOr<double> GradientSync::Norm(double p) {
  return impl_->ClipNorm(std::numeric_limits<double>::infinity(), p);
}

absl::StatusOr<double> GradientSync::ClipNorm(double max_norm, double p) {
  return impl_->ClipNorm(max_norm, p);
}

}  // namespace lightship
