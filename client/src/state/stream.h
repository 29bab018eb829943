#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/registry.h"
#include "lib/net/data_port.h"

// A heal as one stream from one donor, in the format of manifest.h. It is for epochs in which a
// member or the lighthouse is of a release that has no chunks.
namespace lightship::client {

// Serves one snapshot to the given joiners, in the background and without copying it.
class StreamServer {
 public:
  // `failed` is called from a background thread with the LinkError of a transfer that broke.
  // If this rank cannot serve at all, it gets the reason, which blames no peer. It may be called
  // from several threads at once, and must not destroy this. `data_port` must outlive this.
  StreamServer(net::DataPort& data_port, net::ConnectionKey key, std::vector<net::Peer> joiners,
               Snapshot snapshot, std::function<void(absl::Status)> failed);

  // Stops serving. Once it returns, the snapshot's memory is no longer read. Transfers that this
  // cuts short are not reported to `failed`.
  ~StreamServer();

  // An error if its threads could not start. `failed` is not called for that.
  const absl::Status& status() const { return status_; }

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
  absl::Status status_;
};

// Blocks until the donor's whole snapshot is staged in memory that the result owns, with its
// checksums verified. Adds to `received` as bytes arrive. Returns the cancellation's reason, a
// LinkError (also for damaged or malformed bytes), or ResourceExhausted if it cannot be staged.
// A donor whose port accepts the call may take any time to open the epoch and to start sending.
absl::StatusOr<Snapshot> FetchSnapshot(const net::ConnectionKey& key, const net::Peer& donor,
                                       const net::Cancellation& cancellation,
                                       std::atomic<uint64_t>& received);

}  // namespace lightship::client
