#pragma once

#include <memory>
#include <string>

#include "tests/support/tcp_proxy.h"

namespace lightship::test {

// Puts a TcpProxy before the data port of every rank. Ranks take address() as their lighthouse.
// Their streams are relayed unchanged, except that each rank advertises its proxy.
class ProxiedPorts {
 public:
  explicit ProxiedPorts(const std::string& lighthouse);
  ~ProxiedPorts();

  const std::string& address() const;

  // Waits until the rank has connected. Kept for the life of the ProxiedPorts; a rank that is
  // restarted gets a new one.
  TcpProxy& proxy(const std::string& replica, int rank = 0);

 private:
  class Relay;
  std::unique_ptr<Relay> relay_;
};

}  // namespace lightship::test
