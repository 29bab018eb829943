#pragma once

#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "lib/base/clock.h"

// Clang follows a scope that lets go of a mutex only with this attribute, which Abseil lacks.
#ifdef __clang__
#define LIGHTSHIP_RELEASES(mutex) __attribute__((release_capability(mutex)))
#else
#define LIGHTSHIP_RELEASES(mutex)
#endif

// std::mutex with the annotations that Clang's -Wthread-safety needs, which libstdc++ lacks.
// absl::Mutex has them, but ThreadSanitizer cannot see inside Debian's build of it, and that build
// searches for deadlocks at every lock unless the whole process turns that off.
//
// Mark what a mutex guards with ABSL_GUARDED_BY, and a function or a predicate that needs it held
// with ABSL_EXCLUSIVE_LOCKS_REQUIRED.
namespace lightship::base {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { native_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { native_.unlock(); }

 private:
  friend class CondVar;
  std::mutex native_;
};

// Holds a mutex for a scope.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.Unlock(); }

 private:
  Mutex& mutex_;
};

// Lets go of a held mutex for a scope.
class ABSL_SCOPED_LOCKABLE MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) LIGHTSHIP_RELEASES(mutex) : mutex_(mutex) { mutex_.Unlock(); }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() ABSL_UNLOCK_FUNCTION() { mutex_.Lock(); }

 private:
  Mutex& mutex_;
};

// A condition variable. Each wait lets go of `mutex` while it sleeps, and calls `done` with it
// held.
class CondVar {
 public:
  void NotifyOne() { native_.notify_one(); }
  void NotifyAll() { native_.notify_all(); }

  template <typename Predicate>
  void Wait(Mutex& mutex, Predicate done) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Borrowed borrowed(mutex);
    native_.wait(borrowed.lock, done);
  }

  // False if `deadline` came first.
  template <typename Predicate>
  bool WaitUntil(Mutex& mutex, Time deadline, Predicate done) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Borrowed borrowed(mutex);
    return native_.wait_until(borrowed.lock, deadline, done);
  }

 private:
  // The caller's hold on a mutex, in the form that std::condition_variable takes.
  struct Borrowed {
    explicit Borrowed(Mutex& mutex) : lock(mutex.native_, std::adopt_lock) {}
    ~Borrowed() { lock.release(); }

    std::unique_lock<std::mutex> lock;
  };

  std::condition_variable native_;
};

}  // namespace lightship::base
