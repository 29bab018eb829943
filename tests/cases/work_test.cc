// Every collective gives a Work that completes, and every refusal says why.

#include <array>
#include <coroutine>
#include <exception>
#include <future>
#include <vector>

#include "tests/cases/case.h"
#include "tests/support/log_capture.h"
#include "tests/support/status_matchers.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::Not;

struct Detached {
  struct promise_type {
    Detached get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

Detached Forward(Work work, std::promise<absl::Status> result) { result.set_value(co_await work); }

// The result, which must be the same whichever way it is waited for.
absl::Status ResultOf(const Work& work) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> awaited = promise.get_future();
  Forward(work, std::move(promise));
  absl::Status continued = absl::UnknownError("the continuation did not run");
  const Work after = work.Then([&](const absl::Status& status) { continued = status; });

  absl::Status result = work.WaitFor(absl::FromChrono(kPatience)).value();
  EXPECT_TRUE(work.done());
  EXPECT_EQ(work.Wait(), result);
  EXPECT_EQ(after.Wait(), result);
  EXPECT_EQ(continued, result);
  EXPECT_EQ(awaited.get(), result);
  return result;
}

std::vector<absl::Status> ResultsOfEveryKind(ProcessGroup& group) {
  std::vector<float> part(2);
  std::vector<float> whole(part.size() * group.size());
  return {ResultOf(group.Allreduce(Tensor(part), ReduceOp::kAverage)),
          ResultOf(group.Allreduce(Tensor(part), ReduceOp::kAverage, 2)),
          ResultOf(group.Allgather(Tensor(whole), Tensor(part))),
          ResultOf(group.ReduceScatter(Tensor(part), Tensor(whole))),
          ResultOf(group.Broadcast(Tensor(part))),
          ResultOf(group.Barrier())};
}

class AlwaysAWork : public ::testing::Test {
 protected:
  LocalLighthouse lighthouse_;
  const Options options_ = Patient(lighthouse_.address());
};

TEST_F(AlwaysAWork, AloneInTheQuorum) {
  Team(1, options_).Run([](Manager& manager, int) {
    ASSERT_TRUE(Require(manager.StartStep()));
    std::array values = {1.5F, -2.0F};
    EXPECT_OK(ResultOf(manager.Allreduce(Tensor(values), ReduceOp::kAverage)));
    EXPECT_THAT(values, ElementsAre(1.5, -2));
    EXPECT_THAT(ResultsOfEveryKind(manager.process_group()), Each(absl::OkStatus()));
    EXPECT_THAT(ResultsOfEveryKind(manager.replica_group()), Each(absl::OkStatus()));
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  });
}

TEST_F(AlwaysAWork, AfterAnErrorAndAgainInTheNextStep) {
  Team(2, options_).Run([](Manager& manager, int replica) {
    ASSERT_TRUE(Require(manager.StartStep()));
    if (replica == 0) manager.ReportError("the loss is not finite");
    if (replica == 1) {
      EXPECT_FALSE(ResultOf(manager.process_group().Barrier()).ok());
    }
    EXPECT_THAT(ResultsOfEveryKind(manager.process_group()), Each(Not(absl::OkStatus())));
    EXPECT_FALSE(Require(manager.ShouldCommit()));

    ASSERT_TRUE(Require(manager.StartStep()));
    EXPECT_THAT(ResultsOfEveryKind(manager.process_group()), Each(absl::OkStatus()));
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  });
}

TEST_F(AlwaysAWork, ForAnEmptyTensor) {
  Team(2, options_).Run([](Manager& manager, int) {
    ASSERT_TRUE(Require(manager.StartStep()));
    ProcessGroup& group = manager.process_group();
    EXPECT_OK(ResultOf(group.Allreduce(Tensor(), ReduceOp::kAverage)));
    EXPECT_OK(ResultOf(group.Allgather(Tensor(), Tensor())));
    EXPECT_OK(ResultOf(group.ReduceScatter(Tensor(), Tensor())));
    EXPECT_OK(ResultOf(group.Broadcast(Tensor())));
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  });
}

TEST_F(AlwaysAWork, ForAnInvalidTensorAndForThePeerThatWaitsOnIt) {
  Team(2, options_).Run([](Manager& manager, int replica) {
    ASSERT_TRUE(Require(manager.StartStep()));
    float value = 1;
    const absl::Status result =
        ResultOf(manager.Allreduce(Tensor(replica == 0 ? nullptr : &value, 1)));
    EXPECT_EQ(result.code(), replica == 0 ? StatusCode::kInvalidArgument : StatusCode::kAborted);
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    EXPECT_THAT(manager.last_error(), HasSubstr("null"));
  });
}

TEST_F(AlwaysAWork, BetweenSteps) {
  Team(2, options_).Run([](Manager& manager, int replica) {
    for (int step = 0; step < 2; ++step) {
      ASSERT_TRUE(Require(manager.StartStep()));
      ASSERT_TRUE(Require(manager.ShouldCommit()));
      float loss = replica == 0 ? 1 : 4;
      EXPECT_OK(ResultOf(manager.Allreduce(Tensor(&loss, 1), ReduceOp::kAverage)));
      EXPECT_EQ(loss, 2.5);
    }
  });
}

TEST_F(AlwaysAWork, BetweenStepsWhenThePeerHasGone) {
  Team(2, options_).Run([](Manager& manager, int replica) {
    ASSERT_TRUE(Require(manager.StartStep()));
    ASSERT_TRUE(Require(manager.ShouldCommit()));
    if (replica == 1) return manager.Close();
    EXPECT_THAT(ResultsOfEveryKind(manager.process_group()), Each(Not(absl::OkStatus())));
    EXPECT_EQ(manager.step(), 1);
  });
}

TEST_F(AlwaysAWork, BeforeTheFirstStep) {
  Team(2, options_).Run([](Manager& manager, int) {
    EXPECT_THAT(ResultsOfEveryKind(manager.process_group()),
                Each(Fails(StatusCode::kFailedPrecondition, "StartStep")));
    ASSERT_TRUE(Require(manager.StartStep()));
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  });
}

TEST_F(AlwaysAWork, AfterClose) {
  Team(1, options_).Run([](Manager& manager, int) {
    ASSERT_TRUE(Require(manager.StartStep()));
    manager.Close();
    for (ProcessGroup* group : {&manager.process_group(), &manager.replica_group()}) {
      EXPECT_THAT(ResultsOfEveryKind(*group), Each(Fails(StatusCode::kCancelled, "")));
    }
  });
}

TEST_F(AlwaysAWork, ThatOutlivesItsManager) {
  float value = 1;
  Work work;
  {
    Team team(2, options_);
    team.Run([](Manager& manager, int) { ASSERT_TRUE(Require(manager.StartStep())); });
    work = team.at(0).Allreduce(Tensor(&value, 1));
    EXPECT_FALSE(work.WaitFor(absl::Milliseconds(20)).has_value());
  }
  EXPECT_FALSE(ResultOf(work).ok());
}

TEST(ARefusal, LogsThatThereWereEnoughReplicasAndTheFirstError) {
  const LogCapture log;
  LocalLighthouse lighthouse;
  Team(2, Patient(lighthouse.address())).Run([](Manager& manager, int replica) {
    ASSERT_TRUE(Require(manager.StartStep()));
    if (replica == 1) {
      manager.ReportError("the loss is not finite");
      manager.ReportError("and then the disk filled up");
    }
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    EXPECT_THAT(manager.last_error(), HasSubstr("the loss is not finite"));
  });
  EXPECT_THAT(log.Lines("not committed"),
              AllOf(SizeIs(2), Each(AllOf(HasSubstr("enough replicas"), HasSubstr("not finite"),
                                          Not(HasSubstr("disk"))))));
}

}  // namespace
}  // namespace lightship::test
