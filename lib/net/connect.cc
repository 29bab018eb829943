#include "lib/net/connect.h"

#include <poll.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/handshake.h"
#include "lib/net/tcp.h"
#include "lib/net/wire.h"

namespace lightship::net {
namespace {

constexpr Duration kRetryPause = std::chrono::milliseconds(10);

Time After(Duration timeout) {
  const Time now = Clock::now();
  return timeout >= kNever - now ? kNever : now + timeout;
}

absl::StatusOr<Reply> ExchangeHello(const Descriptor& socket, const Hello& hello,
                                    const Cancellation& cancellation, Time deadline) {
  // A peer may send a refusal and close before this send, so a failure here is ignored and the
  // reply decides.
  SendAll(socket, BytesOf(EncodeHello(hello)), cancellation, deadline).IgnoreError();
  std::string bytes(kReplyBytes, '\0');
  RETURN_IF_ERROR(ReceiveAll(socket, WritableBytesOf(bytes), cancellation, deadline));
  std::optional<Reply> reply = DecodeReply(bytes);
  if (!reply) {
    return absl::UnavailableError(
        "what is listening there is not a Lightship rank; check the peer's advertise setting");
  }
  return *std::move(reply);
}

absl::StatusOr<Connection> SetUp(Descriptor socket, const Hello& hello, const ConnectionKey& key,
                                 const Cancellation& cancellation, Time deadline) {
  ASSIGN_OR_RETURN(Connection connection,
                   Connection::Make(std::move(socket), Connection::Role::kInitiator, hello, key));
  while (true) {
    ASSIGN_OR_RETURN(const short events, connection.Handshake());
    if (events == 0) return connection;
    RETURN_IF_ERROR(WaitFor(connection.socket(), events, cancellation, deadline));
  }
}

absl::StatusOr<Connection> ConnectWithRetries(const ConnectionKey& key, const Peer& peer,
                                              const Cancellation& cancellation,
                                              AdmissionWait wait) {
  ASSIGN_OR_RETURN(const Address address, ParseAddress(peer.address));
  const Time deadline =
      wait == AdmissionWait::kUntilCancelled ? kNever : After(key.connect_timeout);
  while (true) {
    const Time connected_by = std::min(deadline, After(key.connect_timeout));
    ASSIGN_OR_RETURN(Descriptor socket, ConnectTcp(address, cancellation, connected_by));
    const Hello hello = MakeHello(key, peer.name(), base::RandomBytes(kNonceBytes));
    ASSIGN_OR_RETURN(const Reply reply, ExchangeHello(socket, hello, cancellation, deadline));
    if (reply.outcome != Outcome::kTryAgain) {
      RETURN_IF_ERROR(CheckReply(reply, hello, key.secret));
      return SetUp(std::move(socket), hello, key, cancellation, deadline);
    }
    const absl::Status pause = WaitFor({}, 0, cancellation, After(kRetryPause));
    if (cancellation.cancelled() || Clock::now() >= deadline) return pause;
  }
}

}  // namespace

absl::StatusOr<Connection> ConnectToPeer(const ConnectionKey& key, const Peer& peer,
                                         const Cancellation& cancellation, AdmissionWait wait) {
  absl::StatusOr<Connection> made = ConnectWithRetries(key, peer, cancellation, wait);
  if (made.ok()) return made;
  if (cancellation.cancelled()) return cancellation.status();
  if (absl::IsResourceExhausted(made.status())) return made;
  if (!absl::IsDeadlineExceeded(made.status())) return LinkError(peer, made.status());
  return LinkError(peer, absl::DeadlineExceededError(absl::StrCat(
                             "no answer within ", base::FormatDuration(key.connect_timeout),
                             "; check that ranks can reach each other's data ports")));
}

absl::Status TestLink(const ConnectionKey& key, const Peer& peer,
                      const Cancellation& cancellation) {
  ASSIGN_OR_RETURN(const Connection connection, ConnectToPeer(key, peer, cancellation));
  // The peer closes the connection after its last byte, and that is not seen before the bytes are.
  const absl::Status closed =
      WaitFor(connection.socket(), POLLRDHUP, cancellation, After(key.connect_timeout));
  if (!absl::IsDeadlineExceeded(closed)) return closed;
  return LinkError(peer, absl::DeadlineExceededError(absl::StrCat(
                             "small packets arrive, but large ones did not within ",
                             base::FormatDuration(key.connect_timeout),
                             "; check the MTU of both machines and of the network between them")));
}

}  // namespace lightship::net
