// Where the processes listen, and in which order they may start.

#include <arpa/inet.h>
#include <netinet/in.h>

#include <array>
#include <filesystem>
#include <set>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/net/address.h"
#include "tests/cases/case.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

using ::testing::AnyOf;
using ::testing::Not;

// Reads the kernel's "0100007F:1F90": the host as 32-bit words, and the port.
net::Address ParseKernelAddress(const std::string& text) {
  const size_t colon = text.find(':');
  std::array<uint32_t, 4> words{};
  for (size_t i = 0; i * 8 < colon; ++i)
    words.at(i) = std::stoul(text.substr(i * 8, 8), nullptr, 16);
  std::array<char, INET6_ADDRSTRLEN> host{};
  inet_ntop(colon == 8 ? AF_INET : AF_INET6, words.data(), host.data(), host.size());
  return {host.data(), static_cast<uint16_t>(std::stoul(text.substr(colon + 1), nullptr, 16))};
}

// The TCP sockets on which a process listens, as the kernel has them.
std::vector<net::Address> Listeners(const ChildProcess& process) {
  const std::string proc = absl::StrCat("/proc/", process.pid());
  std::set<std::string> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator(proc + "/fd")) {
    std::error_code closed_meanwhile;
    descriptors.insert(std::filesystem::read_symlink(entry, closed_meanwhile));
  }
  std::vector<net::Address> listeners;
  for (const std::string& table : {proc + "/net/tcp", proc + "/net/tcp6"}) {
    if (!std::filesystem::exists(table)) continue;
    std::istringstream rows(ReadFile(table));
    for (std::string row; std::getline(rows, row);) {
      const std::vector<std::string> cells = absl::StrSplit(row, ' ', absl::SkipEmpty());
      const bool listening = cells.at(3) == "0A";
      if (listening && descriptors.contains("socket:[" + cells.at(9) + "]")) {
        listeners.push_back(ParseKernelAddress(cells[1]));
      }
    }
  }
  return listeners;
}

// Trains through a kill and a heal, with a lighthouse that was given `listen`.
void ExpectEverythingToRunOn(const std::string& host, const std::string& listen) {
  const auto only_there =
      AllOf(Not(IsEmpty()), Each(Field(&net::Address::host, AnyOf(host, "::ffff:" + host))));
  const ChildProcess lighthouse({.command = LighthouseCommand(listen, "memory:")});
  Await("the lighthouse to listen", [&] { return !Listeners(lighthouse).empty(); });
  const net::Address address = {host, Listeners(lighthouse).front().port};

  Job job(Job::kProcesses, Patient(address.ToString()));
  StartAll(job, {"a", "b"});
  job.Kill("a");
  job.Start({"a"});
  job.AwaitCommit({"a", "b"});
  EXPECT_THAT(Listeners(lighthouse), only_there);
  for (const char* name : {"a", "b"}) {
    EXPECT_THAT(Listeners(job.trainer(name).process()), AllOf(only_there, SizeIs(1)));
  }
  job.Finish({"a", "b"});
}

TEST(Addresses, ListenersGivenLoopbackListenNowhereElse) {
  ExpectEverythingToRunOn("127.0.0.1", "127.0.0.1:0");
}

TEST(Addresses, EverythingRunsOnIpv6Loopback) {
  const std::string interfaces = "/proc/net/if_inet6";
  if (!std::filesystem::exists(interfaces) ||
      ReadFile(interfaces).find("00000000000000000000000000000001") == std::string::npos) {
    GTEST_SKIP() << "this machine has no ::1";
  }
  ExpectEverythingToRunOn("::1", "[::1]:0");
}

TEST(Addresses, TrainersMayStartBeforeTheLighthouse) {
  LighthouseProcess lighthouse("memory:");
  Job job(Job::kProcesses, Patient(lighthouse.address()));
  job.Start({"a", "b"});
  for (const char* name : {"a", "b"})
    job.trainer(name).process().AwaitLine("waiting for a lighthouse");
  EXPECT_THAT(job.events(Kind::kConnected), IsEmpty());
  lighthouse.Start();
  job.Finish({"a", "b"});
}

}  // namespace
}  // namespace lightship::test
