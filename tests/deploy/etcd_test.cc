// Lighthouses, a sidecar and trainers as processes, on etcd alone.
#include "tests/support/etcd.h"

#include <gtest/gtest.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/formats.h"
#include "tests/deploy/handover.h"
#include "tests/support/lighthouses.h"
#include "tests/support/team.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

std::string AwaitAddress(const ChildProcess& server) {
  const std::string prefix = "listening on ";
  return server.AwaitLine(prefix).substr(prefix.size());
}

class EtcdDeploymentTest : public testing::Test {
 protected:
  void SetUp() override {
    if (NeedPrograms({"etcd"})) etcd_.emplace();
  }

  ChildProcess Lighthouse(const std::string& keep_finished = "7d") const {
    std::vector<std::string> command = LighthouseCommand("127.0.0.1:0", etcd_->uri());
    command.push_back("--keep-finished=" + keep_finished);
    return ChildProcess({.command = command});
  }

  std::optional<Etcd> etcd_;
};

TEST_F(EtcdDeploymentTest, TrainingOutlivesItsLeaders) {
  ChildProcess first = Lighthouse();
  first.AwaitLine("leading");
  ChildProcess second = Lighthouse();
  const ReservedPort third_port;
  const std::string lighthouses =
      absl::StrCat(AwaitAddress(second), ",", AwaitAddress(first), ",", third_port.address());
  const ChildProcess sidecar({.command = {LIGHTSHIP_BINARY, "sidecar", "--listen", "127.0.0.1:0",
                                          "--lighthouse", lighthouses}});
  const Names members = {"a", "b", "c"};
  Job job(Job::kProcesses, Patient(AwaitAddress(sidecar), {.min_replicas = 3}));
  job.Start(members);

  ExpectHandover(job, members, first, SIGKILL, /*lease=*/std::chrono::seconds(2));
  const ChildProcess third({.command = LighthouseCommand(third_port.address(), etcd_->uri())});
  third.AwaitLine("standing by");
  ExpectHandover(job, members, second, SIGTERM, /*lease=*/std::chrono::seconds(2));
  job.Finish(members);
}

TEST_F(EtcdDeploymentTest, OnlyAFinishedJobsRecordExpires) {
  {
    const ChildProcess lighthouse = Lighthouse();
    Job done(Job::kProcesses, Patient(AwaitAddress(lighthouse), {.job = "done"}));
    Job interrupted(Job::kProcesses, Patient(AwaitAddress(lighthouse), {.job = "also-started"}));
    done.Start({"a"});
    interrupted.Start({"a"});
    interrupted.AwaitCommit({"a"});
    done.Finish({"a"});
  }
  const ChildProcess successor = Lighthouse(/*keep_finished=*/"0");
  successor.AwaitLine("removed etcd key /lightship/job-done");
  EXPECT_EQ(Require(Require(server::OpenStore(etcd_->uri()))->List("job-")),
            std::vector{protocol::JobKey({.job = "also-started"})});
}

}  // namespace
}  // namespace lightship::test
