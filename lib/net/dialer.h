#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/credentials.h"
#include "lib/net/dial.h"
#include "lib/net/name_cache.h"

namespace lightship::net {

// Finds a live lighthouse or sidecar among addresses that may be silent, by trying them side by
// side as DialSchedule says. A name stands for every address that it resolves to.
//
// A try opens a connection and an empty session, which a server of any release ends at once. So it
// proves that the server's loop is running, and tells the server nothing. For one thread only.
class Dialer {
 public:
  // A connection on which a server has just answered. The target's address is numeric.
  struct Connection {
    Target target;
    std::shared_ptr<grpc::Channel> channel;
  };

  // `tls` is read for each try, so that certificates can be renewed. `names` must outlive this.
  Dialer(TlsFiles tls, int max_message_bytes, NameCache& names);
  ~Dialer();

  // Begins a search at `start`, among targets that are given best first. May wait a moment for DNS.
  // The tries of earlier searches go on, so that a quick standby cannot keep a client from a leader
  // that is further away.
  void Begin(std::vector<Target> targets, Time start, Duration retry_gap);

  // Works on the search for some milliseconds, and not past `deadline`. Gives a connection, which
  // ends the search, or why one try has failed, or nothing. The error is Unauthenticated if the two
  // sides disagree about TLS, and otherwise Unavailable.
  std::optional<absl::StatusOr<Connection>> Poll(Time deadline);

  // Gives up the tries that are left, once a connection has turned out to be the right one.
  void Reset();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::net
