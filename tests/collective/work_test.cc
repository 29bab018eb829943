#include "lightship/work.h"

#include <future>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "lib/collective/promise.h"
#include "tests/support/status_matchers.h"

namespace lightship::collective {
namespace {

using absl::StatusCode;
using test::Fails;

class WorkTest : public testing::Test {
 protected:
  const absl::Status failure_ = absl::AbortedError("step aborted");
  std::shared_ptr<ContinuationThread> thread_ = std::make_shared<ContinuationThread>();
  Promise promise_{thread_};
  Work work_ = promise_.work();
};

struct Task {
  struct promise_type {
    Task get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

Task Await(Work work, std::promise<absl::Status> result) { result.set_value(co_await work); }

TEST_F(WorkTest, WaitGivesTheFirstResult) {
  EXPECT_FALSE(work_.done());
  const std::jthread producer([this] {
    promise_.Complete(failure_);
    promise_.Complete(absl::OkStatus());
  });
  EXPECT_EQ(work_.Wait(), failure_);
  EXPECT_TRUE(work_.done());
}

TEST_F(WorkTest, WaitForTakesAnyDuration) {
  for (const absl::Duration timeout :
       {-absl::InfiniteDuration(), absl::ZeroDuration(), absl::Milliseconds(1)}) {
    EXPECT_EQ(work_.WaitFor(timeout), std::nullopt);
  }
  const std::jthread producer([this] { promise_.Complete(failure_); });
  EXPECT_EQ(work_.WaitFor(absl::InfiniteDuration()), failure_);
  EXPECT_EQ(work_.WaitFor(absl::ZeroDuration()), failure_);
}

TEST_F(WorkTest, StillWorksAfterAMove) {
  const Work moved = std::move(work_);  // NOLINT(performance-move-const-arg)
  promise_.Complete(failure_);
  EXPECT_EQ(moved.Wait(), failure_);
  EXPECT_EQ(work_.Wait(), failure_);
}

TEST_F(WorkTest, CompletesWhenAbandoned) {
  const Work orphan = Promise(thread_).work();
  EXPECT_THAT(orphan.Wait(), Fails(StatusCode::kCancelled, "abandoned"));
}

TEST_F(WorkTest, ThenRunsAtOnceIfDone) {
  std::thread::id ran_on;
  const Work after =
      Work(failure_).Then([&](const absl::Status&) { ran_on = std::this_thread::get_id(); });
  EXPECT_EQ(ran_on, std::this_thread::get_id());
  EXPECT_EQ(after.WaitFor(absl::ZeroDuration()), failure_);
}

TEST_F(WorkTest, ContinuationsRunElsewhereInOrderOfCompletion) {
  const Promise other(thread_);
  std::vector<int> order;
  const auto note = [&, caller = std::this_thread::get_id()](int number) {
    return [&order, caller, number](const absl::Status&) {
      EXPECT_NE(std::this_thread::get_id(), caller);
      order.push_back(number);
    };
  };
  const Work last = work_.Then(note(2)).Then(note(3));
  const Work first = other.work().Then(note(1));
  other.Complete(absl::OkStatus());
  promise_.Complete(failure_);
  EXPECT_EQ(last.Wait(), failure_);
  EXPECT_EQ(order, (std::vector{1, 2, 3}));
}

TEST_F(WorkTest, ABlockedContinuationHoldsUpNoResult) {
  const Promise second(thread_);
  const Work after = work_.Then([&](const absl::Status&) { EXPECT_OK(second.work().Wait()); });
  promise_.Complete(absl::OkStatus());
  EXPECT_OK(work_.Wait());
  EXPECT_FALSE(after.done());
  second.Complete(absl::OkStatus());
  EXPECT_OK(after.Wait());
}

TEST_F(WorkTest, AThrowBecomesInternal) {
  const auto fail = [](const absl::Status&) { throw std::runtime_error("hook broke"); };
  const Work deferred = work_.Then(fail);
  const Work odd = work_.Then([](const absl::Status&) { throw 7; });
  promise_.Complete(absl::OkStatus());
  EXPECT_THAT(deferred.Wait(), Fails(StatusCode::kInternal, "hook broke"));
  EXPECT_THAT(odd.Wait(), Fails(StatusCode::kInternal, "threw"));
  EXPECT_THAT(work_.Then(fail).Wait(), Fails(StatusCode::kInternal, "hook broke"));
  EXPECT_OK(work_.Wait());
}

TEST_F(WorkTest, CoAwaitGivesTheResult) {
  // The first time it suspends, and the second time it need not.
  for (const auto before : {std::future_status::timeout, std::future_status::ready}) {
    std::promise<absl::Status> result;
    std::future<absl::Status> future = result.get_future();
    Await(work_, std::move(result));
    EXPECT_EQ(future.wait_for(std::chrono::seconds(0)), before);
    promise_.Complete(failure_);
    EXPECT_EQ(future.get(), failure_);
  }
}

TEST_F(WorkTest, DestroyingTheThreadRunsWhatIsQueued) {
  int ran = 0;
  for (int i = 0; i < 100; ++i) thread_->Post([&] { ++ran; });
  thread_.reset();
  EXPECT_EQ(ran, 100);
}

TEST_F(WorkTest, AContinuationMayDestroyItsThread) {
  const Work after =
      work_.Then([&](const absl::Status&) { thread_.reset(); }).Then([](const absl::Status&) {});
  promise_.Complete(failure_);
  EXPECT_EQ(after.Wait(), failure_);
}

TEST_F(WorkTest, ContinuationsRunAfterTheirThreadIsGone) {
  const Work after = work_.Then([](const absl::Status&) {});
  thread_.reset();
  promise_.Complete(failure_);
  EXPECT_EQ(after.Wait(), failure_);
}

}  // namespace
}  // namespace lightship::collective
