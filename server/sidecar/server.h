#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/credentials.h"
#include "server/rpc/stream_limits.h"

namespace lightship::server {

struct SidecarOptions {
  // One address, or several with commas.
  std::string lighthouse;
  // Each is host:port or unix:PATH. Port 0 picks a free one.
  std::vector<std::string> listen = {"127.0.0.1:0"};
  // Empty means this machine's name.
  std::string node;
  StreamLimits limits;
  // TLS for the ranks' connections. If it names an authority, ranks need a certificate from it.
  net::TlsFiles tls;
  // The authority of the lighthouse's certificate. If set, the stream to it uses TLS, and offers
  // the sidecar's own certificate.
  std::string lighthouse_ca;
  // If the sidecar listens beyond loopback and asks for no client certificate, only a lighthouse
  // that checks tokens accepts its ranks. This lifts that rule.
  bool insecure = false;
};

// The sidecar's metrics. Reading them takes no lock.
struct SidecarCounters {
  std::atomic<uint64_t> ranks = 0;
  std::atomic<bool> connected = false;
  std::atomic<uint64_t> disconnects = 0;
  std::atomic<uint64_t> reports = 0;
  std::atomic<uint64_t> batches = 0;
  std::atomic<uint64_t> departures = 0;
};

// A running sidecar: protocol::Relay between local ranks and the leading lighthouse. Thread-safe.
class SidecarServer {
 public:
  // Returns once it listens. The lighthouse need not be up. Fails if an address or the node's name
  // is malformed, or an address is in use.
  static absl::StatusOr<std::unique_ptr<SidecarServer>> Start(SidecarOptions options);

  // Closes every stream and frees the ports. The ranks have heartbeat_timeout to come back.
  ~SidecarServer();

  // The first address listened on, with the real port.
  const std::string& address() const;

  // The time of its event loop's latest tick. Does not block.
  Time last_turn() const;

  const SidecarCounters& counters() const;

  // For a node that is shutting down: whether a local rank is draining, or may be about to say so.
  bool StillNeeded(Time stopping_since) const;

 private:
  class Impl;
  explicit SidecarServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::server
