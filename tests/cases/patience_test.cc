// Replicas that keep failing, and one that waits for a long time.

#include <csignal>
#include <thread>

#include "tests/cases/case.h"
#include "tests/support/full_length.h"
#include "tests/support/tcp_proxy.h"

namespace lightship::test {
namespace {

TEST(BadReplica, OneThatCrashesFiveTimesCostsFiveAbortsAndThenTrains) {
  constexpr int kCrashes = 5;
  LocalLighthouse lighthouse;
  // max_retries is below the number of crashes, which must not count towards it.
  Job job(Job::kProcesses, Patient(lighthouse.address(), {.max_retries = 3}));
  StartAll(job, {"a", "b"});
  for (int crash = 0; crash < kCrashes; ++crash) {
    job.Start({"c"}, {{Point::kStarted, Action::kKill}});
    EXPECT_EQ(job.Wait("c"), -SIGKILL);
    job.AwaitCommit({"a", "b"});
  }
  job.Start({"c"});
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(job.events("a", Kind::kAborted), SizeIs(kCrashes));
}

TEST(BadReplica, OneThatNeverStopsVetoingIsHeldBackForLongerEachTimeWhileTheRestFinish) {
  LocalLighthouse lighthouse;
  Job job(Job::kProcesses, Patient(lighthouse.address()));
  StartAll(job, {"a", "b"});
  std::vector<Cue> always;
  for (int step = 0; step < 100; ++step) {
    always.insert(always.end(), {{Point::kStarted, Action::kVeto}, {Point::kBeforeStart}});
  }
  job.Start({"c"}, always);
  lighthouse.AwaitEvent(LighthouseKind::kHeldBack, "for 1 s");
  job.AwaitCommit({"a", "b"});
  lighthouse.AwaitEvent(LighthouseKind::kHeldBack, "for 2 s");
  job.Finish({"a", "b"});
  EXPECT_THAT(job.events("c", Kind::kCommitted), IsEmpty());
  EXPECT_THAT(lighthouse.events(LighthouseKind::kHeldBack),
              Each(Field(&protocol::Event::replica, "c")));
}

// Every limit of ours that could end the wait is below its length. gRPC's own, on idle connections
// and on pings, are passed only at full length; see also BadStreamTest.AStreamWithNoRankTimesOut.
TEST(WaitingForAQuorum, ForTenMinutesTakesOneConnection) {
  const ReservedPort port;
  const LocalLighthouse lighthouse(
      {.listen = {port.address()}, .limits = {.idle_timeout = std::chrono::seconds(2)}});
  TcpProxy way(port.port());
  const absl::Duration low = absl::Seconds(3);
  Job job(Job::kProcesses, Patient(way.address(), {.min_replicas = 2,
                                                   .heartbeat_timeout = low,
                                                   .straggler_timeout = low,
                                                   .restart_grace = low,
                                                   .lighthouse_timeout = low}));
  job.Start({"a"});
  lighthouse.AwaitRole("a", Role::kWaiting);
  std::this_thread::sleep_for(Lasting(std::chrono::minutes(10), std::chrono::seconds(5)));
  EXPECT_THAT(way.passed(TcpProxy::Direction::kToTarget), SizeIs(1));
  EXPECT_THAT(lighthouse.events(LighthouseKind::kLost), IsEmpty());
  job.Start({"b"});
  job.Finish({"a", "b"});
}

}  // namespace
}  // namespace lightship::test
