#include "tests/support/namespaces.h"

#include <gtest/gtest.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "lib/net/socket.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

bool BecomeRootOfOwnMounts() {
  const std::string user = absl::StrCat("0 ", getuid(), " 1");
  const std::string group = absl::StrCat("0 ", getgid(), " 1");
  if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return false;
  WriteFile("/proc/self/setgroups", "deny");
  WriteFile("/proc/self/uid_map", user);
  WriteFile("/proc/self/gid_map", group);
  return mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

void ReportNoNamespaces() {
  const char* ci = std::getenv("CI");
  if (ci != nullptr && std::string(ci) == "true") FAIL() << "CI needs user namespaces";
  GTEST_SKIP() << "this machine allows no user namespaces";
}

}  // namespace

bool EnterNamespaces() {
  static const bool allowed = BecomeRootOfOwnMounts();
  if (!allowed || unshare(CLONE_NEWNET) != 0) {
    ReportNoNamespaces();
    return false;
  }
  const net::Descriptor control(RequireCall("socket", socket(AF_INET, SOCK_DGRAM, 0)));
  ifreq request = {.ifr_ifrn = {"lo"}, .ifr_ifru = {.ifru_flags = IFF_UP}};
  RequireCall("ioctl", ioctl(control.get(), SIOCSIFFLAGS, &request));
  return true;
}

void MountTmpfs(const std::string& path, const std::string& options) {
  RequireCall("mount", mount("tmpfs", path.c_str(), "tmpfs", 0, options.c_str()));
}

void BindMount(const std::string& source, const std::string& target) {
  RequireCall("mount", mount(source.c_str(), target.c_str(), nullptr, MS_BIND, nullptr));
}

}  // namespace lightship::test
