#include "lib/base/mutex.h"

#include <gtest/gtest.h>

#include <chrono>
#include <future>

namespace lightship::base {
namespace {

// Long enough for a thread that is not blocked to get somewhere.
constexpr Duration kMoment = std::chrono::milliseconds(50);
constexpr Duration kLongWait = std::chrono::seconds(30);

class MutexTest : public testing::Test {
 protected:
  // Takes the mutex on another thread, increments the count and notifies the waiters.
  std::future<void> IncrementElsewhere() {
    return std::async(std::launch::async, [this] {
      const MutexLock lock(mutex_);
      ++count_;
      changed_.NotifyAll();
    });
  }

  auto CountIs(int wanted) {
    return [this, wanted]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return count_ == wanted; };
  }

  Mutex mutex_;
  CondVar changed_;
  int count_ ABSL_GUARDED_BY(mutex_) = 0;
  // A member, so that a test has released the mutex by the time that this waits for its thread.
  std::future<void> other_;
};

TEST_F(MutexTest, ALockKeepsOtherThreadsOutUntilItsScopeEnds) {
  {
    const MutexLock lock(mutex_);
    other_ = IncrementElsewhere();
    EXPECT_EQ(other_.wait_for(kMoment), std::future_status::timeout);
  }
  EXPECT_EQ(other_.wait_for(kLongWait), std::future_status::ready);
}

TEST_F(MutexTest, AnUnlockLetsOtherThreadsInUntilItsScopeEnds) {
  const MutexLock lock(mutex_);
  {
    const MutexUnlock unlock(mutex_);
    other_ = IncrementElsewhere();
    ASSERT_EQ(other_.wait_for(kLongWait), std::future_status::ready);
  }
  other_ = IncrementElsewhere();
  EXPECT_EQ(other_.wait_for(kMoment), std::future_status::timeout);
}

TEST_F(MutexTest, AWaitReleasesTheMutexAndReturnsHoldingIt) {
  const MutexLock lock(mutex_);
  other_ = IncrementElsewhere();
  changed_.Wait(mutex_, CountIs(1));
  ASSERT_EQ(count_, 1);
  other_ = IncrementElsewhere();
  EXPECT_EQ(other_.wait_for(kMoment), std::future_status::timeout);
}

TEST_F(MutexTest, AWaitWithADeadlineSaysWhichCameFirst) {
  const MutexLock lock(mutex_);
  const Time deadline = Clock::now() + kMoment;
  EXPECT_FALSE(changed_.WaitUntil(mutex_, deadline, CountIs(1)));
  EXPECT_GE(Clock::now(), deadline);
  other_ = IncrementElsewhere();
  EXPECT_TRUE(changed_.WaitUntil(mutex_, Clock::now() + kLongWait, CountIs(1)));
}

}  // namespace
}  // namespace lightship::base
