// Single faults that can be tested only with separate hosts.

#include <csignal>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/cases/case.h"
#include "tests/chaos/cluster.h"
#include "tests/support/full_length.h"

namespace lightship::test {
namespace {

class Hosts : public ClusterTest {
 protected:
  Job& Train(const std::string& address, Options options, const Names& replicas,
             size_t shard_size = 8) {
    job_.emplace(Job::kProcesses, Patient(address, std::move(options)),
                 Script{.shard_size = shard_size, .step_time = std::chrono::milliseconds(20)});
    cluster_->Place(*job_);
    StartAll(*job_, replicas);
    return *job_;
  }

  ChildProcess& process(const std::string& host) { return cluster_->service(host).process(); }

  Network& network() { return cluster_->network(); }

  const Options short_timeouts_ = {.heartbeat_timeout = absl::Seconds(1),
                                   .straggler_timeout = absl::Seconds(3)};
  std::optional<Job> job_;
};

TEST_F(Hosts, ARollingHealOverASlowLinkOutlivesItsJoinerADonorAndTheLighthouse) {
  job_.emplace(Job::kProcesses, Patient(Cluster::kSidecar, {.heal = HealMode::kRolling}),
               Script{.counters = 256 << 10, .step_time = std::chrono::milliseconds(40)});
  Job& job = *job_;
  job.allowances.failover = true;
  cluster_->Place(job);
  StartAll(job, {"a", "b"});
  network().LimitRate("n3", 4000);
  const auto await_rolling = [&] {
    const size_t before = job.events("c", Event::Kind::kCommitted).size();
    Await("c to follow",
          [&] { return job.events("c", Event::Kind::kCommitted).size() > before + 3; });
    EXPECT_TRUE(job.events("c", Event::Kind::kCommitted).back().partial);
  };
  job.Start({"c"});
  await_rolling();
  job.Kill("c");
  job.Start({"c"});
  await_rolling();
  job.Kill("a");
  await_rolling();
  process("lh1").Signal(SIGKILL);
  process("lh2").AwaitLine("leading");
  await_rolling();
  network().LimitRate("n3", 0);
  job.AwaitCommit({"b", "c"});
  job.Finish({"b", "c"});
}

TEST_F(Hosts, OfTwoReplicasThatCannotReachEachOtherOneIsHeldBackUntilTheyCan) {
  Job& job = Train(Cluster::kSidecar, short_timeouts_, {"a", "b"});
  network().Cut(BothWays("n1", "n2"));
  const std::string held_back = process("lh1").AwaitLine("is held back");
  EXPECT_THAT(held_back, HasSubstr("can reach each other's data ports"));
  job.AwaitCommit({held_back.find("a cannot") == std::string::npos ? "a" : "b"});
  network().Mend(BothWays("n1", "n2"));
  job.Finish({"a", "b"});
}

TEST_F(Hosts, AnOutageOfTheNetworkBetweenAllReplicasIsWaitedOutAndNobodyIsHealed) {
  Job& job = Train(Cluster::kSidecar, {.heartbeat_timeout = absl::Seconds(1)}, {"a", "b", "c"});
  const size_t before = process("lh1").output().size();
  network().Cut(AllWays(Cluster::kNodes, Cluster::kNodes), Network::kRefuse);
  // Ten aborts are all that the first release allowed.
  job.patience = std::chrono::minutes(2);
  Await(
      "a dozen aborts", [&] { return job.events("a", Kind::kAborted).size() >= 12; }, job.patience);
  network().Mend(AllWays(Cluster::kNodes, Cluster::kNodes), Network::kRefuse);
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(process("lh1").output().substr(before), ::testing::Not(HasSubstr("healing")));
}

TEST_F(Hosts, AReplicaThatLosesLargePacketsIsFoundAndLeftOutUntilItIsMended) {
  Job& job = Train(Cluster::kSidecar, short_timeouts_, {"a", "b", "c"}, 1 << 14);
  const std::vector<Network::Direction> to_a = {{"n2", "n1"}, {"n3", "n1"}};
  network().Cut(to_a, Network::kDropLarge);
  EXPECT_THAT(process("lh1").AwaitLine("is held back"),
              AllOf(HasSubstr("a cannot exchange data with"), HasSubstr("check the MTU")));
  const int64_t epoch = job.AwaitCommit({"b", "c"}).epoch;
  process("lh1").AwaitLine("is held back");
  EXPECT_EQ(job.AwaitCommit({"b", "c"}).epoch, epoch);
  network().Mend(to_a, Network::kDropLarge);
  job.Finish({"a", "b", "c"});
}

TEST_F(Hosts, AJoinerBehindAFirewallCostsTheOthersNoStep) {
  Job& job = Train(Cluster::kSidecar, short_timeouts_, {"a", "b"});
  const int64_t epoch = job.AwaitCommit({"a", "b"}).epoch;
  network().Cut(AllWays({"n3"}, Cluster::kNodes));
  job.Start({"c"});
  process("lh1").AwaitLine("c cannot exchange data with");
  process("lh1").AwaitLine("c cannot exchange data with");
  EXPECT_EQ(job.AwaitCommit({"a", "b"}).epoch, epoch);
  network().Mend(AllWays({"n3"}, Cluster::kNodes));
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_F(Hosts, AnAllreduceThatOutlastsStragglerTimeoutCommitsWhileItsBytesMove) {
  // 2 MiB must reach b, which takes over 5 s.
  Job& job = Train(Cluster::kSidecar, short_timeouts_, {"a", "b"}, 1 << 18);
  network().LimitRate("n2", 3000);
  const Time limited = Clock::now();
  EXPECT_GT(job.AwaitCommit({"a", "b"}).time - limited, std::chrono::seconds(3));
  network().LimitRate("n2", 0);
  job.Finish({"a", "b"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_F(Hosts, AfterTheLighthousesWereOutOfReachAllGoOnTogetherAndNoStateMoves) {
  Job& job = Train(Cluster::kSidecar, {.heartbeat_timeout = absl::Seconds(2)}, {"a", "b", "c"});
  const size_t before = process("lh1").output().size();
  for (const std::string& node : Cluster::kNodes)
    network().Cut(AllWays({node}, Cluster::kLighthouses));
  for (int replica = 0; replica < 3; ++replica) process("lh1").AwaitLine("was silent for");
  network().Mend(AllWays({"n1"}, Cluster::kLighthouses));
  job.trainer("a").process().AwaitLine("since most replicas were cut off at once");
  for (const char* node : {"n2", "n3"}) network().Mend(AllWays({node}, Cluster::kLighthouses));
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(process("lh1").output().substr(before), ::testing::Not(HasSubstr("healing")));
}

// The outage outlasts the lease, the timeouts of store calls, and the ranks' lighthouse_timeout.
TEST_F(Hosts, WhileTheStoreIsDownForAMinuteStepsCommitAndJoinsWait) {
  Job& job = Train(Cluster::kSidecar, {.lighthouse_timeout = absl::Seconds(5)}, {"a", "b"});
  const Event before = job.AwaitCommit({"a", "b"});
  process("store").Signal(SIGSTOP);
  process("lh1").AwaitLine("cannot use \"leader\"");
  job.Start({"c"});
  std::this_thread::sleep_for(Lasting(std::chrono::minutes(1), std::chrono::seconds(4)));
  EXPECT_EQ(job.AwaitCommit({"a", "b"}).epoch, before.epoch);

  job.Kill("b");
  job.trainer("a").process().AwaitLine("waiting for the store");
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
  process("store").Signal(SIGCONT);
  job.Finish({"a", "c"});
}

TEST_F(Hosts, RanksAndSidecarsLeaveALeaderThatIsCutFromTheStoreForItsSuccessor) {
  Job& job = Train(Cluster::kSidecar, {}, {"a"});
  job.options.address = cluster_->lighthouses();
  job.Start({"b"});
  job.AwaitCommit({"a", "b"});
  cluster_->network().Cut(BothWays("lh1", "store"));
  process("lh2").AwaitLine("leading");
  // Only a leader that can store an epoch can let it in.
  job.Start({"c"});
  job.Finish({"a", "b", "c"});
}

TEST_F(Hosts, ARankOpensItsDataPortToOtherHostsWithOrWithoutItsSidecar) {
  Job& job = Train(absl::StrCat(Cluster::kSidecar, ",", cluster_->lighthouses()), {}, {"a", "b"});
  process("n3").Signal(SIGKILL);
  process("n3").Wait();
  job.Start({"c"});
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

}  // namespace
}  // namespace lightship::test
