#include "lib/collective/continuation_queue.h"

#include <cxxabi.h>

#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/collective/thread.h"

namespace lightship::collective {

absl::Status RunContinuation(const std::function<void()>& continuation) {
  try {
    continuation();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::InternalError(
        absl::StrCat("a continuation threw: ", base::Printable(error.what(), 1024)));
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_exit, which is how an exiting Python ends threads. Stopping it would abort.
#endif
  } catch (...) {
    return absl::InternalError("a continuation threw something that is not a std::exception");
  }
}

void ContinuationThread::Queue::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
  if (std::exchange(running_, true)) return;
  thread_ = StartThread("lightship-then", [self = shared_from_this()] { self->Run(); });
  if (closed_) thread_.detach();
}

void ContinuationThread::Queue::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  changed_.notify_one();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.get_id() == std::this_thread::get_id()) thread.detach();
  if (thread.joinable()) thread.join();
}

void ContinuationThread::Queue::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return closed_ || !tasks_.empty(); });
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (const absl::Status status = RunContinuation(task); !status.ok()) {
      base::Log(base::LogLevel::kError, status.message());
    }
    task = nullptr;  // Its captures' destructors may call Post or Close.
    lock.lock();
  }
  running_ = false;
}

ContinuationThread::ContinuationThread() : queue_(std::make_shared<Queue>()) {}

ContinuationThread::~ContinuationThread() { queue_->Close(); }

void ContinuationThread::Post(std::function<void()> task) { queue_->Post(std::move(task)); }

}  // namespace lightship::collective
