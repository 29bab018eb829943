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
  Job& Train(const std::string& address, Options options, const Names& replicas) {
    job_.emplace(Job::kProcesses, Patient(address, std::move(options)),
                 Script{.step_time = std::chrono::milliseconds(20)});
    cluster_->Place(*job_);
    StartAll(*job_, replicas);
    return *job_;
  }

  ChildProcess& process(const std::string& host) { return cluster_->service(host).process(); }

  std::optional<Job> job_;
};

TEST_F(Hosts, OfTwoReplicasThatCannotReachEachOtherOneIsHeldBackUntilTheyCan) {
  // The first abort is for a collective that stands still, and the rest for connections that time
  // out.
  Job& job = Train(Cluster::kSidecar,
                   {.heartbeat_timeout = absl::Seconds(1), .straggler_timeout = absl::Seconds(3)},
                   {"a", "b"});
  cluster_->network().Cut(BothWays("n1", "n2"));
  const std::string held_back = process("lh1").AwaitLine("is held back");
  const std::string stays = held_back.find("a was blamed") == std::string::npos ? "a" : "b";
  job.AwaitCommit({stays});
  EXPECT_THAT(
      job.events(stays, Kind::kAborted),
      ::testing::Contains(Field(&Event::text, HasSubstr("can reach each other's data ports"))));
  cluster_->network().Mend(BothWays("n1", "n2"));
  job.Finish({"a", "b"});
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
