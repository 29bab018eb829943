// What carries a link's bytes: the markers between slices, and TLS.

#include <sys/socket.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "lib/base/invariant.h"
#include "lib/net/connection.h"
#include "lib/net/slices.h"
#include "lib/net/wire.h"
#include "tests/fuzz/choices.h"

namespace lightship::fuzz {
namespace {

// Takes a cursor to the end of its slice. Returns where the marker goes.
std::span<iovec> SkipToMarker(net::SliceCursor& cursor, Choices& choose) {
  static std::array<char, (size_t{1} << net::kLongestSliceLog2) + 1> plenty;
  const std::array<iovec, 1> pieces = {{{plenty.data(), plenty.size()}}};
  const size_t left = cursor.Next(pieces, 0).front().iov_len;
  INVARIANT(left < plenty.size());
  const size_t first = choose.Number(left) % left;
  INVARIANT(*cursor.Advance(first) == first && *cursor.Advance(left - first) == left - first);
  return cursor.Next(pieces, 0);
}

// A receiver follows a sender's markers. Whatever else it accepts keeps it within its limits.
void FuzzSlices(Choices& choose) {
  net::SliceCursor sender(/*sliced=*/true);
  net::SliceCursor receiver(/*sliced=*/true);
  for (bool sound = true; !choose.empty();) {
    sender.Choose(1 + static_cast<int>(choose.Below(net::kMaxFlows)));
    const iovec sent = SkipToMarker(sender, choose).front();
    const iovec into = SkipToMarker(receiver, choose).front();
    const std::string good(static_cast<char*>(sent.iov_base), sent.iov_len);
    std::string bytes = choose.Below(16) == 0 ? choose.Damage(good) : good;
    bytes.resize(into.iov_len);
    bytes.copy(static_cast<char*>(into.iov_base), bytes.size());
    sound = sound && bytes == good;
    const int named = receiver.flows_named();
    INVARIANT(*sender.Advance(good.size()) == 0 && *receiver.Advance(1) == 0);
    if (!receiver.Advance(1).ok()) return INVARIANT(!sound);
    INVARIANT(receiver.flow() <= named && receiver.flow() < net::kMaxFlows);
    INVARIANT(!sound || receiver.flow() == sender.flow());
  }
}

// One end of an encrypted connection, and the far end of its socket.
struct End {
  explicit End(net::Connection::Role role) {
    const net::ConnectionKey key = {.secret = "the secret", .self = "a/0", .encrypt = true};
    std::array<int, 2> pair = {};
    INVARIANT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.data()) == 0);
    wire = net::Descriptor(pair[1]);
    const net::Hello hello = net::MakeHello(key, "b/0", std::string(net::kNonceBytes, 'n'));
    connection = net::Connection::Make(net::Descriptor(pair[0]), role, hello, key).value();
  }

  net::Connection connection;
  net::Descriptor wire;
};

template <typename Source>
std::string Available(const Source& source) {
  std::string bytes(4096, '\0');
  bytes.resize(net::ReceiveSome(source, net::WritableBytesOf(bytes)).value_or(0));
  return bytes;
}

// One flight is damaged on its way. Only the very bytes that were sent may come out.
void FuzzTls(Choices& choose) {
  const End caller(net::Connection::Role::kInitiator);
  const End callee(net::Connection::Role::kAcceptor);
  size_t flights_until_damage = choose.Below(5);
  bool sound = true;
  const auto pass = [&](const End& from, const End& to) {
    const std::string good = Available(from.wire);
    const std::string bytes = flights_until_damage-- == 0 ? choose.InPlaceOf(good) : good;
    sound = sound && bytes == good;
    net::SendSome(to.wire, net::BytesOf(bytes)).IgnoreError();
  };
  const auto done = [](const End& end) { return end.connection.Handshake().value_or(1) == 0; };
  INVARIANT(!done(caller));
  pass(caller, callee);
  INVARIANT(!done(callee));
  pass(callee, caller);
  const bool caller_done = done(caller);
  pass(caller, callee);
  if (!done(callee)) return INVARIANT(!sound);
  INVARIANT(caller_done);

  const std::vector<std::string> records = {"gradients", "and state"};
  for (const std::string& record : records) {
    INVARIANT(*net::SendSome(caller.connection, net::BytesOf(record)) == record.size());
  }
  pass(caller, callee);
  const std::string got = Available(callee.connection);
  INVARIANT(got == records[0] + records[1] || (!sound && (got.empty() || got == records[0])));
}

}  // namespace
}  // namespace lightship::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fuzz = lightship::fuzz;
  fuzz::Choices choose(data, size);
  choose.Below(2) == 0 ? fuzz::FuzzSlices(choose) : fuzz::FuzzTls(choose);
  return 0;
}
