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

std::string Network::DropPercent(size_t percent) {
  return absl::StrCat("numgen random mod 100 < ", percent, " drop");
}

void Network::Cut(const std::vector<Direction>& ways, const std::string& harm) {
  for (const Direction& way : ways) cuts_.emplace(way, harm);
  ApplyCuts();
}

void Network::Mend(const std::vector<Direction>& ways, const std::string& harm) {
  for (const Direction& way : ways) cuts_.erase(cuts_.find({way, harm}));
  ApplyCuts();
}

void Network::ApplyCuts() const {
  std::string rules;
  for (const auto& [way, harm] : cuts_) {
    absl::StrAppend(&rules, "ip saddr ", ip(way.first), " ip daddr ", ip(way.second), " ", harm,
                    "\n");
  }
  WriteFile("/run/rules",
            "flush ruleset\ntable ip cuts { chain cuts {\ntype filter hook forward priority 0\n" +
                rules + "}\n}\n");
  RunProgram({.command = {FindProgram("nft"), "-f", "/run/rules"}});
}

void Network::LimitRate(const std::string& host, size_t kilobits_per_second) {
  std::vector<std::string> command = {FindProgram("tc"), "qdisc", "delete", "dev",
                                      "to-" + host,      "root"};
  if (kilobits_per_second > 0) {
    command[2] = "add";
    command.insert(command.end(), {"tbf", "rate", absl::StrCat(kilobits_per_second, "kbit"),
                                   "burst", "4kb", "latency", "200ms"});
  }
  RunProgram({.command = std::move(command)});
}

std::vector<Network::Direction> AllWays(const std::vector<std::string>& these,
                                        const std::vector<std::string>& those) {
  std::set<Network::Direction> ways;
  for (const std::string& one : these) {
    for (const std::string& other : those) {
      if (one != other) ways.insert({{one, other}, {other, one}});
    }
  }
  return {ways.begin(), ways.end()};
}

}  // namespace lightship::test
