#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/net/address.h"
#include "lib/net/socket.h"

namespace lightship::server {

// The listening sockets, and a thread that accepts their connections. They are ours and not gRPC's
// so that a failure has a plain reason, a live Unix socket is never taken over, and running out of
// descriptors is something to recover from.
class Listener {
 public:
  // Listens on exactly these addresses: for a name, on each of its addresses that this machine has.
  // Connections wait until Accept.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::vector<net::Address>& addresses);

  // Stops the thread, frees the ports and removes the Unix sockets.
  ~Listener();

  // What is bound, in the order asked for, with numeric hosts, real ports and absolute paths.
  const std::vector<net::Address>& addresses() const { return addresses_; }

  // True if other machines may be able to connect.
  bool exposed() const { return !std::ranges::all_of(addresses_, &net::Address::is_local); }

  // Starts the thread. `adopt` takes ownership of each connection, a non-blocking socket.
  void Accept(std::function<void(int)> adopt);

 private:
  Listener() = default;

  absl::Status BindTcp(const net::Address& address);
  absl::Status BindUnix(net::Address address);
  void Run(const std::function<void(int)>& adopt);

  std::vector<net::Descriptor> sockets_;
  std::vector<net::Address> addresses_;
  net::Cancellation stop_;
  std::thread thread_;
};

}  // namespace lightship::server
