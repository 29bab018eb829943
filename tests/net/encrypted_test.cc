// Data connections under TLS.

#include <poll.h>

#include <future>
#include <string>
#include <vector>

#include "lib/net/connect.h"
#include "lib/net/tls_session.h"
#include "lib/net/wire.h"
#include "tests/support/proxied_rank.h"
#include "tests/support/status_matchers.h"

namespace lightship::net {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Require;
using Way = test::TcpProxy::Direction;

class Encrypted : public testing::Test {
 protected:
  absl::StatusOr<Connection> Call() { return ConnectToPeer(a_.key, b_.peer, cancellation_); }
  Connection Answer() { return Require(b_.port->Accept(b_.key, a_.peer, cancellation_)); }

  absl::StatusOr<std::string> Read(const Connection& connection, size_t count) {
    std::string bytes(count, '\0');
    RETURN_IF_ERROR(ReceiveAll(connection, WritableBytesOf(bytes), cancellation_));
    return bytes;
  }

  uint64_t passed(Way way) const { return b_.proxy.passed(way).back(); }

  test::ProxiedRank a_{"a", /*encrypt=*/true};
  test::ProxiedRank b_{"b", /*encrypt=*/true};
  Cancellation cancellation_;
};

TEST_F(Encrypted, CarriesMoreThanTheSocketsHoldBothWaysAndShowsNoneOfIt) {
  ASSERT_OK(TlsSession::Prepare());
  b_.proxy.Record();
  const Connection caller = Require(Call());
  const Connection callee = Answer();
  const std::string bytes = test::SeededBytes((9 << 20) + 1, 1);
  for (const auto& [from, to] : {std::pair(&caller, &callee), std::pair(&callee, &caller)}) {
    auto sent = std::async(std::launch::async, [&, from = from] {
      return SendAll(*from, BytesOf(bytes), cancellation_);
    });
    EXPECT_TRUE(Require(Read(*to, bytes.size())) == bytes);
    EXPECT_OK(sent.get());
  }
  EXPECT_FALSE(b_.proxy.Carried(bytes.substr(100, 16)));
  EXPECT_FALSE(b_.proxy.Carried(a_.key.secret));
}

TEST_F(Encrypted, BytesThatTlsHoldsAreReadWithoutMoreFromTheSocket) {
  const Connection caller = Require(Call());
  const Connection callee = Answer();
  ASSERT_OK(SendAll(caller, BytesOf("one record"), cancellation_));
  EXPECT_EQ(Require(Read(callee, 4)), "one ");
  EXPECT_EQ(Require(Read(callee, 6)), "record");
}

TEST_F(Encrypted, AllThatCountsAsSentArrivesWithNoFurtherCall) {
  const Connection caller = Require(Call());
  const Connection callee = Answer();
  const std::string bytes = test::SeededBytes(100'000, 2);
  size_t total = 0;
  for (size_t sent = bytes.size(); sent == bytes.size(); total += sent) {
    sent = Require(SendSome(caller, BytesOf(bytes)));
  }
  EXPECT_EQ(Require(Read(callee, total)).back(), bytes[(total - 1) % bytes.size()]);
}

TEST_F(Encrypted, AnEndInTheClearAndOneThatEncryptsRefuseEachOther) {
  a_.key.encrypt = false;
  EXPECT_THAT(Call(), Fails(StatusCode::kUnavailable, "another secret"));
  std::swap(a_.key.encrypt, b_.key.encrypt);
  b_.port->Open(b_.key);
  EXPECT_THAT(Call(), Fails(StatusCode::kUnavailable, "another secret"));
}

TEST_F(Encrypted, AChangedByteFailsTheReceiverForGoodAndNeverReachesIt) {
  const std::string bytes(40'000, 'x');
  // The type of a record, its version, its content, its tag, and the record after it.
  for (const uint64_t offset : {0, 1, 5, 9000, 16'400, 20'000}) {
    const Connection caller = Require(Call());
    const Connection callee = Answer();
    b_.proxy.ChangeByteAt(Way::kToTarget, passed(Way::kToTarget) + offset);
    ASSERT_OK(SendAll(caller, BytesOf(bytes), cancellation_));
    std::string got(bytes.size(), 'x');
    EXPECT_THAT(ReceiveAll(callee, WritableBytesOf(got), cancellation_),
                Fails(StatusCode::kUnavailable, "TLS failed"))
        << offset;
    EXPECT_TRUE(got == bytes) << offset;
    EXPECT_FALSE(Read(callee, 1).ok());
  }
}

TEST_F(Encrypted, AChangedByteInTheHandshakeMakesNoConnection) {
  b_.proxy.ChangeByteAt(Way::kToTarget, kHelloBytes + 20);
  EXPECT_THAT(Call(), Fails(StatusCode::kUnavailable, "b/0"));
  b_.proxy.ChangeByteAt(Way::kFromTarget, kReplyBytes + 20);
  EXPECT_THAT(Call(), Fails(StatusCode::kUnavailable, "TLS failed"));
  EXPECT_FALSE(b_.port->TryAccept(b_.key, a_.peer, nullptr));
}

TEST_F(Encrypted, AStalledHandshakeHoldsUpNobodyAndCanBeCancelled) {
  b_.proxy.StallAfter(Way::kToTarget, kHelloBytes + 20);
  Cancellation stop;
  auto stalled =
      std::async(std::launch::async, [&] { return ConnectToPeer(a_.key, b_.peer, stop).status(); });
  test::Await("the handshake to stall", [&] { return b_.proxy.stalled(); });
  const Peer direct = {"b", 0, b_.port->address().ToString()};
  const Connection caller = Require(ConnectToPeer(a_.key, direct, cancellation_));
  ASSERT_OK(SendAll(Answer(), BytesOf("hi"), cancellation_));
  EXPECT_EQ(Require(Read(caller, 2)), "hi");
  stop.Cancel(absl::AbortedError("a peer died"));
  EXPECT_THAT(stalled.get(), Fails(StatusCode::kAborted, "a peer died"));
}

TEST_F(Encrypted, AClosedPeerIsAnErrorAfterItsLastBytesAndNoSignal) {
  const Connection caller = Require(Call());
  ASSERT_OK(SendAll(Answer(), BytesOf("bye"), cancellation_));
  ASSERT_OK(WaitFor(caller.socket(), POLLRDHUP, cancellation_));
  std::string got(10, '\0');
  EXPECT_EQ(Require(ReceiveSome(caller, WritableBytesOf(got))), 3);
  EXPECT_THAT(Read(caller, 1), Fails(StatusCode::kUnavailable, "closed"));

  const Connection sender = Require(Call());
  Answer();
  test::Await("a send to fail", [&] { return !SendSome(sender, BytesOf("anyone?")).ok(); });
}

TEST_F(Encrypted, ASenderChangesItsKeyAfterManyRecords) {
  const Connection caller = Require(Call());
  const Connection callee = Answer();
  const uint64_t before = passed(Way::kToTarget);
  char byte = 'x';
  std::vector<iovec> pieces(TlsSession::kRecordsPerKey + 1, {&byte, 1});
  auto read = std::async(std::launch::async, [&] { return Read(callee, pieces.size()); });
  for (std::span<iovec> rest = pieces; !rest.empty();) {
    ASSERT_OK(WaitFor(caller.socket(), POLLOUT, cancellation_));
    rest = rest.subspan(Require(caller.Send(rest)));
  }
  EXPECT_TRUE(Require(read.get()) == std::string(pieces.size(), 'x'));
  // A record adds 22 bytes to its content, and the message that changes the key has 5.
  EXPECT_EQ(passed(Way::kToTarget) - before, pieces.size() * (22 + 1) + (22 + 5));
}

}  // namespace
}  // namespace lightship::net
