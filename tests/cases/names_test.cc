// The lighthouse's name resolves late, or changes. This program moves into namespaces of its own,
// with its own /etc/hosts and no network but loopback, so that no query can leave the machine.

#include <netinet/in.h>
#include <sys/socket.h>

#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "tests/cases/case.h"
#include "tests/support/namespaces.h"
#include "tests/support/tcp_proxy.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

void BindIfPresent(const std::string& target, const std::string& source) {
  if (std::filesystem::exists(target)) BindMount(source, target);
}

class LighthouseName : public ::testing::Test {
 protected:
  // Nothing else is in this network, so a fixed port is safe.
  static constexpr const char* kAddress = "lighthouse.test:29510";

  void SetUp() override {
    if (!EnterNamespaces()) return;
    for (const auto& [name, text] : {std::pair("hosts", ""),  //
                                     std::pair("nsswitch.conf", "hosts: files dns\n"),
                                     std::pair("resolv.conf", "nameserver 127.0.0.1\n")}) {
      WriteFile(files() / name, text);
      BindIfPresent(absl::StrCat("/etc/", name), files() / name);
    }
    std::filesystem::create_directory(files() / "empty");
    BindIfPresent("/var/run/nscd", files() / "empty");  // That daemon would look names up for us.
  }

  static void SetHosts(const std::string& lines) { WriteFile(files() / "hosts", lines); }

 private:
  // They stay mounted for as long as the process lives.
  static const TempDir& files() {
    static const TempDir directory;
    return directory;
  }
};

TEST_F(LighthouseName, MayResolveOnlyAfterTheTrainersHaveStarted) {
  SetHosts("127.0.0.1 localhost\n");
  const ChildProcess lighthouse({.command = LighthouseCommand("127.0.0.1:29510", "memory:")});
  Job job(Job::kProcesses, Patient(kAddress));
  job.Start({"a", "b"});
  for (const char* name : {"a", "b"}) job.trainer(name).process().AwaitLine("lighthouse.test");
  EXPECT_THAT(job.events(Kind::kConnected), IsEmpty());

  SetHosts("127.0.0.1 localhost lighthouse.test\n");
  job.Finish({"a", "b"});
}

TEST_F(LighthouseName, MayMoveToAnotherAddressWhileTheJobRuns) {
  const TempDir store;
  SetHosts("127.0.0.2 lighthouse.test\n");
  ChildProcess first({.command = LighthouseCommand("127.0.0.2:29510", "file:" + store.path())});
  Job job(Job::kProcesses, Patient(kAddress));
  StartAll(job, {"a", "b"});

  first.Signal(SIGKILL);
  first.Wait();
  const ChildProcess next(
      {.command = LighthouseCommand("127.0.0.3:29510", "file:" + store.path())});
  SetHosts("127.0.0.3 lighthouse.test\n");
  job.Finish({"a", "b"});
}

TEST_F(LighthouseName, MayLeadFirstToAnAddressThatIsSilent) {
  SetHosts("127.0.0.1 lighthouse.test\n127.0.0.2 lighthouse.test\n");
  ChildProcess frozen({.command = LighthouseCommand("127.0.0.1:29510", "memory:")});
  frozen.AwaitLine("leading");
  frozen.Signal(SIGSTOP);
  const ChildProcess live({.command = LighthouseCommand("127.0.0.2:29510", "memory:")});
  Job job(Job::kProcesses, Patient(kAddress));
  StartAll(job, {"a", "b"});
  const std::string program = LighthouseCommand("", "").front();
  EXPECT_EQ(ChildProcess({.command = {program, "status", "--address", kAddress}}).Wait(), 0);
  job.Finish({"a", "b"});
}

TEST_F(LighthouseName, IsRememberedWhileTheResolverIsSilent) {
  const TempDir store;
  const ChildProcess::Spec lighthouse = {
      .command = LighthouseCommand("127.0.0.2:29510", "file:" + store.path())};
  SetHosts("127.0.0.2 lighthouse.test\n");
  ChildProcess first(lighthouse);
  Job job(Job::kProcesses, Patient(kAddress));
  StartAll(job, {"a", "b"});

  const net::Descriptor resolver(RequireCall("socket", socket(AF_INET, SOCK_DGRAM, 0)));
  const sockaddr_in dns = {
      .sin_family = AF_INET, .sin_port = htons(53), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  RequireCall("bind", bind(resolver.get(), reinterpret_cast<const sockaddr*>(&dns), sizeof dns));
  SetHosts("");
  first.Signal(SIGKILL);
  first.Wait();
  const ChildProcess next(lighthouse);
  job.Finish({"a", "b"});
}

TEST_F(LighthouseName, MayMoveAfterItsLighthouseDiesBetweenDecidingAndTellingEveryone) {
  const TempDir store;
  SetHosts("127.0.0.1 lighthouse.test\n");
  ChildProcess first({.command = LighthouseCommand("127.0.0.1:29510", "file:" + store.path())});
  first.AwaitLine("leading");
  TcpProxy way_to_b(29510);
  Job job(Job::kProcesses, Patient(kAddress));
  job.Start({"a"});
  job.options.address = absl::StrCat(way_to_b.address(), ",", kAddress);
  job.Start({"b"});
  job.AwaitCommit({"a", "b"});

  const int64_t step = job.Hold({"a", "b"});
  way_to_b.StallAfter(TcpProxy::Direction::kFromTarget, 0);
  job.Resume({"a", "b"});
  Await("a to hear", [&] { return job.events("a", Kind::kCommitted).back().step == step; });
  first.Signal(SIGKILL);
  first.Wait();
  way_to_b.Reset();
  EXPECT_EQ(job.events("b", Kind::kCommitted).back().step, step - 1);

  way_to_b.Restore();
  const ChildProcess next(
      {.command = LighthouseCommand("127.0.0.3:29510", "file:" + store.path())});
  SetHosts("127.0.0.3 lighthouse.test\n");
  job.Finish({"a", "b"});
  EXPECT_THAT(job.events("b", Kind::kCommitted), ::testing::Contains(Field(&Event::step, step)));
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

}  // namespace
}  // namespace lightship::test
