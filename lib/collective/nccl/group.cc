#include "lib/collective/nccl/group.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/cuda/room.h"
#include "lib/collective/gloo/algorithms.h"
#include "lib/collective/nccl/algorithms.h"

namespace lightship::collective {
namespace {

using base::MutexLock;

template <typename T>
Tensor BytesOf(std::span<T> values) {
  return {values.data(), values.size_bytes(), DataType::kUInt8};
}

}  // namespace

NcclGroup::NcclGroup(std::shared_ptr<net::DataPort> port, GroupSpec spec, NcclRank rank,
                     std::shared_ptr<NcclGroup> previous)
    : port_(std::move(port)), spec_(std::move(spec)), rank_(std::move(rank)) {
  // A quorum has no secret if its epoch ended before this rank heard of it.
  if (spec_.key.secret.empty()) Cancel(absl::AbortedError("the epoch is over"), Fate::kAbort);
  if (previous == nullptr) return;
  previous->Cancel(absl::CancelledError("the group was closed"), Fate::kKeep);
  cuda::Gpu* const gpu = previous->gpu();
  if (gpu == nullptr) return;
  previous_ = std::move(previous);
  Start(*gpu);
}

void NcclGroup::Close() {
  Cancel(absl::CancelledError("the group was closed"), Fate::kAbort);
  std::thread thread;
  {
    const MutexLock lock(mutex_);
    thread = std::move(thread_);
  }
  if (thread.joinable()) thread.join();
  Abort();
}

void NcclGroup::ClosePrevious() {
  if (previous_ != nullptr) std::exchange(previous_, nullptr)->Close();
}

void NcclGroup::Start(cuda::Gpu& gpu) {
  const MutexLock lock(mutex_);
  if (gpu_ != nullptr) return;
  gpu_ = &gpu;
  if (previous_ == nullptr && (spec_.size == 1 || stop_.cancelled())) return;
  auto thread = base::StartThread("lightship-nccl", [this, &gpu] { Run(gpu); });
  set_up_error_ = thread.status();
  running_ = thread.ok();
  if (thread.ok()) thread_ = *std::move(thread);
}

cuda::Gpu* NcclGroup::gpu() const {
  const MutexLock lock(mutex_);
  return gpu_;
}

void NcclGroup::Cancel(absl::Status why, Fate fate) {
  const MutexLock lock(mutex_);
  why_.Update(std::move(why));
  if (fate_ && fate_ != Fate::kKeepIfInStep) return;
  // The other end of a heal's transfer may never launch its part.
  fate_ = transfers_ > 0 ? Fate::kAbort : fate;
  if (fate_ == Fate::kKeepIfInStep) {
    deadline_ = std::min(deadline_, Clock::now() + spec_.key.connect_timeout);
  } else {
    stop_.Cancel(why_);
  }
  changed_.NotifyAll();
}

void NcclGroup::SetDeadline(Time deadline, const net::Cancellation* sooner) {
  const MutexLock lock(mutex_);
  sooner_ = sooner;
  deadline_ = deadline;
}

absl::Status NcclGroup::Fail(const absl::Status& error) {
  const bool report = why().ok() || cuda::IsFinal(error);
  Cancel(error, Fate::kAbort);
  if (report && rank_.failed) rank_.failed(error);
  return cuda::IsFinal(error) ? error : why();
}

absl::Status NcclGroup::why() const {
  const MutexLock lock(mutex_);
  return why_;
}

// It does not poll the WaitHook. A signal handler might close the Manager, which waits for
// launches.
absl::Status NcclGroup::GoOn() {
  bool late = false;
  {
    const MutexLock lock(mutex_);
    late = Clock::now() >= deadline_ || (sooner_ != nullptr && sooner_->cancelled());
  }
  if (late) Cancel(absl::DeadlineExceededError("NCCL has not finished in time"), Fate::kAbort);
  return stop_.status();
}

// The thread's side.

void NcclGroup::Run(cuda::Gpu& gpu) {
  if (previous_ != nullptr) Hold(previous_->PassOn());
  // The connections close as Serve returns, which tells any peer that waits to hear from this rank.
  const absl::Status served = base::CatchAsStatus([&] {
    try {
      return Serve(gpu);
    } catch (const TransportError& error) {
      return error.status;
    }
  });
  if (absl::IsResourceExhausted(served)) cuda::AskForRoom();
  bool keep = false;
  {
    const MutexLock lock(mutex_);
    // A wait that the next epoch has cut short is no fault of the communicator's.
    keep = fate_ == Fate::kKeep && (served.ok() || served == why_);
    if (!stop_.cancelled()) set_up_error_.Update(served);
  }
  if (!keep && !why().ok()) Cancel(why(), Fate::kAbort);
  if (!keep) Abort();
  ClosePrevious();
  const MutexLock lock(mutex_);
  running_ = false;
  changed_.NotifyAll();
}

// Returns once the fate is final, or with an error that calls for an abort.
absl::Status NcclGroup::Serve(cuda::Gpu& gpu) {
  if (spec_.size == 1) return absl::OkStatus();
  RETURN_IF_ERROR(stop_.status());
  GroupSpec everyone = spec_;
  everyone.contributors = everyone.size;  // A rank that is being healed has its say too.
  GlooAlgorithms hosts(*port_, everyone, stop_);
  RETURN_IF_ERROR(SetUp(gpu, hosts));
  const auto await = [this](bool final) {
    const MutexLock lock(mutex_);
    changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return final ? stop_.cancelled() : fate_.has_value();
    });
  };
  await(/*final=*/false);
  if (stop_.cancelled()) return absl::OkStatus();
  if (!CanKeep(Exchange(hosts, {}))) return absl::AbortedError("the ranks are not in step");
  await(/*final=*/true);
  return absl::OkStatus();
}

absl::Status NcclGroup::SetUp(cuda::Gpu& gpu, GlooAlgorithms& hosts) {
  ASSIGN_OR_RETURN(const cuda::Nccl* nccl, cuda::LoadNccl());
  const std::vector<NcclStanding> all =
      Exchange(hosts, {.version = static_cast<uint64_t>(nccl->version), .gpu = GpuIdentity(gpu)});
  if (!CanKeep(all)) {
    // An abort waits for the whole device, so it must be over before new kernels can be stuck.
    Abort();
    ClosePrevious();
    if (!AllFit(all)) {
      // The ranks that fit wait until the others have left, which cancels the step. If they failed
      // first, the others might never learn what is wrong.
      const MutexLock lock(mutex_);
      set_up_error_ = CheckFit(all, spec_.rank);
      ready_by_ = Clock::now();
      return absl::OkStatus();
    }
    cuda::NcclId id{};
    if (spec_.rank == 0) {
      ASSIGN_OR_RETURN(id, Communicator::MakeId(*nccl, gpu));
    }
    const Tensor bytes = BytesOf(std::span(&id, 1));
    hosts.Run({.kind = Kind::kBroadcast, .input = bytes, .output = bytes}, {});
    ASSIGN_OR_RETURN(auto made, Communicator::Create(*nccl, gpu, spec_.rank, spec_.size));
    Hold({std::move(made), HistoryAfter(0, id.bytes)});
    const MutexLock lock(calls_);
    RETURN_IF_ERROR(communicator_->Join(id));
  }
  // After a cancellation NCCL goes on connecting, for the next epoch's group to wait for.
  return cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const bool idle, Idle());
    const MutexLock lock(mutex_);
    ready_ = idle;
    return idle || fate_.has_value();
  });
}

std::vector<NcclStanding> NcclGroup::Exchange(GlooAlgorithms& hosts, NcclStanding own) {
  {
    const MutexLock lock(mutex_);
    own.history = history_;
  }
  std::vector<NcclStanding> all(spec_.size);
  hosts.Run({.kind = Kind::kAllgather,
             .input = BytesOf(std::span(&own, 1)),
             .output = BytesOf(std::span(all))},
            {});
  return all;
}

void NcclGroup::Hold(Held held) {
  if (held.communicator == nullptr) return;
  const bool same_size = held.communicator->size() == spec_.size;
  {
    const MutexLock calls(calls_);
    const MutexLock lock(mutex_);
    history_ = held.communicator->rank() == spec_.rank ? held.history : 0;
    communicator_ = std::move(held.communicator);
    communicator_->set_go_on([this] { return GoOn(); });
  }
  // Every rank sees this without an exchange. One that has left may be waiting for this abort.
  if (!same_size) Abort();
}

NcclGroup::Held NcclGroup::Release() {
  const MutexLock calls(calls_);
  const MutexLock lock(mutex_);
  return {std::move(communicator_), std::exchange(history_, 0)};
}

NcclGroup::Held NcclGroup::PassOn() {
  {
    const MutexLock lock(mutex_);
    // An abort that is under way may wait for peers, which abort once they have heard of it from
    // the next group.
    changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !running_ || history_ == 0;
    });
    if (running_ || fate_ != Fate::kKeep) return {};
  }
  return Release();
}

void NcclGroup::Abort() {
  Held held = Release();
  changed_.NotifyAll();
  if (held.communicator == nullptr) return;
  const absl::Status cause = why();
  rank_.watchdog->Watch([&] { held.communicator.reset(); },
                        cause.ok() ? absl::AbortedError("the members have changed") : cause);
}

// The callers' side.

absl::Status NcclGroup::AwaitSetUp(absl::FunctionRef<bool()> also) {
  const base::ComputeTimer::Waiting waiting;
  absl::Status failed;
  const absl::Status status = cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    GoOn().IgnoreError();
    const bool met = also();
    const MutexLock lock(mutex_);
    failed = set_up_error_;
    if (rank_.watchdog->hung()) failed.Update(absl::UnavailableError("NCCL's abort hangs"));
    RETURN_IF_ERROR(failed);
    RETURN_IF_ERROR(why_);
    return ready_ && met;
  });
  return failed.ok() ? status : Fail(failed);
}

absl::StatusOr<bool> NcclGroup::Idle() {
  const MutexLock lock(calls_);
  if (communicator_ == nullptr) return absl::AbortedError("the communicator has been aborted");
  return communicator_->Idle();
}

absl::StatusOr<cuda::Event> NcclGroup::Enqueue(Queue queue) {
  if (communicator_ == nullptr) return absl::AbortedError("the communicator has been aborted");
  const base::ComputeTimer::Waiting waiting;
  RETURN_IF_ERROR(queue(*communicator_));
  return communicator_->stream().gpu().Mark(communicator_->stream().handle());
}

absl::StatusOr<cuda::Event> NcclGroup::Launch(const Collective& collective, double divisor,
                                              std::span<const cuda::Event> inputs,
                                              const LaunchOrder::Turn& turn) {
  RETURN_IF_ERROR(AwaitSetUp([&] {
    const MutexLock lock(mutex_);
    return awaited_joiners_ == 0 && turn.has_come();
  }));
  absl::StatusOr<cuda::Event> end;
  {
    const MutexLock calls(calls_);
    {
      const MutexLock lock(mutex_);
      RETURN_IF_ERROR(why_);
      history_ = HistoryAfter(history_, Describe(collective));
    }
    end = Enqueue([&](Communicator& communicator) {
      for (const cuda::Event& input : inputs) {
        RETURN_IF_ERROR(input.Precede(communicator.stream().handle()));
      }
      return NcclAlgorithms(communicator, spec_).Run(collective, divisor);
    });
  }
  return end.ok() ? end : Fail(end.status());
}

// There is no deadline as a rule: the lighthouse decides who is too slow, and its verdict cancels.
absl::Status NcclGroup::Await(const cuda::Event& end) {
  // To ask NCCL holds up any launch, so it is not done at every look.
  constexpr Duration kAskEvery = std::chrono::milliseconds(2);
  Time asked = Clock::now();
  const absl::Status status = cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const bool reached, end.Reached());
    if (reached || Clock::now() >= asked + kAskEvery) {
      RETURN_IF_ERROR(Idle().status());
      asked = Clock::now();
    }
    // This comes last, since an abort lets a kernel end as if it had finished.
    RETURN_IF_ERROR(GoOn());
    return reached;
  });
  return status.ok() ? status : Fail(status);
}

void NcclGroup::AwaitRelease(const cuda::Event* end) {
  cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    GoOn().IgnoreError();
    if (rank_.watchdog->hung()) return true;
    if (end != nullptr) return end->Reached();
    const MutexLock lock(mutex_);
    return fate_ != Fate::kAbort || !running_;
  }).IgnoreError();
}

bool NcclGroup::can_send_from(Device device) const {
  const MutexLock lock(mutex_);
  return gpu_ != nullptr && gpu_->device() == device && set_up_error_.ok() &&
         !rank_.watchdog->hung();
}

bool NcclGroup::AwaitReady(Duration patience) {
  const base::ComputeTimer::Waiting waiting;
  bool ready = false;
  cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    base::WaitHook::Poll();
    const MutexLock lock(mutex_);
    ready_by_ = std::min(ready_by_, Clock::now() + patience);
    const bool hopeless = !running_ || !set_up_error_.ok() || !why_.ok() || rank_.watchdog->hung();
    ready = ready_ && !hopeless;
    return ready || hopeless || Clock::now() >= ready_by_;
  }).IgnoreError();
  return ready;
}

void NcclGroup::BeginServing(int awaited) {
  const MutexLock lock(mutex_);
  awaited_joiners_ = awaited;
  serves_early_ = true;
}

void NcclGroup::NoteJoinerDone() {
  const MutexLock lock(mutex_);
  awaited_joiners_ = std::max(awaited_joiners_ - 1, 0);
}

void NcclGroup::EndEarlyServing() {
  const MutexLock lock(mutex_);
  serves_early_ = false;
}

bool NcclGroup::serves_early() const {
  const MutexLock lock(mutex_);
  return serves_early_;
}

absl::StatusOr<bool> NcclGroup::Send(std::span<const Tensor> tensors, int peer, bool awaited,
                                     absl::FunctionRef<absl::Status()> announce) {
  return Transfer(tensors, /*only_early=*/!awaited, [&](Communicator& communicator) {
    RETURN_IF_ERROR(announce());
    return communicator.Send(tensors, peer);
  });
}

absl::Status NcclGroup::Receive(std::span<const Tensor> tensors, int peer) {
  const auto receive = [&](Communicator& own) { return own.Receive(tensors, peer); };
  return Transfer(tensors, /*only_early=*/false, receive).status();
}

// A joiner has one transfer at a time, and nothing else on its stream that waits for its donor. So
// a transfer always ends, wherever it falls among the kernels of other communicators.
absl::StatusOr<bool> NcclGroup::Transfer(std::span<const Tensor> tensors, bool only_early,
                                         Queue queue) {
  RETURN_IF_ERROR(AwaitSetUp([] { return true; }));
  absl::StatusOr<cuda::Event> end;
  {
    const MutexLock calls(calls_);
    {
      const MutexLock lock(mutex_);
      RETURN_IF_ERROR(why_);
      if (only_early && !serves_early_) return false;
      ++transfers_;
    }
    end = Enqueue([&](Communicator& communicator) {
      RETURN_IF_ERROR(communicator.stream().FollowAll(tensors));
      return queue(communicator);
    });
  }
  const absl::Cleanup over = [this] {
    const MutexLock lock(mutex_);
    --transfers_;
  };
  const absl::Status status = end.ok() ? Await(*end) : Fail(end.status());
  if (status.ok()) return true;
  AwaitRelease(end.ok() ? &*end : nullptr);
  return status;
}

}  // namespace lightship::collective
