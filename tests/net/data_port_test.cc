#include "lib/net/data_port.h"
#include "lib/net/connect.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <ctime>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "lib/net/handshake.h"
#include "lib/net/resolve.h"
#include "lib/net/wire.h"
#include "tests/support/loopback.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::net {
namespace {

using namespace std::chrono_literals;
using test::Fails;
using test::Require;

ConnectionKey ConnectionKeyOf(std::string self, uint64_t epoch = 5,
                              Purpose purpose = Purpose::kLane) {
  return {"job",   epoch,           "secret " + std::to_string(epoch),
          purpose, std::move(self), test::kPatience};
}

int OptionOf(const Descriptor& socket, int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  test::RequireCall("getsockopt", getsockopt(socket.get(), level, name, &value, &size));
  return value;
}

// Holds every descriptor that the process may still open.
class DescriptorHog {
 public:
  DescriptorHog() {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit low = {128, before_.rlim_max};
    test::RequireCall("setrlimit", setrlimit(RLIMIT_NOFILE, &low));
    for (auto event = MakeEvent(); event.ok(); event = MakeEvent()) {
      held_.push_back(*std::move(event));
    }
  }
  ~DescriptorHog() { setrlimit(RLIMIT_NOFILE, &before_); }

  void ReleaseOne() { held_.pop_back(); }

 private:
  rlimit before_ = {};
  std::vector<Descriptor> held_;
};

// Rank a/0 connects to b/0, whose data port has opened epoch 5.
class DataPortTest : public testing::Test {
 protected:
  DataPortTest() { Start("127.0.0.1"); }

  void Start(const std::string& host, PendingLimits limits = {.max_wait = 1h}) {
    port_ = Require(DataPort::Listen({host, 0}, limits));
    port_->Open(ConnectionKeyOf("b/0"));
    b_.address = port_->address().ToString();
  }

  absl::StatusOr<Connection> Connect(const ConnectionKey& key = ConnectionKeyOf("a/0")) {
    return ConnectToPeer(key, b_, cancellation_);
  }

  Connection Accept(const ConnectionKey& key = ConnectionKeyOf("b/0")) {
    return Require(port_->Accept(key, a_, cancellation_));
  }

  // These three take a Connection, or a socket that was made by hand.
  void Send(const auto& socket, const std::string& bytes) {
    Require(SendAll(socket, BytesOf(bytes), cancellation_));
  }

  absl::StatusOr<std::string> Receive(const auto& socket, size_t count) {
    std::string bytes(count, '\0');
    RETURN_IF_ERROR(
        ReceiveAll(socket, WritableBytesOf(bytes), cancellation_, Clock::now() + test::kPatience));
    return bytes;
  }

  void ExpectLinked(const auto& one, const auto& other) {
    Send(one, "ping");
    Send(other, "pong");
    EXPECT_EQ(Require(Receive(other, 4)), "ping");
    EXPECT_EQ(Require(Receive(one, 4)), "pong");
  }

  void ExpectConnectingWorks() {
    const Connection connected = Require(Connect());
    ExpectLinked(connected, Accept());
  }

  // A connection made by hand, which has sent `bytes`.
  Descriptor ConnectAndSend(const std::string& bytes) {
    Descriptor socket = test::ConnectToLoopback(port_->address().port);
    Send(socket, bytes);
    return socket;
  }

  static std::string HelloFor(uint64_t epoch, char nonce = 'n') {
    return EncodeHello(
        MakeHello(ConnectionKeyOf("a/0", epoch), "b/0", std::string(kNonceBytes, nonce)));
  }

  Outcome OutcomeOn(const Descriptor& socket) {
    return DecodeReply(Require(Receive(socket, kReplyBytes))).value().outcome;
  }

  // Connections are taken in order, so the earlier ones have been seen once this is turned away.
  void CatchUp() { ASSERT_EQ(OutcomeOn(ConnectAndSend(HelloFor(1))), Outcome::kPastEpoch); }

  Cancellation cancellation_;
  std::unique_ptr<DataPort> port_;
  const Peer a_ = {"a", 0};
  Peer b_ = {"b", 0};
};

TEST_F(DataPortTest, AnswersALinkTestWithItsOwnKeyWhateverEpochIsOpen) {
  port_->AnswerLinkTests(ConnectionKeyOf("b/0", 0, Purpose::kLinkTest));
  ConnectionKey key = ConnectionKeyOf("a/0", 0, Purpose::kLinkTest);
  EXPECT_OK(TestLink(key, b_, cancellation_));
  ExpectConnectingWorks();
  port_->Open(ConnectionKeyOf("b/0", 6));
  EXPECT_OK(TestLink(key, b_, cancellation_));
  key.secret = "a guess";
  EXPECT_FALSE(TestLink(key, b_, cancellation_).ok());
}

TEST_F(DataPortTest, AConnectionIsAdmittedBeforeAnyoneAcceptsIt) {
  Connection connected = Require(Connect());
  Send(connected, "last words");
  connected = {};
  const std::optional<Connection> accepted = port_->TryAccept(ConnectionKeyOf("b/0"), a_, nullptr);
  EXPECT_EQ(Require(Receive(accepted.value(), 10)), "last words");
}

TEST_F(DataPortTest, WorksOnIpv6AndByName) {
  Start("::1");
  EXPECT_THAT(b_.address, testing::StartsWith("[::1]:"));
  EXPECT_EQ(Require(LocalHostFor(port_->address())), "::1");
  ExpectConnectingWorks();
  Start("127.0.0.1");
  b_.address = "localhost:" + std::to_string(port_->address().port);
  ExpectConnectingWorks();
}

TEST_F(DataPortTest, BothEndsAreTuned) {
  const Connection connected = Require(Connect());
  const Connection accepted = Accept();
  for (const Descriptor* socket : {&connected.socket(), &accepted.socket()}) {
    EXPECT_TRUE(fcntl(socket->get(), F_GETFD) & FD_CLOEXEC);
    EXPECT_TRUE(fcntl(socket->get(), F_GETFL) & O_NONBLOCK);
    EXPECT_TRUE(OptionOf(*socket, SOL_SOCKET, SO_KEEPALIVE));
    const auto tcp = [&](int name) { return OptionOf(*socket, IPPROTO_TCP, name); };
    EXPECT_TRUE(tcp(TCP_NODELAY));
    EXPECT_LE(tcp(TCP_KEEPIDLE) + tcp(TCP_KEEPINTVL) * tcp(TCP_KEEPCNT), 30);
    EXPECT_EQ(tcp(TCP_USER_TIMEOUT), 0);
  }
}

TEST_F(DataPortTest, ListensNowhereElse) {
  // This would clash with a listener on every interface.
  EXPECT_OK(DataPort::Listen({"127.0.0.2", port_->address().port}));
}

TEST_F(DataPortTest, ExplainsWhyItCannotListen) {
  const auto again = DataPort::Listen(port_->address());
  EXPECT_THAT(again, Fails(absl::StatusCode::kFailedPrecondition,
                           b_.address + ": the port is in use; stop what is using it"));
  EXPECT_THAT(DataPort::Listen({.path = "a.sock"}),
              Fails(absl::StatusCode::kInvalidArgument, "give a host and a port"));
}

TEST_F(DataPortTest, ConnectionsGoToTheirOwnPurposeAndPeerInOrder) {
  const Connection other_peer = Require(Connect(ConnectionKeyOf("a/1")));
  const Connection heal = Require(Connect(ConnectionKeyOf("a/0", 5, Purpose::kHeal)));
  const Connection first = Require(Connect());
  const Connection second = Require(Connect());
  EXPECT_FALSE(port_->TryAccept(ConnectionKeyOf("b/0", 4), a_, nullptr));
  ExpectLinked(first, Accept());
  ExpectLinked(second, Accept());
  ExpectLinked(heal, Accept(ConnectionKeyOf("b/0", 5, Purpose::kHeal)));
  ExpectLinked(other_peer, port_->TryAccept(ConnectionKeyOf("b/0"), {"a", 1}, nullptr).value());
}

TEST_F(DataPortTest, TryAcceptWakesItsCallerAndLetsGo) {
  const auto wake = std::make_shared<const Descriptor>(Require(MakeEvent()));
  EXPECT_FALSE(port_->TryAccept(ConnectionKeyOf("b/0"), a_, wake));
  EXPECT_TRUE(IsDeadlineExceeded(WaitFor(*wake, POLLIN, cancellation_, Clock::now())));
  const Connection connected = Require(Connect());
  EXPECT_OK(WaitFor(*wake, POLLIN, cancellation_, Clock::now() + test::kPatience));
  EXPECT_TRUE(port_->TryAccept(ConnectionKeyOf("b/0"), a_, wake));
  EXPECT_EQ(wake.use_count(), 1);

  Drain(*wake);
  EXPECT_FALSE(port_->TryAccept(ConnectionKeyOf("b/0", 6), a_, wake));
  port_->Open(ConnectionKeyOf("b/0", 6));
  EXPECT_OK(WaitFor(*wake, POLLIN, cancellation_, Clock::now()));
  EXPECT_EQ(wake.use_count(), 1);
}

TEST_F(DataPortTest, ARefusalSaysWhyAndBlamesThePeer) {
  ConnectionKey other_job = ConnectionKeyOf("a/0", 6);
  other_job.job = "another";
  ConnectionKey other_secret = ConnectionKeyOf("a/0");
  other_secret.secret = "guess";
  EXPECT_THAT(Connect(other_job), Fails(absl::StatusCode::kUnavailable, "another job"));
  EXPECT_THAT(Connect(other_secret), Fails(absl::StatusCode::kUnavailable, "another secret"));
  EXPECT_THAT(Connect(ConnectionKeyOf("a/0", 4)),
              Fails(absl::StatusCode::kUnavailable, "a later epoch"));
  b_.rank = 1;
  const absl::Status status = Connect().status();
  EXPECT_THAT(status, Fails(absl::StatusCode::kUnavailable,
                            "the link to b/1 (" + b_.address + ") failed: another"));
  EXPECT_EQ(SuspectOf(status), "b");
  EXPECT_EQ(SuspectOf(absl::UnavailableError("other")), "");
  EXPECT_FALSE(port_->TryAccept(ConnectionKeyOf("b/0"), a_, nullptr));
}

TEST_F(DataPortTest, AHelloIsAdmittedOnce) {
  EXPECT_EQ(OutcomeOn(ConnectAndSend(HelloFor(5))), Outcome::kAdmitted);
  EXPECT_EQ(OutcomeOn(ConnectAndSend(HelloFor(5))), Outcome::kReplayed);
}

TEST_F(DataPortTest, AHelloMayComeInPieces) {
  const Descriptor slow = ConnectAndSend(HelloFor(5).substr(0, 3));
  CatchUp();
  Send(slow, HelloFor(5).substr(3));
  EXPECT_EQ(OutcomeOn(slow), Outcome::kAdmitted);
}

TEST_F(DataPortTest, ADeadPeerIsNotTriedAgain) {
  const test::ReservedPort dead;
  b_.address = dead.address();
  EXPECT_THAT(Connect(), Fails(absl::StatusCode::kUnavailable, "Connection refused"));
  b_.address = "no address";
  EXPECT_THAT(Connect(), Fails(absl::StatusCode::kUnavailable, "is not an address"));
}

TEST_F(DataPortTest, AnotherKindOfServerIsNamedAsSuch) {
  test::ReservedPort server;
  server.Listen();
  b_.address = server.address();
  auto connecting = std::async(std::launch::async, [&] { return Connect(); });
  const Descriptor accepted(accept(server.socket().get(), nullptr, nullptr));
  Send(accepted, "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n");
  EXPECT_THAT(connecting.get(), Fails(absl::StatusCode::kUnavailable, "not a Lightship rank"));
}

TEST_F(DataPortTest, AConnectionForAnEpochThatNeverOpensTimesOut) {
  ConnectionKey key = ConnectionKeyOf("a/0", 6);
  key.connect_timeout = 30ms;
  EXPECT_THAT(Connect(key), Fails(absl::StatusCode::kUnavailable, "no answer within 30 ms"));
  Start("127.0.0.1", {.max_awaiting_open = 0});
  EXPECT_THAT(Connect(key), Fails(absl::StatusCode::kUnavailable, "no answer within 30 ms"));
}

TEST_F(DataPortTest, CancellingEndsConnectingAndAccepting) {
  test::ReservedPort silent;
  silent.Listen();
  b_.address = silent.address();
  auto accepting = std::async(
      std::launch::async, [&] { return port_->Accept(ConnectionKeyOf("b/0"), a_, cancellation_); });
  auto connecting = std::async(std::launch::async, [&] { return Connect(); });
  EXPECT_OK(WaitFor(silent.socket(), POLLIN, cancellation_));
  cancellation_.Cancel(absl::AbortedError("verdict"));
  EXPECT_EQ(connecting.get().status(), absl::AbortedError("verdict"));
  EXPECT_EQ(accepting.get().status(), absl::AbortedError("verdict"));
}

TEST_F(DataPortTest, EarlyConnectionsWaitForTheirEpoch) {
  const Descriptor skipped = ConnectAndSend(HelloFor(6));
  const Descriptor next = ConnectAndSend(HelloFor(7));
  const Descriptor later = ConnectAndSend(HelloFor(8));
  CatchUp();
  port_->Open(ConnectionKeyOf("b/0", 7));
  EXPECT_EQ(OutcomeOn(skipped), Outcome::kPastEpoch);
  EXPECT_EQ(OutcomeOn(next), Outcome::kAdmitted);
  ExpectLinked(next, Accept(ConnectionKeyOf("b/0", 7)));
  port_->Open(ConnectionKeyOf("b/0", 8));
  EXPECT_EQ(OutcomeOn(later), Outcome::kAdmitted);
}

TEST_F(DataPortTest, OnlyAnotherEpochClosesUnclaimedConnections) {
  const Connection kept = Require(Connect());
  const Connection dropped = Require(Connect());
  port_->Open(ConnectionKeyOf("b/0", 5, Purpose::kHeal));
  const Connection claimed = Accept();
  port_->Open(ConnectionKeyOf("b/0", 6));
  EXPECT_THAT(Receive(dropped, 1), Fails(absl::StatusCode::kUnavailable, "closed"));
  ExpectLinked(kept, claimed);
}

TEST_F(DataPortTest, APendingConnectionThatClosesFreesItsPlace) {
  Start("127.0.0.1", {.max_awaiting_open = 2, .max_wait = 1h});
  const Descriptor oldest = ConnectAndSend(HelloFor(6, 'a'));
  const Descriptor quitter = ConnectAndSend(HelloFor(6, 'b'));
  shutdown(quitter.get(), SHUT_WR);
  EXPECT_THAT(Receive(quitter, 1), Fails(absl::StatusCode::kUnavailable, "closed"));
  const Descriptor newest = ConnectAndSend(HelloFor(6, 'c'));
  CatchUp();
  port_->Open(ConnectionKeyOf("b/0", 6));
  EXPECT_EQ(OutcomeOn(oldest), Outcome::kAdmitted);
  EXPECT_EQ(OutcomeOn(newest), Outcome::kAdmitted);
}

TEST_F(DataPortTest, PendingConnectionsAreBoundedInNumber) {
  Start("127.0.0.1", {.max_awaiting_hello = 1, .max_awaiting_open = 1, .max_wait = 1h});
  for (const std::string& bytes : {std::string(), HelloFor(6)}) {
    const Descriptor oldest = ConnectAndSend(bytes);
    const Descriptor newest = ConnectAndSend(bytes);
    EXPECT_EQ(OutcomeOn(oldest), Outcome::kTryAgain);
  }
}

TEST_F(DataPortTest, PendingConnectionsAreBoundedInTime) {
  Start("127.0.0.1", {.max_wait = 20ms});
  EXPECT_EQ(OutcomeOn(ConnectAndSend("")), Outcome::kTryAgain);
  EXPECT_EQ(OutcomeOn(ConnectAndSend(HelloFor(6))), Outcome::kTryAgain);
}

TEST_F(DataPortTest, AnEvictedPeerStillGetsIn) {
  Start("127.0.0.1", {.max_awaiting_open = 1, .max_wait = 1h});
  const Descriptor first = ConnectAndSend(HelloFor(99));
  CatchUp();
  auto connecting =
      std::async(std::launch::async, [&] { return Connect(ConnectionKeyOf("a/0", 6)); });
  EXPECT_EQ(OutcomeOn(first), Outcome::kTryAgain);
  // This one pushes the peer out, and is pushed out in turn when the peer comes back.
  EXPECT_EQ(OutcomeOn(ConnectAndSend(HelloFor(99))), Outcome::kTryAgain);
  port_->Open(ConnectionKeyOf("b/0", 6));
  const Connection connected = Require(connecting.get());
  ExpectLinked(connected, Accept(ConnectionKeyOf("b/0", 6)));
}

TEST_F(DataPortTest, StrayBytesAreDropped) {
  EXPECT_THAT(Receive(ConnectAndSend("GET / HTTP/1.1\r\n\r\n"), 1),
              Fails(absl::StatusCode::kUnavailable, ""));
  EXPECT_THAT(Receive(ConnectAndSend("LSHI\x01" + std::string(500, '\xff')), 1),
              Fails(absl::StatusCode::kUnavailable, ""));
  EXPECT_EQ(OutcomeOn(ConnectAndSend("LSHI\x02")), Outcome::kOtherVersion);
  ExpectConnectingWorks();
}

TEST_F(DataPortTest, AFloodDisplacesNobody) {
  Start("127.0.0.1", {.max_awaiting_hello = 4, .max_awaiting_open = 4});
  const Connection before = Require(Connect());
  auto flood = std::async(std::launch::async, [&] {
    std::vector<Descriptor> held;
    const std::vector<std::string> openings = {"", "LSH", "junk", HelloFor(99)};
    for (size_t i = 0; i < 400; ++i) {
      held.push_back(test::ConnectToLoopback(port_->address().port));
      SendSome(held.back(), BytesOf(openings[i % openings.size()])).IgnoreError();
    }
    return held;
  });
  for (int i = 0; i < 20; ++i) EXPECT_OK(Connect(ConnectionKeyOf("c/" + std::to_string(i))));
  flood.wait();
  ExpectLinked(before, Accept());
  ExpectConnectingWorks();
}

TEST_F(DataPortTest, OutOfDescriptorsItBacksOffAndThenCarriesOn) {
  ExpectConnectingWorks();
  const Endpoint target = Require(Resolve(port_->address())).front();
  const Descriptor stray(socket(AF_INET, SOCK_STREAM, 0));
  const Descriptor peer(socket(AF_INET, SOCK_STREAM, 0));
  absl::Status connecting;
  std::clock_t spent = 0;
  absl::StatusOr<std::string> to_stray;
  absl::StatusOr<std::string> to_peer;
  {
    DescriptorHog hog;
    connecting = Connect().status();
    test::RequireCall("connect", connect(stray.get(), target.get(), target.length));
    const std::clock_t start = std::clock();
    std::this_thread::sleep_for(300ms);  // The span over which processor time is measured.
    spent = std::clock() - start;
    // The stray takes the one descriptor, and must give it up.
    hog.ReleaseOne();
    test::RequireCall("connect", connect(peer.get(), target.get(), target.length));
    Send(peer, HelloFor(5));
    to_stray = Receive(stray, kReplyBytes);
    to_peer = Receive(peer, kReplyBytes);
  }
  EXPECT_THAT(connecting, Fails(absl::StatusCode::kResourceExhausted, "ulimit -n"));
  EXPECT_EQ(SuspectOf(connecting), "");
  EXPECT_LT(spent, CLOCKS_PER_SEC / 20);
  EXPECT_EQ(Require(to_stray), EncodeRefusal(Outcome::kTryAgain));
  EXPECT_EQ(DecodeReply(Require(to_peer)).value().outcome, Outcome::kAdmitted);
}

}  // namespace
}  // namespace lightship::net
