#include "tests/chaos/network.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "tests/support/namespaces.h"
#include "tests/support/programs.h"

namespace lightship::test {
namespace {

// Runs lines of `ip` commands, behind the words in `launcher`.
void Ip(const std::string& lines, std::vector<std::string> launcher = {}) {
  WriteFile("/run/ip-commands", lines);
  launcher.insert(launcher.end(), {FindProgram("ip"), "-batch", "/run/ip-commands"});
  RunProgram({.command = std::move(launcher)});
}

}  // namespace

Network::Network(std::vector<std::string> hosts) : hosts_(std::move(hosts)) {
  // `ip netns` keeps its names here. Nobody else sees this mount.
  MountTmpfs("/run");
  WriteFile("/proc/sys/net/ipv4/ip_forward", "1");
  // Reverse-path filtering would turn a cut in one direction into a cut in both.
  for (const char* device : {"all", "default"}) {
    WriteFile(absl::StrCat("/proc/sys/net/ipv4/conf/", device, "/rp_filter"), "0");
  }
  for (const std::string& host : hosts_) {
    Ip(
        absl::Substitute("netns add $0\n"
                         "link add name to-$0 type veth peer name eth0 netns $0\n"
                         "address add $1.1/24 dev to-$0\n"
                         "link set dev to-$0 up\n",
                         host, Subnet(host)));
    Ip(absl::Substitute("link set dev lo up\n"
                        "address add $0.2/24 dev eth0\n"
                        "link set dev eth0 up\n"
                        "route add default via $0.1\n",
                        Subnet(host)),
       On(host));
  }
}

std::string Network::Subnet(const std::string& host) const {
  const auto found = std::ranges::find(hosts_, host);
  if (found == hosts_.end()) throw std::invalid_argument("there is no host " + host);
  return absl::StrCat("10.0.", found - hosts_.begin());
}

std::string Network::ip(const std::string& host) const { return Subnet(host) + ".2"; }

std::vector<std::string> Network::On(const std::string& host,
                                     std::vector<std::string> command) const {
  command.insert(command.begin(), {FindProgram("nsenter"), "--net=/run/netns/" + host});
  return command;
}

std::string Network::Rule(const char* verb, const Direction& way) const {
  return absl::Substitute("rule $0 iif to-$1 to $2 blackhole priority 1\n", verb, way.first,
                          ip(way.second));
}

void Network::Cut(const std::vector<Direction>& ways) {
  std::string lines;
  for (const Direction& way : ways) {
    if (++cuts_[way] == 1) lines += Rule("add", way);
  }
  Ip(lines);
}

void Network::Mend(const std::vector<Direction>& ways) {
  std::string lines;
  for (const Direction& way : ways) {
    if (--cuts_.at(way) == 0) lines += Rule("delete", way);
  }
  Ip(lines);
}

}  // namespace lightship::test
