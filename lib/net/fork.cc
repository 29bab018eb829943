#include "lib/net/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <utility>
#include <vector>

#include "lib/base/mutex.h"

namespace lightship::net {
namespace {

std::atomic<bool> forked = false;

// A socket's inode number, or 0 for anything else.
ino_t IdentityOf(int fd) {
  struct stat about = {};
  return fstat(fd, &about) == 0 && S_ISSOCK(about.st_mode) ? about.st_ino : 0;
}

class HiddenSockets {
 public:
  // Never destroyed, since a fork may come while the process exits.
  static HiddenSockets& Get() {
    static auto* const sockets = new HiddenSockets;
    return *sockets;
  }

  void Add(int fd) {
    const ino_t identity = IdentityOf(fd);
    if (identity == 0) return;
    const base::MutexLock lock(mutex_);
    if (std::cmp_greater_equal(fd, by_descriptor_.size())) by_descriptor_.resize(fd + 1);
    by_descriptor_[fd] = identity;
  }

 private:
  HiddenSockets() { pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild); }

  // The forking thread holds the mutex across the fork. So the child never sees the table in the
  // middle of a change, and never inherits a lock whose owner does not exist there.
  static void BeforeFork() ABSL_EXCLUSIVE_LOCK_FUNCTION(Get().mutex_) { Get().mutex_.Lock(); }

  static void AfterForkInParent() ABSL_UNLOCK_FUNCTION(Get().mutex_) { Get().mutex_.Unlock(); }

  static void AfterForkInChild() ABSL_UNLOCK_FUNCTION(Get().mutex_) {
    forked = true;
    Get().Replace();
    Get().mutex_.Unlock();
  }

  // Replaces each hidden socket with /dev/null. That keeps its descriptor number taken, so a stray
  // close cannot hit a file that the child has opened.
  void Replace() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = 0; std::cmp_less(fd, by_descriptor_.size()); ++fd) {
      if (by_descriptor_[fd] == 0 || by_descriptor_[fd] != IdentityOf(fd)) continue;
      if (dup3(null, fd, O_CLOEXEC) < 0) close(fd);
    }
    if (null >= 0) close(null);
  }

  base::Mutex mutex_;
  std::vector<ino_t> by_descriptor_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void HideFromChildren(int socket) { HiddenSockets::Get().Add(socket); }

bool InForkedChild() { return forked; }

absl::Status RefuseForkedChild() {
  if (!forked) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "Lightship cannot be used in a process that was forked after its parent had connected; use "
      "it only in the parent, or start this process with spawn or exec");
}

}  // namespace lightship::net
