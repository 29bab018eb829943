#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lightship::test {

// Hosts in network namespaces, each joined by a veth pair to a router that can drop their packets.
// The router is the caller's namespace, so EnterNamespaces must come first.
class Network {
 public:
  // The host that sends, and the host that receives.
  using Direction = std::pair<std::string, std::string>;

  explicit Network(std::vector<std::string> hosts);

  const std::vector<std::string>& hosts() const { return hosts_; }
  std::string ip(const std::string& host) const;

  // Wraps `command` so that it runs on the host. It keeps its process id.
  std::vector<std::string> On(const std::string& host, std::vector<std::string> command = {}) const;

  // What a cut does to the packets that it meets, as the end of a rule of nftables.
  static constexpr const char* kDropAll = "drop";
  static constexpr const char* kDropLarge = "meta length > 1000 drop";
  static constexpr const char* kRefuse = "tcp flags & rst == 0 reject with tcp reset";
  static std::string DropPercent(size_t percent);

  // Harms the packets that go these ways, until each Cut has had its Mend.
  void Cut(const std::vector<Direction>& ways, const std::string& harm = kDropAll);
  void Mend(const std::vector<Direction>& ways, const std::string& harm = kDropAll);

  // Queues what is sent to the host, so that it arrives at this rate. 0 lifts the limit.
  void LimitRate(const std::string& host, size_t kilobits_per_second);

 private:
  std::string Subnet(const std::string& host) const;
  void ApplyCuts() const;

  const std::vector<std::string> hosts_;
  std::multiset<std::pair<Direction, std::string>> cuts_;
};

// From each of `these` to each of `those` that is another host, and back.
std::vector<Network::Direction> AllWays(const std::vector<std::string>& these,
                                        const std::vector<std::string>& those);

inline std::vector<Network::Direction> BothWays(const std::string& one, const std::string& other) {
  return {{one, other}, {other, one}};
}

}  // namespace lightship::test
