// Each limit, set low, fires no sooner than it should and names itself. For heartbeat_timeout,
// which takes a frozen process, see signals_test.cc.

#include <array>
#include <optional>
#include <thread>

#include "tests/cases/case.h"
#include "tests/support/log_capture.h"
#include "tests/support/loopback.h"
#include "tests/support/status_matchers.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using ::testing::Contains;

// Short, yet longer than a loaded machine keeps a thread waiting.
constexpr std::chrono::seconds kLow{2};

class StragglerTimeout : public ::testing::TestWithParam<Point> {};
constexpr std::array kHangs = {"BetweenSteps", "BeforeItsAllreduce", "BeforeItsVote"};
INSTANTIATE_TEST_SUITE_P(, StragglerTimeout,
                         ::testing::Values(Point::kBeforeStart, Point::kStarted,
                                           Point::kBeforeVote),
                         [](const auto& point) { return kHangs.at(point.index); });

TEST_P(StragglerTimeout, DropsATrainerThatHangsWithHealthyHeartbeats) {
  LocalLighthouse lighthouse;
  Job job(Job::kThreads,
          Patient(lighthouse.address(), {.straggler_timeout = absl::FromChrono(kLow)}));
  StartAll(job, {"a", "b", "c"});
  const Time before = Clock::now();
  job.Give("c", {GetParam(), Action::kPause});
  job.AwaitCue("c");
  EXPECT_GE(job.AwaitCommit({"a", "b"}).time - before, kLow * 0.9);
  EXPECT_THAT(job.events("a", Kind::kAborted),
              Contains(Field(&Event::text, HasSubstr("straggler_timeout"))));
  job.Resume({"c"});
  job.Finish({"a", "b", "c"});
}

TEST(Timeouts, AnExtendedDeadlineOutlastsTheStragglerTimeout) {
  LocalLighthouse lighthouse;
  Job job(Job::kThreads, Patient(lighthouse.address(),
                                 {.min_replicas = 2, .straggler_timeout = absl::FromChrono(kLow)}));
  job.Start({"a"});
  job.Start({"b"}, {{Point::kBeforeStart, Action::kExtendDeadline},
                    {Point::kBeforeStart, Action::kPause, 3}});
  job.AwaitCue("b");
  job.AwaitCue("b");
  std::this_thread::sleep_for(kLow * 1.5);  // The long evaluation.
  job.Resume({"b"});
  job.Finish({"a", "b"});
  EXPECT_THAT(lighthouse.events(LighthouseKind::kAborted), IsEmpty());
}

TEST(Timeouts, RestartGraceDelaysANewLineage) {
  const LogCapture log;
  LocalLighthouse lighthouse;
  Job job(Job::kThreads, Patient(lighthouse.address(), {.restart_grace = absl::FromChrono(kLow)}));
  job.allowances.rollbacks = 1;
  StartAll(job, {"a"});
  job.Hold({"a"});
  job.Start({"b"});
  lighthouse.AwaitRole("b", Role::kWaiting);
  const Time before = Clock::now();
  job.Kill("a");

  const Event first = job.AwaitEvent("b", Kind::kBegan);
  EXPECT_EQ(first.step, 0);
  EXPECT_GE(first.time - before, kLow * 0.9);
  log.AwaitLine("restart_grace");
  EXPECT_THAT(lighthouse.events(LighthouseKind::kRolledBack), SizeIs(1));
  job.Finish({"b"});
}

TEST(Timeouts, LighthouseTimeoutEndsAWaitToConnect) {
  const ReservedPort nobody;
  const Time before = Clock::now();
  const auto manager =
      Manager::Connect({.address = nobody.address(), .lighthouse_timeout = absl::FromChrono(kLow)});
  EXPECT_GE(Clock::now() - before, kLow * 0.9);
  EXPECT_THAT(manager, Fails(StatusCode::kDeadlineExceeded, "lighthouse_timeout"));
  EXPECT_THAT(manager, Fails(StatusCode::kDeadlineExceeded, nobody.address()));
}

TEST(Timeouts, LighthouseTimeoutEndsAWaitForAVerdictWithAnErrorAndNoGuess) {
  const ReservedPort port;
  std::optional<LocalLighthouse> lighthouse(server::LighthouseOptions{.listen = {port.address()}});
  Team team(2, Patient(port.address(), {.lighthouse_timeout = absl::FromChrono(kLow)}));
  team.Run([](Manager& manager, int) { ASSERT_TRUE(Require(manager.StartStep())); });
  lighthouse.reset();
  team.Run([](Manager& manager, int) {
    EXPECT_THAT(manager.ShouldCommit(), Fails(StatusCode::kDeadlineExceeded, "lighthouse_timeout"));
    EXPECT_THAT(manager.StartStep(), Fails(StatusCode::kDeadlineExceeded, "lighthouse_timeout"));
    EXPECT_EQ(manager.step(), 0);
  });
}

TEST(Timeouts, MaxRetriesFailsEveryRankWithTheCause) {
  LocalLighthouse lighthouse;
  Team(2, Patient(lighthouse.address(), {.max_retries = 2})).Run([](Manager& manager, int replica) {
    for (int attempt = 0; attempt < 2; ++attempt) {
      ASSERT_TRUE(Require(manager.StartStep()));
      if (replica == 0) manager.ReportError("the loss is not finite");
      ASSERT_FALSE(Require(manager.ShouldCommit()));
    }
    EXPECT_THAT(manager.StartStep(), AllOf(Fails(StatusCode::kAborted, "max_retries"),
                                           Fails(StatusCode::kAborted, "the loss is not finite")));
  });
}

}  // namespace
}  // namespace lightship::test
