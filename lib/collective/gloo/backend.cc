#include "lib/collective/backend.h"

#include <cfenv>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/collective/gloo/algorithms.h"
#include "lib/collective/kernels.h"
#include "lib/collective/thread.h"

namespace lightship::collective {
namespace {

// In a group of one, every collective is a copy, and only a weight can change a value.
void RunAlone(const Collective& collective) {
  const double weight = collective.weight.value_or(0);
  Divide(collective.output, collective.input, weight == 0 ? 1 : weight);
}

class GlooBackend : public Backend {
 public:
  GlooBackend(net::Switchboard& switchboard, GroupSpec spec)
      : switchboard_(switchboard), spec_(std::move(spec)) {
    INVARIANT(spec_.rank >= 0 && spec_.rank < spec_.size);
    INVARIANT(spec_.contributors >= 1 && spec_.contributors <= spec_.size);
  }

  ~GlooBackend() override {
    std::unique_lock lock(mutex_);
    if (!started_) return;
    closing_ = true;
    lock.unlock();
    cancellation_.Cancel(absl::CancelledError("the group was closed"));
    changed_.notify_one();
    thread_.join();
  }

  void Submit(const Collective& collective, Place place, Done done) override {
    {
      const std::lock_guard lock(mutex_);
      queue_.push_back({collective, place, std::move(done)});
      if (!std::exchange(started_, true))
        thread_ = StartThread("lightship-gloo", [this] { Run(); });
    }
    changed_.notify_one();
  }

  void Cancel(absl::Status why) override { cancellation_.Cancel(std::move(why)); }

 private:
  struct Job {
    Collective collective;
    Place place;
    Done done;
  };

  void Run() {
    // A thread inherits its creator's rounding mode and flush-to-zero, which ranks need not share.
    std::fesetenv(FE_DFL_ENV);
    while (std::optional<Job> job = Next()) job->done(Execute(*job));
  }

  // Nothing once the backend is closing and all that was queued has been answered.
  std::optional<Job> Next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return std::nullopt;
    Job job = std::move(queue_.front());
    queue_.pop_front();
    return job;
  }

  // A failure is kept as the cancellation's reason, so the first one answers all later jobs.
  absl::Status Execute(const Job& job) {
    if (cancellation_.cancelled()) return cancellation_.status();
    try {
      if (spec_.size == 1) {
        RunAlone(job.collective);
      } else {
        if (!algorithms_) algorithms_.emplace(switchboard_, spec_, cancellation_);
        algorithms_->Run(job.collective, job.place);
      }
      return absl::OkStatus();
    } catch (const TransportError& error) {
      Cancel(error.status);
    } catch (const std::bad_alloc&) {
      Cancel(absl::ResourceExhaustedError("memory ran out during a collective"));
    } catch (const std::exception& error) {
      Cancel(absl::InternalError(absl::StrCat("Gloo failed: ", error.what())));
    }
    return cancellation_.status();
  }

  net::Switchboard& switchboard_;
  const GroupSpec spec_;
  net::Cancellation cancellation_;
  std::optional<Algorithms> algorithms_;  // The thread's alone.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> queue_;
  bool started_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Backend> MakeGlooBackend(net::Switchboard& switchboard, GroupSpec spec) {
  return std::make_unique<GlooBackend>(switchboard, std::move(spec));
}

}  // namespace lightship::collective
