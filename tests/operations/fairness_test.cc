// A client that floods a server, and a reader that neglects its log, hold up no job.

#include <atomic>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "server/sidecar/server.h"
#include "tests/server/server_fixture.h"
#include "tests/support/job.h"
#include "tests/support/lighthouses.h"
#include "tests/support/team.h"

namespace lightship::test {
namespace {

using Batch = std::vector<v1::RankMessage>;

// A Hello that the lighthouse refuses, and records an event for.
v1::RankMessage BadHello(uint64_t channel) { return Hello(channel, std::string(200, 'x')); }

using Turns = server::ServerFixture;

TEST_F(Turns, OtherJobsCommitInTheMiddleOfOneHugeRequest) {
  options_.log_events = false;
  Start();
  RawClient bystander(address());
  bystander.FormJob("bystander", 1);
  RawClient flooder(address());
  flooder.FormJob("flooder", 1);
  v1::SessionRequest request;
  *request.add_messages() = BadHello(2);
  for (int i = 0; i < 500'000; ++i) {
    v1::RankMessage& message = *request.add_messages();
    message.set_channel(1);
    message.mutable_report();
  }
  *request.add_messages() = BadHello(3);

  Await("a commit between the request's first and last message", [&] {
    const size_t before = Heard(Kind::kRefused).size();
    const auto sent = std::async(std::launch::async, [&] { flooder.Send(request); });
    AwaitEvents(Kind::kRefused, before + 1);
    bystander.CommitRound();
    const bool between = Heard(Kind::kRefused).size() == before + 1;
    AwaitEvents(Kind::kRefused, before + 2);
    return between;
  });
}

// What one request of a flood holds. `serial` is new for each, and no less than 1.
struct Flood {
  const char* name;
  Batch (*batch)(uint64_t serial);
};

Batch Heartbeats(uint64_t) { return Batch(20'000, Heartbeat(1)); }

Batch NewRuns(uint64_t serial) {
  Batch batch;
  for (uint64_t channel = serial * 1000; channel < (serial + 1) * 1000; ++channel) {
    batch.push_back(Hello(channel, "flooder"));
    batch.back().mutable_hello()->set_run_id(absl::StrCat(channel));
    batch.push_back(Hangup(channel));
  }
  return batch;
}

Batch LaterTerms(uint64_t serial) {
  Batch batch = {Hello(serial + 1, "flooder"), Hangup(serial + 1)};
  batch[0].mutable_hello()->set_term(2 * serial);
  return batch;
}

Batch HugeReports(uint64_t) {
  Batch batch = {Heartbeat(1)};
  v1::Join& join = *batch[0].mutable_report()->mutable_join();
  while (join.held_size() < 100'000) join.add_held(uint64_t{1} << 60);
  return batch;
}

// The bool parameter says whether the job and the flood share a sidecar.
class Floods : public testing::TestWithParam<std::tuple<Flood, bool>> {};
INSTANTIATE_TEST_SUITE_P(, Floods,
                         testing::Combine(testing::Values(Flood{"Heartbeats", Heartbeats},
                                                          Flood{"NewRuns", NewRuns},
                                                          Flood{"LaterTerms", LaterTerms},
                                                          Flood{"HugeReports", HugeReports}),
                                          testing::Bool()),
                         [](const auto& test) {
                           return absl::StrCat(std::get<0>(test.param).name,
                                               std::get<1>(test.param) ? "AtASidecar" : "");
                         });

TEST_P(Floods, CostAnotherJobNoRankAndNoStep) {
  const auto [flood, shared_sidecar] = GetParam();
  const LocalLighthouse lighthouse({.log_events = false});
  const auto sidecar = Require(server::SidecarServer::Start({.lighthouse = lighthouse.address()}));
  const std::string address = shared_sidecar ? sidecar->address() : lighthouse.address();
  Job job(Job::kThreads,
          Patient(address, {.min_replicas = 2, .heartbeat_timeout = absl::Seconds(3)}));
  job.Start({"a", "b"});
  job.AwaitCommit({"a", "b"});

  std::atomic<bool> stop = false;
  std::atomic<uint64_t> sent = 0;
  // The flooding client reads nothing after its Welcome, so it is a slow reader too.
  const auto flooding = std::async(std::launch::async, [&, flood = flood] {
    RawClient client(address);
    client.Send({Hello(1, "flooder")});
    client.Await(v1::LighthouseMessage::kWelcome);
    while (!stop) client.Send(flood.batch(++sent));
  });
  const absl::Cleanup end = [&] { stop = true; };
  Await("the flood to swell", [&] { return sent >= 5; });
  for (int commits = 0; commits < 30; ++commits) job.AwaitCommit({"a", "b"});
  job.Start({"c"});
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(lighthouse.events(LocalLighthouse::Kind::kLost),
              testing::Each(testing::Field(&protocol::Event::replica, testing::StartsWith("r"))));
  // After a new term, letting c in costs one abort.
  const size_t terms = lighthouse.events(LocalLighthouse::Kind::kLeading).size();
  EXPECT_LE(job.events("a", Event::Kind::kAborted).size(), terms - 1);
}

TEST(BlockedLog, HoldsUpNoCommitAndSaysWhatWasDropped) {
  const ReservedPort port;
  std::promise<void> unblock;
  ChildProcess lighthouse(
      {.command = LighthouseCommand(port.address(), "memory:"),
       .consume = [wait = unblock.get_future().share()](const std::string& line) {
         wait.wait();
         return line.find("job flooder") != std::string::npos;
       }});
  absl::Cleanup read_on = [&] { unblock.set_value(); };
  Job job(Job::kThreads, Patient(port.address()));
  job.Start({"a"});
  job.AwaitCommit({"a"});

  // A line for each replica that joins: twice what the socket and the lighthouse's queue hold.
  for (int round = 0; round < 16; ++round) {
    RawClient(port.address()).FormJob(absl::StrCat("flooder", round, std::string(90, 'x')), 1000);
  }
  job.Start({"b"});
  job.Finish({"a", "b"});
  std::move(read_on).Invoke();
  lighthouse.AwaitLine("lines were dropped here");
}

}  // namespace
}  // namespace lightship::test
