// The lighthouse's name resolves late, or changes. This program moves into namespaces of its own,
// with its own /etc/hosts and no network but loopback, so that no query can leave the machine.

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "tests/cases/case.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

// Needs a process that has only one thread.
bool EnterNamespaces() {
  const std::string user = absl::StrCat("0 ", getuid(), " 1");
  const std::string group = absl::StrCat("0 ", getgid(), " 1");
  if (unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET) != 0) return false;
  WriteFile("/proc/self/setgroups", "deny");
  WriteFile("/proc/self/uid_map", user);
  WriteFile("/proc/self/gid_map", group);
  return mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

void BringUpLoopback() {
  const net::Descriptor control(RequireCall("socket", socket(AF_INET, SOCK_DGRAM, 0)));
  ifreq request = {.ifr_ifrn = {"lo"}, .ifr_ifru = {.ifru_flags = IFF_UP}};
  RequireCall("ioctl", ioctl(control.get(), SIOCSIFFLAGS, &request));
}

void Cover(const std::string& target, const std::string& source) {
  if (!std::filesystem::exists(target)) return;
  RequireCall("mount", mount(source.c_str(), target.c_str(), nullptr, MS_BIND, nullptr));
}

class LighthouseName : public ::testing::Test {
 protected:
  // Nothing else is in this network, so a fixed port is safe.
  static constexpr const char* kAddress = "lighthouse.test:29510";

  static void SetUpTestSuite() {
    if (!EnterNamespaces()) GTEST_SKIP() << "this machine allows no user namespaces";
    BringUpLoopback();
    const TempDir& files = files_.emplace();
    for (const auto& [name, text] : {std::pair("hosts", ""),  //
                                     std::pair("nsswitch.conf", "hosts: files\n"),
                                     std::pair("resolv.conf", "nameserver 127.0.0.1\n")}) {
      WriteFile(files / name, text);
      Cover(absl::StrCat("/etc/", name), files / name);
    }
    std::filesystem::create_directory(files / "empty");
    Cover("/var/run/nscd", files / "empty");  // That daemon would look names up for us.
  }

  static void TearDownTestSuite() { files_.reset(); }

  void SetUp() override {
    if (!files_) GTEST_SKIP();
  }

  static void SetHosts(const std::string& lines) { WriteFile(*files_ / "hosts", lines); }

 private:
  static inline std::optional<TempDir> files_;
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

}  // namespace
}  // namespace lightship::test
