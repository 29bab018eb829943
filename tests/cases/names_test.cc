// The lighthouse's name resolves late, or changes. This program moves into namespaces of its own,
// with its own /etc/hosts and no network but loopback, so that no query can leave the machine.

#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <memory>
#include <set>
#include <thread>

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

net::Descriptor BindResolverPort() {
  net::Descriptor resolver(RequireCall("socket", socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)));
  const sockaddr_in dns = {
      .sin_family = AF_INET, .sin_port = htons(53), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  RequireCall("bind", bind(resolver.get(), reinterpret_cast<const sockaddr*>(&dns), sizeof dns));
  return resolver;
}

// A DNS server that counts its queries, and says of each name that there is no such thing.
class CountingResolver {
 public:
  ~CountingResolver() { shutdown(socket_.get(), SHUT_RDWR); }
  int queries() const { return queries_; }

 private:
  void Serve() {
    for (std::array<uint8_t, 512> message{};; ++queries_) {
      sockaddr_in client = {};
      socklen_t length = sizeof client;
      auto* from = reinterpret_cast<sockaddr*>(&client);
      const ssize_t size =
          recvfrom(socket_.get(), message.data(), message.size(), 0, from, &length);
      if (size <= 0) return;
      message[2] |= 0x80;  // A response,
      message[3] = 0x83;   // of NXDOMAIN.
      sendto(socket_.get(), message.data(), size, 0, from, length);
    }
  }

  const net::Descriptor socket_ = BindResolverPort();
  std::atomic<int> queries_ = 0;
  std::jthread thread_{[this] { Serve(); }};
};

// The processes that are started next are on a machine of this name.
void SetHostName(const std::string& name) {
  RequireCall("unshare", unshare(CLONE_NEWUTS));
  RequireCall("sethostname", sethostname(name.data(), name.size()));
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

  const net::Descriptor resolver = BindResolverPort();
  SetHosts("");
  first.Signal(SIGKILL);
  first.Wait();
  const ChildProcess next(lighthouse);
  job.Finish({"a", "b"});
}

TEST_F(LighthouseName, IsNotLookedUpAgainForAReconnectionThatWorks) {
  SetHosts("127.0.0.1 lighthouse.test\n");
  const ChildProcess lighthouse({.command = LighthouseCommand("127.0.0.1:29510", "memory:")});
  lighthouse.AwaitLine("leading");
  const std::string program = LighthouseCommand("", "").front();
  const ChildProcess watch({.command = {program, "status", "--watch", "--address", kAddress}});
  watch.AwaitLine("no jobs");

  // It connects afresh for each poll. One that a busy machine holds up may look the name up.
  const CountingResolver resolver;
  SetHosts("");
  Await("a poll with no query", [&] {
    const int before = resolver.queries();
    for (int poll = 0; poll < 2; ++poll) {
      const size_t printed = watch.output().size();
      Await("a poll", [&] { return watch.output().size() > printed + 1; });
    }
    return resolver.queries() == before;
  });
}

TEST_F(LighthouseName, IsNotAdvertisedIfItLeadsToLoopback) {
  SetHostName("gpu-7");
  SetHosts("127.0.1.1 gpu-7\n");
  ASSERT_EQ(
      ChildProcess({.command = {"/bin/ip", "address", "add", "10.1.2.3/16", "dev", "lo"}}).Wait(),
      0);
  const auto advertised = [](const std::string& listen, const std::string& flag) {
    const TempDir store;
    Names command = LighthouseCommand(listen, "file:" + store.path());
    command.insert(command.end(), {"--insecure", flag});
    const ChildProcess leader({.command = command});
    leader.AwaitLine("listening on");
    const ChildProcess standby(
        {.command = LighthouseCommand("127.0.0.1:0", "file:" + store.path())});
    return standby.AwaitLine("standing by") + leader.output();
  };
  using ::testing::HasSubstr;
  EXPECT_THAT(advertised("0.0.0.0:29510", "--advertise= "), HasSubstr("at 10.1.2.3:29510"));
  EXPECT_THAT(advertised("0.0.0.0:29511", "--advertise=gpu-7"), HasSubstr("at 10.1.2.3:29511"));
  EXPECT_THAT(advertised("0.0.0.0:29512", "--advertise=10.0.0.0/8"),
              HasSubstr("at 10.1.2.3:29512"));
  EXPECT_THAT(advertised("127.0.0.1:29514,0.0.0.0:29515", "--advertise=gpu-7"),
              HasSubstr("at 10.1.2.3:29515"));
  EXPECT_THAT(advertised("gpu-7:29513", "--advertise= "), HasSubstr("no other machine can reach"));
}

TEST_F(LighthouseName, MachinesThatShareAHomeDirectoryDoNotShareTheDefaultStore) {
  const TempDir home;
  const std::string common = home / ".local/state/lightship";
  const auto start = [&](const std::string& host, const char* flag = "--advertise= ") {
    SetHostName(host);
    return std::make_unique<ChildProcess>(
        ChildProcess::Spec{.command = {LighthouseCommand("", "").front(), "lighthouse",
                                       "--http=off", "--listen=127.0.0.1:0", flag},
                           .environment = {{"HOME", home.path()}, {"XDG_STATE_HOME", ""}}});
  };
  const auto store_of = [](const ChildProcess& lighthouse) {
    lighthouse.AwaitLine("leading");
    const std::string line = lighthouse.AwaitLine("the store is");
    return line.substr(line.find("file:") + 5);
  };
  auto first = start("one");
  EXPECT_EQ(store_of(*first), common);
  EXPECT_EQ(store_of(*start("two")), common + "/hosts/two");
  start("one")->AwaitLine("standing by");

  // A machine keeps to its own store. One with none, as after a change of name, finds the records.
  first.reset();
  EXPECT_EQ(store_of(*start("two")), common + "/hosts/two");
  EXPECT_EQ(store_of(*start("renamed")), common);

  // A leader that other machines can reach gets a standby, and no rival.
  std::filesystem::remove_all(common);
  first = start("one", "--advertise=one.test");
  EXPECT_EQ(store_of(*first), common);
  start("two")->AwaitLine("standing by");
  first.reset();

  std::filesystem::remove_all(common);
  const std::array together = {start("one"), start("two"), start("three")};
  std::set<std::string> stores;
  for (const auto& lighthouse : together) stores.insert(store_of(*lighthouse));
  EXPECT_EQ(stores.size(), together.size());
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
