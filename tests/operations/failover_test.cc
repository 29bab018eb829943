// How ranks and sidecars get past silent addresses, and how a lighthouse stops.

#include <gmock/gmock.h>

#include <csignal>
#include <deque>
#include <iostream>
#include <random>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/formats.h"
#include "server/sidecar/server.h"
#include "tests/support/full_length.h"
#include "tests/support/job.h"
#include "tests/support/lighthouses.h"
#include "tests/support/tcp_proxy.h"
#include "tests/support/team.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using std::chrono::seconds;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Kind = Event::Kind;

constexpr int kExitWhenDrained = 75;

class Lighthouses : public ::testing::Test {
 protected:
  struct Seat {
    ReservedPort port;
    std::optional<ChildProcess> process;
  };

  // Starts a lighthouse, on the store that they all share, and waits until it has found its role.
  Seat& Start(const Names& flags = {}) { return StartIn(seats_.emplace_back(), flags); }

  Seat& StartIn(Seat& seat, const Names& flags) {
    Names command = LighthouseCommand(seat.port.address(), store_);
    command.insert(command.end(), flags.begin(), flags.end());
    seat.process.emplace(ChildProcess::Spec{.command = command, .label = "lighthouse"});
    seat.process->AwaitLine(&seat == &seats_.front() ? "leading" : "standing by");
    return seat;
  }

  // The job is in the middle of a step, and its ranks have been told to stop.
  void BeginToDrain(Job& job) {
    job.Start({"a", "b"});
    job.AwaitCommit({"a", "b"});
    job.Hold({"a", "b"});
    job.Signal("a", SIGTERM);
    job.Signal("b", SIGTERM);
  }

  void ExpectToDrain(Job& job) {
    job.Resume({"a", "b"});
    EXPECT_EQ(job.Wait("a"), kExitWhenDrained);
    EXPECT_EQ(job.Wait("b"), kExitWhenDrained);
  }

  const TempDir directory_;
  const std::string store_ = "file:" + directory_.path();
  std::deque<Seat> seats_;
};

// Leads each connection at random to one of two lighthouses, as a Kubernetes Service does.
class Service {
 public:
  std::string address() const { return proxy_.address(); }

  void SetEndpoints(uint16_t first, uint16_t second) {
    ports_[0] = first;
    ports_[1] = second;
  }

 private:
  std::array<std::atomic<uint16_t>, 2> ports_{};
  std::mt19937 random_{1};
  TcpProxy proxy_{[this] { return ports_[random_() % 2].load(); }};
};

struct Layout {
  const char* name;
  // Clients cannot go round the Service, because every lighthouse advertises it.
  bool only_the_service = false;
  // Half the ranks have a sidecar. The rest list one that is silent.
  bool sidecars = false;
  bool long_lease = false;
};

class BehindAService : public Lighthouses, public ::testing::WithParamInterface<Layout> {};

// With LIGHTSHIP_TEST_FULL_LENGTH there are 20 failovers, at the default heartbeat_timeout.
TEST_P(BehindAService, ALeaderThatFallsSilentCostsNoReplica) {
  const Layout& layout = GetParam();
  const auto failovers = Lasting(seconds(20), seconds(1)) / seconds(1);
  Service service;
  Names flags;
  if (layout.only_the_service) flags.push_back("--advertise=" + service.address());
  if (layout.long_lease) {
    flags.push_back(absl::StrCat("--lease=", Lasting(seconds(10), seconds(5)) / seconds(1)));
  }
  Seat* leader = &Start(flags);
  service.SetEndpoints(leader->port.port(), leader->port.port());
  ReservedPort silent;
  silent.Listen();
  const auto sidecar = Require(server::SidecarServer::Start({.lighthouse = service.address()}));

  const Names all = {"a", "b", "c", "d", "e", "f", "g", "h"};
  const auto timeout = absl::FromChrono(Lasting(seconds(2), seconds(3)));
  Job job(Job::kProcesses, Patient("", {.min_replicas = 8, .heartbeat_timeout = timeout}),
          {.step_time = std::chrono::milliseconds(50)});
  for (const std::string& name : all) {
    const std::string first = name < "e" ? sidecar->address() : silent.address();
    job.options.address = layout.sidecars ? first + "," + service.address() : service.address();
    job.Start({name});
  }
  const int64_t epoch = job.AwaitCommit(all).epoch;

  std::vector<Duration> pauses;
  while (std::ssize(pauses) < failovers) {
    Seat* standby = &Start(flags);
    service.SetEndpoints(leader->port.port(), standby->port.port());
    job.AwaitCommit(all);
    const Time frozen_at = Clock::now();
    leader->process->Signal(SIGSTOP);
    standby->process->AwaitLine("leading");
    const Event resumed = job.AwaitCommit(all);
    ASSERT_EQ(resumed.epoch, epoch) << "in failover " << pauses.size() + 1;
    pauses.push_back(resumed.time - frozen_at);
    std::exchange(leader, standby)->process.reset();
  }
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
  std::ranges::sort(pauses);
  std::cout << failovers << " failovers dropped nobody. Training paused for "
            << base::FormatDuration(pauses[pauses.size() / 2]) << " at the median, and "
            << base::FormatDuration(pauses.back()) << " at most\n";
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, BehindAService,
    ::testing::Values(Layout{.name = "Plain"},
                      Layout{.name = "OnlyTheService", .only_the_service = true},
                      Layout{
                          .name = "SidecarsAndALongLease", .sidecars = true, .long_lease = true}),
    [](const auto& layout) { return layout.param.name; });

TEST_F(Lighthouses, ClientsThatWereGivenOnlyTheLeaderLearnOfAStandbyThatComesLater) {
  Seat& leader = Start({"--lease=1s"});
  const auto sidecar = Require(server::SidecarServer::Start({.lighthouse = leader.port.address()}));
  Job job(Job::kThreads, Patient(leader.port.address()));
  job.Start({"a"});
  job.options.address = sidecar->address();
  job.Start({"b"});
  job.AwaitCommit({"a", "b"});

  const auto store = Require(server::OpenStore(store_));
  const auto listed = [&] { return Require(store->Read(protocol::kStandbysKey)); };
  Start({"--lease=1h"});
  // The leader empties the list once it has read it, and this standby is slow to fill it again.
  Await("the leader to read the list", [&] {
    const auto record = protocol::DecodeLeaderRecord(listed().value);
    return record.ok() && record->standbys().empty();
  });
  job.AwaitCommit({"a", "b"});
  leader.process.reset();
  job.Finish({"a", "b"});
}

TEST_F(Lighthouses, AQuickStandbyDoesNotKeepARankFromASlowLeader) {
  Seat& leader = seats_.emplace_back();
  TcpProxy far(leader.port.port());
  far.Throttle(TcpProxy::Direction::kToTarget, 600);
  StartIn(leader, {"--advertise=" + far.address()});
  Job job(Job::kThreads, Patient(Start().port.address()));
  job.Start({"a"});
  job.AwaitEvent("a", Kind::kConnected);
}

TEST_F(Lighthouses, WhenAllIsStoppedAtOnceTheLeaderStaysUntilTheRanksHaveDrained) {
  Seat& leader = Start({"--stop-grace=1h"});
  Seat& standby = Start({"--stop-grace=1h"});
  Job job(Job::kProcesses, Patient(leader.port.address()));
  BeginToDrain(job);
  standby.process->Signal(SIGTERM);
  EXPECT_EQ(standby.process->Wait(), 0);
  leader.process->Signal(SIGTERM);
  leader.process->AwaitLine("while ranks drain");
  ExpectToDrain(job);
  EXPECT_EQ(leader.process->Wait(), 0);
  EXPECT_THAT(leader.process->output(), HasSubstr("was drained"));
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_F(Lighthouses, AStandbyThatIsStoppedJustAfterTakingOverStaysInItsPlace) {
  Seat& leader = Start({"--stop-grace=1h"});
  Seat& standby = Start({"--stop-grace=1h"});
  Job job(Job::kProcesses, Patient(leader.port.address() + "," + standby.port.address()));
  BeginToDrain(job);
  leader.process->Signal(SIGTERM);
  standby.process->AwaitLine("leading");
  standby.process->Signal(SIGTERM);
  EXPECT_EQ(leader.process->Wait(), 0);
  standby.process->AwaitLine("while ranks drain");
  ExpectToDrain(job);
  EXPECT_EQ(standby.process->Wait(), 0);
  EXPECT_THAT(standby.process->output(), HasSubstr("was drained"));
}

TEST_F(Lighthouses, ASecondSignalEndsTheWaitForDrains) {
  Seat& leader = Start({"--stop-grace=1h"});
  Job job(Job::kProcesses, Patient(leader.port.address()));
  BeginToDrain(job);
  leader.process->Signal(SIGTERM);
  leader.process->AwaitLine("stopping on SIGTERM");
  leader.process->Signal(SIGINT);
  EXPECT_EQ(leader.process->Wait(), 0);
  EXPECT_THAT(leader.process->output(), HasSubstr("second signal"));
}

TEST_F(Lighthouses, TheWaitForDrainsIsBounded) {
  Seat& leader = Start({"--stop-grace=300ms"});
  Job job(Job::kProcesses, Patient(leader.port.address()));
  BeginToDrain(job);
  leader.process->Signal(SIGTERM);
  EXPECT_EQ(leader.process->Wait(), 0);
  EXPECT_THAT(leader.process->output(), HasSubstr("--stop-grace is over"));
}

TEST_F(Lighthouses, RanksThatAreNotDrainingDoNotHoldUpAStop) {
  Seat& leader = Start({"--stop-grace=1h"});
  Job job(Job::kThreads, Patient(leader.port.address()));
  job.Start({"a"});
  job.AwaitCommit({"a"});
  leader.process->Signal(SIGTERM);
  EXPECT_EQ(leader.process->Wait(), 0);
}

}  // namespace
}  // namespace lightship::test
