// Each test moves into a network of its own, whose interfaces lead nowhere.
#include "lib/net/advertise.h"

#include <sched.h>
#include <unistd.h>

#include "absl/strings/str_split.h"
#include "tests/support/child_process.h"
#include "tests/support/namespaces.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::net {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Require;

class Advertise : public testing::Test {
 protected:
  void SetUp() override {
    if (!test::EnterNamespaces()) return;
    test::RequireCall("unshare", unshare(CLONE_NEWUTS));
    test::RequireCall("sethostname", sethostname("Gpu-7", 5));
    static const test::TempDir files;  // They stay mounted for as long as the process lives.
    hosts_ = files / "hosts";
    SetHosts("");
    test::BindMount(hosts_, "/etc/hosts");
    for (const char* command :
         {"link add ib0 type veth peer name eth0", "link add six type veth peer name bare",
          "address add 10.1.2.3/20 dev ib0", "address add fd00:1::3/64 dev ib0 nodad",
          "address add 192.168.0.7/24 dev eth0", "address add fd00:6::7/64 dev six nodad",
          "address add fe80::7/64 dev bare nodad", "link set ib0 up", "link set eth0 up",
          "link set six up", "link set bare up"}) {
      Ip(command);
    }
  }

  static void Ip(const std::string& arguments) {
    test::ChildProcess ip({.command = absl::StrSplit("/bin/ip " + arguments, ' ')});
    ASSERT_EQ(ip.Wait(), 0) << ip.output();
  }

  void SetHosts(const std::string& lines) const { test::WriteFile(hosts_, lines); }

  static std::string Read(const std::string& setting) {
    return Require(AdvertisedAddress(setting, 7)).ToString();
  }

 private:
  std::string hosts_;
};

TEST_F(Advertise, AnInterfaceOrASubnetStandsForThisMachinesAddressThere) {
  EXPECT_EQ(Read(" ib0\n"), "10.1.2.3:7");
  EXPECT_EQ(Read("eth0:29510"), "192.168.0.7:29510");
  EXPECT_EQ(Read("six"), "[fd00:6::7]:7");
  EXPECT_EQ(Read("lo"), "127.0.0.1:7");
  EXPECT_EQ(Read("10.0.0.0/15"), "10.1.2.3:7");
  EXPECT_EQ(Read("192.168.0.200/24:80"), "192.168.0.7:80");
  EXPECT_EQ(Read("10.1.2.3/32"), "10.1.2.3:7");
  EXPECT_EQ(Read("FD00:1::/32"), "[fd00:1::3]:7");
  EXPECT_EQ(Read("[fd00:6::/64]:80"), "[fd00:6::7]:80");
  EXPECT_THAT(Read("0.0.0.0/0"), testing::AnyOf("10.1.2.3:7", "192.168.0.7:7"));
  EXPECT_EQ(Require(AdvertisedHost("six")), "fd00:6::7");
}

TEST_F(Advertise, AHostStaysAsItIs) {
  EXPECT_EQ(Read("Other.example:1"), "other.example:1");
  EXPECT_EQ(Read("10.9.9.9"), "10.9.9.9:7");
  EXPECT_EQ(Read("fd00::9"), "[fd00::9]:7");
  EXPECT_EQ(Read("unix:/run/x"), "unix:/run/x");
}

TEST_F(Advertise, WhatThisMachineLacksIsRefusedWithWhatItHas) {
  for (const char* setting : {"10.0.0.0/16", "10.1.2.2/32", "fd00:2::/32", "bare", "fe80::/10"}) {
    EXPECT_THAT(AdvertisedHost(setting), Fails(StatusCode::kFailedPrecondition, "10.1.2.3 on ib0"))
        << setting;
  }
  Ip("link set ib0 down");
  EXPECT_THAT(AdvertisedHost("ib0"),
              Fails(StatusCode::kFailedPrecondition, "on \"ib0\" that is up"));
  for (const char* setting : {"", "10.0.0.0/33", "10.0/8", "eth0:port", "::", "unix:/run/x"}) {
    EXPECT_THAT(AdvertisedHost(setting), Fails(StatusCode::kInvalidArgument, "")) << setting;
  }
}

TEST_F(Advertise, ThisMachinesNameIsNotLeftToLeadToLoopback) {
  SetHosts("127.0.0.1 localhost\n127.0.1.1 gpu-7.cluster gpu-7\n127.0.0.9 gpu-70\n");
  for (const auto& [interface, host] :
       {std::pair("ib0", "10.1.2.3"), std::pair("eth0", "192.168.0.7")}) {
    Ip(std::string("route replace default dev ") + interface);
    EXPECT_EQ(Require(AdvertisedHost("gpu-7")), host);
    EXPECT_EQ(Require(AdvertisedHost("GPU-7.cluster")), host);
    EXPECT_EQ(Require(LocalHostFor({.host = "gpu-7", .port = 1})), host);
  }
  for (const char* other : {"localhost", "gpu-70", "127.0.1.1"}) {
    EXPECT_EQ(Require(AdvertisedHost(other)), other);
    EXPECT_EQ(Require(LocalHostFor({.host = other, .port = 1})), "127.0.0.1");
  }
  SetHosts("10.1.2.3 gpu-7\n");
  EXPECT_EQ(Require(AdvertisedHost("gpu-7")), "gpu-7");
}

}  // namespace
}  // namespace lightship::net
