// The joiner's side of a heal as one stream.

#include <poll.h>

#include <new>
#include <string>
#include <utility>

#include "client/src/state/checksum.h"
#include "client/src/state/cursor.h"
#include "client/src/state/manifest.h"
#include "client/src/state/room.h"
#include "client/src/state/staging.h"
#include "client/src/state/stream.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/net/connect.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

absl::Status Damaged() {
  return absl::DataLossError(
      "the state arrived damaged; check the network, and that the donor leaves its state alone "
      "until the step has its verdict");
}

class Download {
 public:
  Download(net::Connection connection, const net::Cancellation& cancellation,
           std::atomic<uint64_t>& received)
      : connection_(std::move(connection)), cancellation_(cancellation), received_(received) {}

  absl::StatusOr<Snapshot> Run() {
    Checksum preamble;
    ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(preamble));
    ASSIGN_OR_RETURN(const uint64_t bytes, ContentBytes(manifest));
    RETURN_IF_ERROR(CheckRoom(bytes, FindRoom()));
    ASSIGN_OR_RETURN(Snapshot snapshot, Stage(manifest));
    Regions regions;
    AppendContents(snapshot, regions);
    Cursor cursor(regions, std::move(preamble));
    RETURN_IF_ERROR(Fill(cursor));
    ASSIGN_OR_RETURN(const std::string trailer, Read(kTrailerBytes));
    if (trailer != EncodeTrailer(cursor.checksum())) return Damaged();
    return snapshot;
  }

 private:
  absl::StatusOr<std::string> Read(size_t count) {
    std::string bytes(count, '\0');
    RETURN_IF_ERROR(net::ReceiveAll(connection_, net::WritableBytesOf(bytes), cancellation_));
    received_ += count;
    return bytes;
  }

  absl::StatusOr<Manifest> ReadManifest(Checksum& checksum) {
    ASSIGN_OR_RETURN(const std::string header_bytes, Read(kHeaderBytes));
    ASSIGN_OR_RETURN(const Header header, DecodeHeader(header_bytes));
    ASSIGN_OR_RETURN(const std::string manifest, Read(header.manifest_bytes));
    if (ChecksumOf(net::BytesOf(manifest)) != header.manifest_checksum) return Damaged();
    checksum.Add(net::BytesOf(header_bytes));
    checksum.Add(net::BytesOf(manifest));
    return DecodeManifest(manifest);
  }

  absl::Status Fill(Cursor& cursor) {
    while (!cursor.done()) {
      if (cancellation_.cancelled()) return cancellation_.status();
      ASSIGN_OR_RETURN(const size_t got, connection_.Receive(cursor.Next()));
      cursor.Advance(got);
      received_ += got;
      if (got == 0) RETURN_IF_ERROR(net::WaitFor(connection_.socket(), POLLIN, cancellation_));
    }
    return absl::OkStatus();
  }

  const net::Connection connection_;
  const net::Cancellation& cancellation_;
  std::atomic<uint64_t>& received_;
};

}  // namespace

absl::StatusOr<Snapshot> FetchSnapshot(const net::ConnectionKey& key, const net::Peer& donor,
                                       const net::Cancellation& cancellation,
                                       std::atomic<uint64_t>& received) {
  ASSIGN_OR_RETURN(
      net::Connection connection,
      net::ConnectToPeer(key, donor, cancellation, net::AdmissionWait::kUntilCancelled));
  try {
    absl::StatusOr<Snapshot> snapshot =
        Download(std::move(connection), cancellation, received).Run();
    if (snapshot.ok()) return snapshot;
    if (cancellation.cancelled()) return cancellation.status();
    if (absl::IsResourceExhausted(snapshot.status())) return snapshot;
    return net::LinkError(donor, snapshot.status());
  } catch (const std::bad_alloc&) {
    return base::NoMemoryFor("the list of the donor's state");
  }
}

}  // namespace lightship::client
