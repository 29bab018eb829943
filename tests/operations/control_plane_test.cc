// Sidecars, standbys and an operator's commands, all as real processes.

#include <gmock/gmock.h>

#include <csignal>
#include <list>

#include "absl/strings/str_split.h"
#include "lib/protocol/common/formats.h"
#include "tests/operations/authority.h"
#include "tests/support/job.h"
#include "tests/support/lighthouses.h"
#include "tests/support/team.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;
using Kind = Event::Kind;
using Words = std::vector<std::string>;

constexpr int kDrainedExit = 75;

class ControlPlane : public ::testing::Test {
 protected:
  struct Server {
    ChildProcess& process;
    std::string address;
  };

  ChildProcess& Spawn(Words words) {
    words.insert(words.begin(), LIGHTSHIP_BINARY);
    return processes_.emplace_back(ChildProcess::Spec{.command = words, .label = words[1]});
  }

  Server Serve(const Words& words) {
    const std::string marker = "listening on ";
    ChildProcess& process = Spawn(words);
    return {process, process.AwaitLine(marker).substr(marker.size())};
  }

  // Starts a lighthouse. All those of a test share one store.
  Server Lighthouse(Words more = {}) {
    more.insert(more.begin(), {"lighthouse", "--http=off", "--listen", "127.0.0.1:0", "--store",
                               "file:" + directory_ / "store"});
    return Serve(more);
  }

  // A node's sidecar always has the same address.
  Server Sidecar(const std::string& lighthouse, const std::string& node = "one") {
    return Serve({"sidecar", "--lighthouse", lighthouse, "--node", node, "--listen",
                  "unix:" + directory_ / node});
  }

  std::pair<int, std::string> Command(const Words& words) {
    ChildProcess& process = Spawn(words);
    const int code = process.Wait();
    return {code, process.output()};
  }

  static void StartBoth(Job& job) {
    job.Start({"a", "b"});
    job.AwaitCommit({"a", "b"});
  }

  TempDir directory_;
  std::list<ChildProcess> processes_;
};

TEST_F(ControlPlane, ASidecarCarriesSeveralJobsAndReportsADeathAtOnce) {
  const Server sidecar = Sidecar(Lighthouse().address);
  // The heartbeat timeout is so long that only the sidecar's report can reveal the death.
  const Options patient = Patient(sidecar.address, {.heartbeat_timeout = absl::Hours(1)});
  Options sharded = patient;
  sharded.ranks_per_replica = 2;
  Job first(Job::kProcesses, sharded);
  Job second(Job::kThreads, patient);
  second.options.job = "second";
  StartBoth(first);
  StartBoth(second);
  first.Kill("b");
  first.AwaitCommit({"a"});
  first.Finish({"a"});
  second.Finish({"a", "b"});
  EXPECT_THAT(second.events(Kind::kAborted), IsEmpty());
}

TEST_F(ControlPlane, RestartingASidecarDropsNobody) {
  const Server lighthouse = Lighthouse();
  ChildProcess* sidecar = &Sidecar(lighthouse.address).process;
  Job job(Job::kThreads, Patient("unix:" + directory_ / "one"));
  StartBoth(job);
  for (const int signal : {SIGKILL, SIGTERM}) {
    sidecar->Signal(signal);
    sidecar->Wait();
    sidecar = &Sidecar(lighthouse.address).process;
    job.AwaitCommit({"a", "b"});
  }
  job.Finish({"a", "b"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_F(ControlPlane, RanksGoAroundASidecarThatStaysAway) {
  const Server lighthouse = Lighthouse();
  const Server sidecar = Sidecar(lighthouse.address);
  Job job(Job::kThreads, Patient(sidecar.address + "," + lighthouse.address));
  StartBoth(job);
  sidecar.process.Signal(SIGKILL);
  sidecar.process.Wait();
  job.AwaitCommit({"a", "b"});
  job.Finish({"a", "b"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_F(ControlPlane, ASidecarFollowsTheLeaderThroughAFreezeAKillAndAHandover) {
  const std::vector<Server> all = {Lighthouse(), Lighthouse()};
  const Server& first = all[0];
  const Server& second = all[1];
  second.process.AwaitLine("standing by");
  // The standby is listed first, so it has to redirect the sidecar to the leader.
  const Server sidecar = Sidecar(second.address + "," + first.address);
  Job job(Job::kThreads, Patient(sidecar.address, {.heartbeat_timeout = absl::Seconds(5)}));
  StartBoth(job);

  first.process.Signal(SIGSTOP);
  second.process.AwaitLine("leading");
  job.AwaitCommit({"a", "b"});
  first.process.Signal(SIGCONT);
  first.process.AwaitLine("standing by");
  second.process.Signal(SIGKILL);
  second.process.Wait();
  job.AwaitCommit({"a", "b"});

  const Server third = Serve({"lighthouse", "--http=off", "--listen", second.address, "--store",
                              "file:" + directory_ / "store"});
  third.process.AwaitLine("standing by");
  first.process.Signal(SIGTERM);
  EXPECT_EQ(first.process.Wait(), 0);
  job.AwaitCommit({"a", "b"});
  job.Finish({"a", "b"});
}

TEST_F(ControlPlane, ATrainerAndItsSidecarThatGetSigtermTogetherAbortNoStep) {
  const Server lighthouse = Lighthouse();
  const Server sidecar = Sidecar(lighthouse.address);
  Job job(Job::kProcesses, Patient(lighthouse.address));
  job.Start({"a"});
  job.options.address = sidecar.address;
  job.Start({"b"});
  job.AwaitCommit({"a", "b"});
  job.Hold({"a", "b"});
  job.Signal("b", SIGTERM);
  sidecar.process.Signal(SIGTERM);
  sidecar.process.AwaitLine("stopping");
  job.Resume({"a", "b"});
  EXPECT_EQ(job.Wait("b"), kDrainedExit);
  EXPECT_EQ(sidecar.process.Wait(), 0);
  job.Finish({"a"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_F(ControlPlane, AnOperatorDrainsAReplicaAndANodeAndEvictsAHungReplica) {
  const Server leader = Lighthouse();
  const Server standby = Lighthouse();
  Job job(Job::kProcesses, Patient(leader.address));
  StartBoth(job);
  job.Start({"c"});
  job.options.address = Sidecar(leader.address, "far").address;
  job.Start({"d", "e"});
  job.AwaitCommit({"a", "b", "c", "d", "e"});
  const std::string at = "--address=http://" + standby.address;

  EXPECT_THAT(Command({"drain", at, "--job", "default", "--replica", " b ", "--wait"}),
              Pair(0, HasSubstr("all have left")));
  EXPECT_THAT(Command({"drain", at, "--node", "FAR", "--wait"}), Pair(0, HasSubstr("\"e\"")));
  for (const char* name : {"b", "d", "e"}) EXPECT_EQ(job.Wait(name), kDrainedExit);
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());

  job.Hold({"a", "c"});
  job.Resume({"a"});
  EXPECT_THAT(Command({"drain", at, "--job=default", "--replica=c", "--wait", "--timeout=1s"}),
              Pair(1, HasSubstr("still draining")));
  EXPECT_THAT(Command({"evict", at, "--job=default", "--replica=c"}),
              Pair(0, HasSubstr("evicted")));
  job.AwaitCommit({"a"});
  job.Resume({"c"});
  EXPECT_THAT(job.AwaitEvent("c", Kind::kFailed).text, HasSubstr("evicted by an operator"));

  EXPECT_THAT(Command({"evict", at, "--job=default", "--replica=z"}),
              Pair(1, HasSubstr("no live replica \"z\"")));
  EXPECT_THAT(Command({"evict", at, "--job=default"}), Pair(1, HasSubstr("a job and a replica")));
  job.Finish({"a"});
}

TEST_F(ControlPlane, OnlyTheOperatorTokenDrains) {
  WriteFile(directory_ / "key", "0123456789abcdef0123456789abcdef\n");
  WriteFile(directory_ / "operator", "let-me-in\n");
  const std::string key = "--token-key-file=" + directory_ / "key";
  const Server lighthouse = Lighthouse({key, "--operator-token-file", directory_ / "operator"});
  WriteFile(directory_ / "job", Command({"token", "--job", "default", key}).second);
  Job job(Job::kProcesses, Patient(lighthouse.address, {.token_file = directory_ / "job"}));
  StartBoth(job);

  Words drain = {"drain", "--address", lighthouse.address, "--job=default", "--replica=b"};
  EXPECT_THAT(Command(drain), Pair(1, HasSubstr("needs the operator token")));
  drain.push_back("--token-file=" + directory_ / "job");
  EXPECT_THAT(Command(drain), Pair(1, HasSubstr("not the operator token")));
  job.AwaitCommit({"a", "b"});
  drain.back() = "--token-file=" + directory_ / "operator";
  EXPECT_THAT(Command(drain), Pair(0, HasSubstr("draining")));
  EXPECT_EQ(job.Wait("b"), kDrainedExit);
  job.Finish({"a"});
}

TEST_F(ControlPlane, NoSecretReachesALogEvenAtLevelDebugOrInTheWrongSetting) {
  const std::string key = "0123456789abcdef0123456789abcdef";
  const std::string operator_token = "fedcba9876543210fedcba9876543210";
  WriteFile(directory_ / "key", key);
  WriteFile(directory_ / "operator", operator_token);
  const std::string key_flag = "--token-key-file=" + directory_ / "key";
  const std::string token = Command({"token", "--job=default", key_flag}).second;
  const std::string other_token = Command({"token", "--job=other", key_flag}).second;
  // Those two commands were asked to print a token, so their output is not checked.
  processes_.clear();
  Authority authority;
  const net::TlsFiles tls = authority.Issue();
  const Words common = {"--tls-cert=" + tls.cert, "--tls-key=" + tls.key, "--log-level=debug"};
  const auto with_common = [&](Words words) {
    words.insert(words.end(), common.begin(), common.end());
    return words;
  };
  const Server lighthouse =
      Lighthouse(with_common({key_flag, "--operator-token-file", directory_ / "operator"}));
  const Server sidecar = Serve(with_common({"sidecar", "--listen=127.0.0.1:0", "--lighthouse",
                                            lighthouse.address, "--tls-ca", authority.ca()}));
  Job job(Job::kProcesses, Patient(sidecar.address, {.token = token, .tls_ca = authority.ca()}));
  job.environment["LIGHTSHIP_LOG_LEVEL"] = "debug";
  StartBoth(job);
  const auto store = Require(server::OpenStore("file:" + directory_ / "store"));
  const std::string record = Require(store->Read(protocol::JobKey({.job = "default"}))).value;
  const std::string epochs_secret = Require(protocol::DecodeJobRecord(record)).secret();
  job.Kill("b");
  job.options.token = other_token;
  job.Start({"stranger"});
  job.options.token.reset();
  job.options.token_file = token;
  job.Start({"muddled"});

  std::string said = job.AwaitEvent("stranger", Kind::kFailed).text;
  said += job.AwaitEvent("muddled", Kind::kFailed).text;
  EXPECT_THAT(said, HasSubstr("looks like the secret itself"));
  WriteFile(directory_ / "job", token);
  for (const std::string& file : {directory_ / "job", operator_token, directory_ / "operator"}) {
    Command({"evict", "--address", lighthouse.address, "--job=default", "--replica=z", "--tls-ca",
             authority.ca(), "--token-file", file});
  }
  for (const std::string& mistake :
       {"--token-key-file=" + key, "--tls-client-ca=" + ReadFile(tls.key),
        "--store=etcd:root:" + key + "@127.0.0.1:1"}) {
    Words words = {"lighthouse", "--listen=127.0.0.1:0", mistake};
    if (!mistake.starts_with("--store")) words.emplace_back("--store=memory:");
    EXPECT_EQ(Command(with_common(words)).first, 1) << mistake;
  }
  job.Finish({"a"});

  lighthouse.process.AwaitLine("finished after");
  for (const ChildProcess& process : processes_) said += process.output();
  for (const char* name : {"a", "b", "stranger"}) said += job.trainer(name).process().output();
  const Words pem = absl::StrSplit(ReadFile(tls.key), '\n');
  for (const std::string& secret :
       {key, operator_token, token.substr(token.size() - 20),
        other_token.substr(other_token.size() - 20), epochs_secret, pem.at(1), token}) {
    EXPECT_THAT(said, ::testing::Not(HasSubstr(secret.substr(0, 20))));
  }
}

}  // namespace
}  // namespace lightship::test
