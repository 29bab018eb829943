#include "lib/collective/nccl/call_thread.h"

#include <utility>

#include "lib/base/resources.h"
#include "lib/base/status_macros.h"

namespace lightship::collective {

absl::StatusOr<std::unique_ptr<CallThread>> CallThread::Start() {
  std::unique_ptr<CallThread> started(new CallThread);
  ASSIGN_OR_RETURN(started->thread_,
                   base::StartThread("lightship-calls", [self = started.get()] { self->Serve(); }));
  return started;
}

CallThread::~CallThread() {
  {
    const base::MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  if (thread_.joinable()) thread_.join();
}

absl::Status CallThread::Run(absl::FunctionRef<absl::Status()> call) {
  const base::MutexLock lock(mutex_);
  call_ = &call;
  changed_.NotifyAll();
  changed_.Wait(mutex_,
                [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return call_ == nullptr; });
  return std::move(result_);
}

void CallThread::Serve() {
  const base::MutexLock lock(mutex_);
  for (;;) {
    changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return call_ != nullptr || stopping_;
    });
    if (stopping_) return;
    result_ = base::CatchAsStatus(*call_);
    call_ = nullptr;
    changed_.NotifyAll();
  }
}

}  // namespace lightship::collective
