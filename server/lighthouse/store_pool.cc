#include "server/lighthouse/store_pool.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/formats.h"

namespace lightship::server {
namespace {

constexpr int kThreads = 4;
constexpr std::chrono::milliseconds kStopWait{500};

protocol::StoreReply Perform(Store& store, const protocol::StoreRequest& request) {
  if (!request.value) return store.Read(request.key);
  ASSIGN_OR_RETURN(std::string version,
                   store.CompareAndSwap(request.key, request.expected_version, *request.value));
  return Versioned{.version = std::move(version)};
}

}  // namespace

// The state that the threads use. It outlives the pool if a thread is stuck in the store.
struct StorePool::Shared {
  struct Pending {
    std::shared_ptr<const protocol::StoreRequest> request;
    Time deadline;
  };

  // The request to start next, or `pending.end()`. The leader record goes first, so that many jobs'
  // requests cannot delay the renewal of the lease.
  std::map<uint64_t, Pending>::iterator Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const auto can_start = [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
      return !running.contains(entry.second.request->key);
    };
    const auto urgent = pending.find(leader_request);
    if (urgent != pending.end() && can_start(*urgent)) return urgent;
    return std::ranges::find_if(pending, can_start);
  }

  void Work() {
    const base::MutexLock lock(mutex);
    while (true) {
      changed.Wait(mutex, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
        return stopping || Next() != pending.end();
      });
      if (stopping) return;
      const auto next = Next();
      const uint64_t number = next->first;
      const auto request = next->second.request;
      const Time submitted_at = next->second.deadline - timeout;
      running.insert(request->key);
      protocol::StoreReply reply;
      {
        const base::MutexUnlock unlock(mutex);
        reply = Perform(*store, *request);
      }
      running.erase(request->key);
      if (stopping) {
        changed.NotifyAll();
      } else if (pending.erase(number) == 1) {
        answers.push_back({request->key, std::move(reply), request->value.has_value(),
                           Clock::now() - submitted_at});
        wake();
      }
    }
  }

  // Tells the threads to stop. False if a store call is still in progress after kStopWait.
  bool Stop() {
    const base::MutexLock lock(mutex);
    stopping = true;
    changed.NotifyAll();
    return changed.WaitUntil(mutex, Clock::now() + kStopWait,
                             [this]()
                                 ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return running.empty(); });
  }

  const std::shared_ptr<Store> store;
  const Duration timeout;
  const std::function<void()> wake;

  base::Mutex mutex;
  base::CondVar changed;
  // Unanswered requests by their number, so oldest first.
  std::map<uint64_t, Pending> pending ABSL_GUARDED_BY(mutex);
  // The keys of the calls in progress, including calls that have timed out.
  std::set<std::string> running ABSL_GUARDED_BY(mutex);
  std::vector<Answer> answers ABSL_GUARDED_BY(mutex);
  uint64_t submitted ABSL_GUARDED_BY(mutex) = 0;
  // The number of the latest request for the leader record.
  uint64_t leader_request ABSL_GUARDED_BY(mutex) = 0;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
};

StorePool::StorePool(std::shared_ptr<Store> store, Duration timeout, std::function<void()> wake)
    : shared_(new Shared{.store = std::move(store), .timeout = timeout, .wake = std::move(wake)}) {
  for (int i = 0; i < kThreads; ++i) threads_.emplace_back([shared = shared_] { shared->Work(); });
}

StorePool::~StorePool() {
  const bool quiet = shared_->Stop();
  for (std::thread& thread : threads_) quiet ? thread.join() : thread.detach();
}

void StorePool::Submit(protocol::StoreRequest request, Time now) {
  const base::MutexLock lock(shared_->mutex);
  const uint64_t number = ++shared_->submitted;
  if (request.key == protocol::kLeaderKey) shared_->leader_request = number;
  shared_->pending[number] = {std::make_shared<const protocol::StoreRequest>(std::move(request)),
                              now + shared_->timeout};
  shared_->changed.NotifyOne();
}

std::vector<StorePool::Answer> StorePool::TakeAnswers(Time now) {
  const base::MutexLock lock(shared_->mutex);
  auto& pending = shared_->pending;
  while (!pending.empty() && pending.begin()->second.deadline <= now) {
    const std::string& key = pending.begin()->second.request->key;
    shared_->answers.push_back(
        {key,
         absl::DeadlineExceededError(absl::StrCat("the store has not answered for ",
                                                  shared_->store->Describe(key), " in ",
                                                  base::FormatDuration(shared_->timeout))),
         pending.begin()->second.request->value.has_value(), shared_->timeout});
    pending.erase(pending.begin());
  }
  return std::exchange(shared_->answers, {});
}

bool StorePool::idle() const {
  const base::MutexLock lock(shared_->mutex);
  return shared_->pending.empty() && shared_->answers.empty();
}

}  // namespace lightship::server
