// State reaches joiners whole, however many come and however slowly it travels.

#include <random>
#include <thread>

#include "tests/cases/case.h"
#include "tests/support/proxied_ports.h"

namespace lightship::test {
namespace {

using Direction = TcpProxy::Direction;

constexpr size_t kStateBytes = 2 << 20;
const Script kLargeState = {.counters = kStateBytes / sizeof(int64_t)};

using Healing = InBothHealModes;
INSTANTIATE_IN_BOTH_HEAL_MODES(Healing);

TEST_P(Healing, SixJoinAtOnce) {
  Job job(Job::kThreads, With({}), kLargeState);
  StartAll(job, {"a", "b"});
  const int64_t step = job.Hold({"a", "b"});
  const Names joiners = {"c", "d", "e", "f", "g", "h"};
  job.Start(joiners);
  for (const std::string& name : joiners) lighthouse_.AwaitRole(name, Role::kWaiting);
  // A commit lets in only those whose links have been tested by then.
  Await("every joiner's link test", [&] {
    return std::ranges::none_of(lighthouse_.status().replicas, &protocol::ReplicaStatus::untested);
  });
  job.Resume({"a", "b"});

  const bool blocking = GetParam() == HealMode::kBlocking;
  const int64_t joined_at = job.AwaitEvent("c", Kind::kCommitted).step;
  EXPECT_GT(joined_at, step);
  for (const std::string& name : joiners) {
    const Event first = job.AwaitEvent(name, Kind::kCommitted);
    EXPECT_EQ(first.step, joined_at);
    EXPECT_EQ(first.contributing, blocking);
    EXPECT_EQ(first.participants, blocking ? 8 : 2);
  }
  job.Finish({"a", "b", "c", "d", "e", "f", "g", "h"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_P(Healing, AHealThatOutlastsHundredsOfStepsAndTheStragglerTimeoutSucceeds) {
  constexpr std::chrono::seconds kHealTime{4};
  constexpr absl::Duration kStragglerTimeout = absl::Seconds(3);
  ProxiedPorts proxied_ports(lighthouse_.address());
  Job job(Job::kThreads, With({.straggler_timeout = kStragglerTimeout}), kLargeState);
  job.options.address = proxied_ports.address();
  StartAll(job, {"a"});
  constexpr int kConnections = 5;  // The limit is for each.
  proxied_ports.proxy("a").Throttle(Direction::kFromTarget,
                                    kStateBytes / kConnections / kHealTime.count());

  job.Start({"b"});
  const Event healed = job.AwaitEvent("b", Kind::kBegan);
  EXPECT_GE(healed.time - job.AwaitEvent("b", Kind::kConnected).time, kHealTime * 0.99);
  job.Finish({"a", "b"});
  EXPECT_THAT(lighthouse_.events(LighthouseKind::kAborted), IsEmpty());
}

TEST_P(Healing, AHealWhoseLinkIsCutInstallsNothingAndIsTriedAgain) {
  ProxiedPorts proxied_ports(lighthouse_.address());
  Job job(Job::kThreads, With({.max_retries = 1000}), kLargeState);
  job.options.address = proxied_ports.address();
  StartAll(job, {"a"});
  proxied_ports.proxy("a").CutAfter(Direction::kFromTarget, kStateBytes / 200);
  job.Start({"b"});
  lighthouse_.AwaitEvent(LighthouseKind::kAborted, "link");
  job.AwaitCommit({"a"});
  EXPECT_THAT(job.events("b", Kind::kCommitted), IsEmpty());
  proxied_ports.proxy("a").Restore();
  job.Finish({"a", "b"});
}

TEST_P(Healing, JoinsAtRandomTimesEachGetTheStateOfOneStep) {
  // The audit would mend a torn state, and so hide it.
  Job job(Job::kThreads, With({.audit_every = 0}), kLargeState);
  job.script.step_time = {};
  StartAll(job, {"a", "b"});
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  for (int join = 0; join < 25; ++join) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 5000));
    const std::string name = "joiner-" + std::to_string(join);
    job.Start({name});
    const Event first = job.AwaitEvent(name, Kind::kBegan);
    EXPECT_GT(first.step, 0);
    EXPECT_EQ(first.counter, first.step);
    job.Kill(name);
  }
  job.Finish({"a", "b"});
}

TEST_P(Healing, EachRankOfAReplicaGetsItsOwnShard) {
  Job job(Job::kThreads, With({.ranks_per_replica = 3}));
  StartAll(job, {"a"});
  job.Start({"b", "c"});
  job.AwaitCommit({"a", "b", "c"});
  job.Kill("a");
  job.Finish({"b", "c"});
}

}  // namespace
}  // namespace lightship::test
