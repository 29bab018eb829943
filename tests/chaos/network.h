#pragma once

#include <map>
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

  // Drops packets silently, until each Cut of that direction has had its Mend.
  void Cut(const std::vector<Direction>& ways);
  void Mend(const std::vector<Direction>& ways);

 private:
  std::string Subnet(const std::string& host) const;
  std::string Rule(const char* verb, const Direction& way) const;

  const std::vector<std::string> hosts_;
  std::map<Direction, int> cuts_;
};

inline std::vector<Network::Direction> BothWays(const std::string& one, const std::string& other) {
  return {{one, other}, {other, one}};
}

}  // namespace lightship::test
