#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/credentials.h"
#include "lib/protocol/common/effects.h"
#include "server/rpc/stream_limits.h"
#include "server/store/store.h"

namespace lightship::server {

struct LighthouseOptions {
  // Each is host:port or unix:PATH. Port 0 picks a free one.
  std::vector<std::string> listen = {"127.0.0.1:0"};
  // Null means a new "memory:" store.
  std::shared_ptr<Store> store;
  // Where standbys send ranks while this one leads, as for net::AdvertisedAddress. Empty means the
  // first address listened on beyond loopback, with the machine's own in place of 0.0.0.0 or [::].
  std::string advertise;
  // As in protocol::LighthouseConfig. Without a lease, it is the store's default.
  std::optional<Duration> lease;
  Duration gather = std::chrono::milliseconds(500);
  // Whether events go to the log.
  bool log_events = true;
  // Called with every event, in order, from before Start returns until the destructor does. It runs
  // on the thread that decides commits, so it must be quick, and must not call the server.
  std::function<void(const protocol::Event&)> on_event;
  // A store call that takes longer counts as failed.
  Duration store_timeout = std::chrono::seconds(5);
  StreamLimits limits;
  // The leader removes the record of a job that finished longer ago than this. One that was
  // abandoned is kept for as long, but at least for a week.
  Duration keep_finished = std::chrono::days(7);
  // If this names an authority, clients need a certificate from it.
  net::TlsFiles tls;
  // If the first is set, ranks need their job's token. If the second is, operators need that token.
  std::string token_key_file;
  std::string operator_token_file;
  // Allows listening beyond loopback with neither job tokens nor client certificates.
  bool insecure = false;
  // Where to serve the dashboard and /metrics: one address, or several with commas. Empty or "off"
  // means nowhere. The rules above hold there too.
  std::string http;
  // If the `http` address is in use, take a free port on loopback.
  bool http_may_move = false;
  // Further host names that the HTTP server accepts in requests when it asks for no token.
  std::vector<std::string> http_hosts;
};

// A running lighthouse: the protocol's state machine behind gRPC, with a store and a clock. The
// number of its threads does not depend on the number of streams. Thread-safe.
class LighthouseServer {
 public:
  // Returns once it listens and has had its first try at leading, or has waited store_timeout for
  // that. While it does not lead, ranks are redirected.
  // Fails if an address is malformed or in use, and with DataLoss or FailedPrecondition if the
  // leader record is damaged or from a later release. That record is left untouched.
  static absl::StatusOr<std::unique_ptr<LighthouseServer>> Start(LighthouseOptions options);

  // Resigns, waiting up to a second for the store, then closes every stream and frees the ports. No
  // rank counts as lost because of that. A store call that hangs is left behind on its thread, with
  // a reference to the store.
  ~LighthouseServer();

  // The first address listened on, with the real port, in a form that ranks accept.
  const std::string& address() const;

  // The dashboard's URL, or empty if there is none.
  std::string url() const;

  // Every job, as of now. Blocks for one turn of the server's loop.
  std::vector<protocol::JobStatus> Status() const;

  bool leading() const;

  // As in protocol::Lighthouse. Each blocks for one turn of the server's loop.
  void GiveWay();
  bool StillNeeded();
  bool HandingOver();

  // The time of the event loop's latest tick. Does not block.
  Time last_turn() const;

 private:
  class Impl;
  explicit LighthouseServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::server
