#pragma once

#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/base/mutex.h"

namespace lightship::collective {

// A thread that makes calls for others, which wait for them. For one caller at a time.
//
// Some releases of NCCL keep a non-blocking call's state in variables of the calling thread until
// that communicator is next used. So a communicator needs one thread for all its life, which makes
// no calls for any other, such as PyTorch's.
class CallThread {
 public:
  static absl::StatusOr<std::unique_ptr<CallThread>> Start();
  ~CallThread();

  // Returns what `call` does, or the status of what it throws.
  absl::Status Run(absl::FunctionRef<absl::Status()> call) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  CallThread() = default;
  void Serve() ABSL_LOCKS_EXCLUDED(mutex_);

  std::thread thread_;
  base::Mutex mutex_;
  base::CondVar changed_;
  const absl::FunctionRef<absl::Status()>* call_ ABSL_GUARDED_BY(mutex_) = nullptr;
  absl::Status result_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::collective
