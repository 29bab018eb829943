#include "lib/collective/backend.h"

#include <cfenv>
#include <deque>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/mutex.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/collective/gloo/algorithms.h"
#include "lib/collective/gpu_call.h"
#include "lib/collective/gpu_runner.h"
#include "lib/collective/kernels.h"
#include "lib/collective/memory.h"

namespace lightship::collective {
namespace {

class QueueBackend : public Backend {
 public:
  QueueBackend(net::DataPort& data_port, GroupSpec spec)
      : data_port_(data_port), spec_(std::move(spec)) {
    INVARIANT(spec_.rank >= 0 && spec_.rank < spec_.size);
    INVARIANT(spec_.contributors >= 1 && spec_.contributors <= spec_.size);
  }

  ~QueueBackend() override {
    Close();
    std::thread thread;
    {
      const base::MutexLock lock(mutex_);
      thread = std::move(thread_);
    }
    if (thread.joinable()) thread.join();
  }

  absl::Status Submit(const Collective& collective, CallPosition position, Done done) override {
    {
      const base::MutexLock lock(mutex_);
      RETURN_IF_ERROR(Start(/*connect=*/false));
      used_ = true;
      queue_.push_back({collective, position, std::move(done)});
    }
    changed_.NotifyOne();
    return absl::OkStatus();
  }

  void Connect() override {
    const base::MutexLock lock(mutex_);
    // If there is no thread to be had now, the first Submit tries again, and says so.
    if (spec_.size > 1) Start(/*connect=*/true).IgnoreError();
  }

  bool used() const override {
    const base::MutexLock lock(mutex_);
    return used_;
  }

  void EnterEpoch(net::ConnectionKey key, int contributors) override {
    const base::MutexLock lock(mutex_);
    INVARIANT(queue_.empty() && contributors >= 1 && contributors <= spec_.size);
    spec_.key = std::move(key);
    spec_.contributors = contributors;
  }

  void Close() final {
    const base::MutexLock lock(mutex_);
    closing_ = true;
    cancellation_.Cancel(absl::CancelledError("the group was closed"));
    changed_.NotifyOne();
  }

  void Cancel(absl::Status why) override { cancellation_.Cancel(std::move(why)); }

 private:
  struct Request {
    Collective collective;
    CallPosition position;
    Done done;
  };

  absl::Status Start(bool connect) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (started_) return absl::OkStatus();
    ASSIGN_OR_RETURN(thread_,
                     base::StartThread("lightship-gloo", [this, connect] { Run(connect); }));
    started_ = true;
    return absl::OkStatus();
  }

  void Run(bool connect) {
    // A thread inherits its creator's rounding mode and flush-to-zero, which ranks need not share.
    std::fesetenv(FE_DFL_ENV);
    if (connect) {
      Try([this] {
        algorithms_->Connect();
        return absl::OkStatus();
      }).IgnoreError();
    }
    while (std::optional<Request> request = Next()) {
      const Collective& collective = request->collective;
      const absl::Status result = Try([&] { return Execute(*request); });
      if (!result.ok() && collective.by_nccl) {
        collective.gpu_call->Abandon(collective, std::exchange(found_, {}));
      }
      request->done(result);
    }
    gpu_.reset();
    algorithms_.reset();
  }

  // Blocks for the next request. Returns nothing once the backend is closing and the queue is
  // empty.
  std::optional<Request> Next() {
    const base::MutexLock lock(mutex_);
    changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return closing_ || !queue_.empty();
    });
    if (queue_.empty()) return std::nullopt;
    Request request = std::move(queue_.front());
    queue_.pop_front();
    return request;
  }

  absl::Status Execute(const Request& request) {
    const Collective& collective = request.collective;
    if (OnGpu(collective.input)) {
      if (!gpu_) gpu_.emplace(algorithms_ ? &*algorithms_ : nullptr, cancellation_);
      return gpu_->Run(collective, request.position);
    }
    algorithms_ ? algorithms_->Run(collective, request.position)
                : Divide(collective.output, collective.input, DivisorAlone(collective));
    return absl::OkStatus();
  }

  // A failure is kept as the cancellation's reason, so all later requests fail with the first one.
  absl::Status Try(absl::FunctionRef<absl::Status()> work) {
    if (cancellation_.cancelled()) return cancellation_.status();
    absl::Status result;
    try {
      if (spec_.size > 1 && !algorithms_) algorithms_.emplace(data_port_, spec_, cancellation_);
      result = work();
    } catch (const TransportError& error) {
      result = error.status;
    } catch (const std::bad_alloc&) {
      result = base::NoMemoryFor("a collective's buffers");
    } catch (const std::exception& error) {
      result = absl::InternalError(absl::StrCat("Gloo failed: ", error.what()));
    }
    if (result.ok()) return result;
    if (!cancellation_.cancelled()) found_ = result;
    Cancel(result);
    // The rank must hear of a ruined GPU, even if the group had failed for another reason.
    return cuda::IsFinal(result) ? result : cancellation_.status();
  }

  net::DataPort& data_port_;
  GroupSpec spec_;  // It changes only while the backend's thread waits for a request.
  net::Cancellation cancellation_;
  // Only the backend's thread uses these three.
  absl::Status found_;  // A failure of this backend's own, until a collective by NCCL is abandoned.
  std::optional<GlooAlgorithms> algorithms_;
  std::optional<GpuRunner> gpu_;

  mutable base::Mutex mutex_;
  base::CondVar changed_;
  std::deque<Request> queue_ ABSL_GUARDED_BY(mutex_);
  bool started_ ABSL_GUARDED_BY(mutex_) = false;
  bool used_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Backend> MakeGlooBackend(net::DataPort& data_port, GroupSpec spec) {
  return std::make_unique<QueueBackend>(data_port, std::move(spec));
}

}  // namespace lightship::collective
