// Channels, batching, and what becomes of a stream that breaks the rules.
#include <google/protobuf/unknown_field_set.h>

#include <filesystem>
#include <iterator>
#include <list>
#include <optional>

#include "lib/protocol/common/limits.h"
#include "server/rpc/outbox.h"
#include "tests/server/server_fixture.h"
#include "tests/support/log_capture.h"
#include "tests/support/loopback.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Hangup;
using test::Heartbeat;
using test::Hello;
using test::RawClient;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

ptrdiff_t CountEntries(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

using StreamsTest = ServerFixture;

TEST_F(StreamsTest, ManyRanksOnOneStreamShareOneVerdict) {
  constexpr uint32_t kReplicas = 500;
  options_.log_events = false;
  Start();
  RawClient relay(address());
  relay.FormJob("job", kReplicas);
  const v1::Delivery delivery = relay.CommitRound();
  EXPECT_EQ(delivery.message().verdict().commits(), 1);
  EXPECT_EQ(delivery.channels_size(), kReplicas);
  ASSERT_EQ(server_->Status().size(), 1);
  EXPECT_EQ(server_->Status()[0].replicas.size(), kReplicas);
}

TEST_F(StreamsTest, AHangupLosesOneRankAndABrokenStreamLosesAll) {
  Start();
  std::optional<RawClient> relay(address());
  relay->FormJob("job", 3);
  relay->Send({Hangup(2)});
  relay->Await(Message::kVerdict);
  EXPECT_THAT(Heard(Kind::kLost), ElementsAre("r2"));
  relay.reset();
  AwaitEvents(Kind::kLost, 3);
  EXPECT_THAT(Heard(Kind::kLost), UnorderedElementsAre("r1", "r2", "r3"));
}

TEST_F(StreamsTest, AChannelIsHungUpAfterItsLastMessageAndTheStreamGoesOn) {
  Start();
  RawClient client(address());
  client.Send({Hello(7, /*job=*/"")});
  EXPECT_TRUE(client.Next().message().has_dismissal());
  const v1::Delivery hangup = client.Next();
  EXPECT_TRUE(hangup.has_hangup());
  EXPECT_THAT(hangup.channels(), ElementsAre(7));

  // The heartbeat and the hangup are for a closed channel. They are ignored, since a client may
  // send them before it reads our hangup.
  client.Send({Heartbeat(7), Hangup(7), Hello(8)});
  const v1::Delivery welcome = client.Next();
  EXPECT_TRUE(welcome.message().has_welcome());
  EXPECT_THAT(welcome.channels(), ElementsAre(8));
}

TEST_F(StreamsTest, CommitsAreNotLogged) {
  Start();
  RawClient client(address());
  client.FormJob("job", 1);
  const test::LogCapture log;
  for (int i = 0; i < 5; ++i) client.CommitRound();
  EXPECT_EQ(Heard(Kind::kCommitted).size(), 5);
  EXPECT_THAT(log.Lines(""), IsEmpty());
}

TEST_F(StreamsTest, StreamsTakeNoThreadsAndGiveTheirDescriptorsBack) {
  constexpr int kStreams = 200;
  Start();
  std::list<RawClient> clients;
  const auto connect = [&](int channel) {
    clients.emplace_back(address()).Send({Hello(channel)});
    clients.back().Await(Message::kWelcome);
  };
  connect(1);
  const ptrdiff_t threads = CountEntries("/proc/self/task");
  const ptrdiff_t descriptors = CountEntries("/proc/self/fd");
  for (int channel = 2; channel <= kStreams; ++channel) connect(channel);
  // gRPC adds a few timer threads as it sees fit.
  EXPECT_LT(CountEntries("/proc/self/task"), threads + kStreams / 10);
  clients.clear();
  test::Await("the sockets to close", [&] { return CountEntries("/proc/self/fd") < descriptors; });
}

// Each test has a healthy job beside it, which must go on committing.
class BadStreamTest : public ServerFixture {
 protected:
  void SetUp() override {
    options_.limits.max_streams = 3;
    options_.limits.max_channels = 2;
    options_.limits.max_queued_bytes = 100'000;
  }

  void StartWithBystander() {
    Start();
    bystander_.emplace(address());
    bystander_->FormJob("bystander", 1);
  }

  void TearDown() override {
    if (!bystander_) return;
    const v1::Verdict verdict = bystander_->CommitRound().message().verdict();
    EXPECT_EQ(verdict.commits(), 1);
    EXPECT_FALSE(verdict.has_ending());
  }

  absl::Status Outcome(const v1::SessionRequest& request) {
    RawClient client(address());
    client.Send(request);
    return client.Finish();
  }

  absl::Status Outcome(const std::vector<v1::RankMessage>& messages) {
    v1::SessionRequest request;
    request.mutable_messages()->Add(messages.begin(), messages.end());
    return Outcome(request);
  }

  std::optional<RawClient> bystander_;
};

// A request whose field `number` holds exactly these bytes.
v1::SessionRequest WithRawField(int number, const std::string& bytes) {
  v1::SessionRequest request;
  v1::SessionRequest::GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(number,
                                                                                          bytes);
  return request;
}

TEST_F(BadStreamTest, MalformedMessages) {
  StartWithBystander();
  const auto malformed = Fails(StatusCode::kInvalidArgument, "malformed");
  EXPECT_THAT(Outcome(WithRawField(1, "\xff\xff\xff")), malformed);
  EXPECT_THAT(Outcome({v1::RankMessage()}), malformed);
}

TEST_F(BadStreamTest, MergedMessagesThatDoNotAddUp) {
  StartWithBystander();
  v1::RankMessage hangups = Hangup(1);
  hangups.add_more_channels(2);
  EXPECT_THAT(Outcome({Hello(1, "a"), hangups}),
              Fails(StatusCode::kInvalidArgument, "more_channels"));

  RawClient client(address());
  v1::RankMessage one_short = Heartbeat(1);
  one_short.add_more_channels(2);
  one_short.mutable_report()->mutable_figures()->add_heal_bytes(0);
  client.Send({Hello(1, "b")});
  EXPECT_TRUE(client.Await(Message::kWelcome).may_merge());
  client.Send({one_short});
  EXPECT_THAT(client.Await(Message::kDismissal).message().dismissal().text(),
              testing::HasSubstr("figures"));
}

TEST_F(BadStreamTest, MessagesOutOfOrder) {
  StartWithBystander();
  const auto unopened = Fails(StatusCode::kFailedPrecondition, "send a Hello first");
  EXPECT_THAT(Outcome({Heartbeat(0)}), unopened);
  EXPECT_THAT(Outcome({Hello(1, "a"), Hangup(2)}), unopened);
  EXPECT_THAT(Outcome({Hello(1, "b"), Hello(1, "b")}),
              Fails(StatusCode::kFailedPrecondition, "open already"));
}

TEST_F(BadStreamTest, OnlyAMessageOverTheLimitIsTooLarge) {
  StartWithBystander();
  constexpr size_t kFieldOverhead = 5;
  std::string padding(protocol::kMaxMessageBytes - kFieldOverhead, 'x');
  RawClient client(address());
  client.Send(WithRawField(15, padding));
  client.FormJob("job", 1);
  client.Send(WithRawField(15, padding + "x"));
  EXPECT_THAT(client.Finish(), Fails(StatusCode::kResourceExhausted, "larger than max"));
  AwaitEvents(Kind::kLost, 1);
}

TEST_F(BadStreamTest, TooManyChannels) {
  StartWithBystander();
  EXPECT_THAT(Outcome({Hello(1), Hello(2), Hello(3)}),
              Fails(StatusCode::kResourceExhausted, "at most 2 ranks"));
}

TEST_F(BadStreamTest, TooManyStreams) {
  StartWithBystander();
  RawClient second(address());
  second.FormJob("second", 1);
  std::optional<RawClient> third(address());
  third->FormJob("third", 1);
  EXPECT_THAT(Outcome({Hello(1)}), Fails(StatusCode::kResourceExhausted, "3 streams"));
  third.reset();
  test::Await("room for a stream",
              [&] { return absl::IsFailedPrecondition(Outcome({Hangup(1)})); });
}

// The healthy job's stream is silent for just as long, apart from its pings, and must not time out.
TEST_F(BadStreamTest, AStreamWithNoRankTimesOut) {
  options_.limits.idle_timeout = std::chrono::seconds(2);
  StartWithBystander();
  RawClient mute(address());
  RawClient emptied(address());
  emptied.Send({Hello(1), Hangup(1)});
  const auto idle = Fails(StatusCode::kDeadlineExceeded, "no rank for 2 s");
  EXPECT_THAT(mute.Finish(), idle);
  EXPECT_THAT(emptied.Finish(), idle);
}

TEST_F(BadStreamTest, ASlowReaderIsClosedAndAPromptOneIsNot) {
  StartWithBystander();
  const std::vector<v1::RankMessage> heartbeats(500, Heartbeat(1));
  RawClient client(address());
  client.FormJob("job", 1);
  for (size_t bytes = 0; bytes < 2 * options_.limits.max_queued_bytes;) {
    client.Send(heartbeats);
    for (size_t i = 0; i < heartbeats.size(); ++i) bytes += client.Next().ByteSizeLong();
  }
  EXPECT_THAT(Heard(Kind::kLost), IsEmpty());

  test::Await("the reader to be dropped", [&] {
    client.Send(heartbeats);
    server_->Status();  // Lets the server catch up.
    return !Heard(Kind::kLost).empty();
  });
  EXPECT_THAT(client.Finish(), Fails(StatusCode::kResourceExhausted, "reads too slowly"));
}

TEST_F(BadStreamTest, BytesThatAreNotGrpc) {
  const test::ReservedPort port;
  options_.listen = {port.address()};
  StartWithBystander();
  const net::Descriptor socket = test::ConnectToLoopback(port.port());
  const std::string request = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
  const net::Cancellation never;
  ASSERT_OK(net::SendAll(socket, std::as_bytes(std::span(request)), never));
  std::vector<std::byte> answer(1 << 16);
  EXPECT_THAT(net::ReceiveAll(socket, answer, never), Fails(StatusCode::kUnavailable, ""));
}

TEST(OutboxTest, PacksDeliveriesInOrderUpToTheLimit) {
  Outbox outbox;
  for (int i = 0; i < 5; ++i) {
    v1::SessionResponse response;
    v1::Delivery& delivery = *response.add_deliveries();
    delivery.add_channels(i);
    delivery.mutable_message()->mutable_quorum()->set_secret(
        std::string(protocol::kMaxMessageBytes / 4, 'x'));
    outbox.Add(response);
  }
  std::vector<std::vector<uint64_t>> batches;
  while (!outbox.empty()) {
    v1::SessionResponse response;
    ASSERT_TRUE(response.ParseFromString(outbox.Take()));
    auto& channels = batches.emplace_back();
    for (const v1::Delivery& delivery : response.deliveries()) {
      channels.push_back(delivery.channels(0));
    }
  }
  EXPECT_THAT(batches, ElementsAre(ElementsAre(0, 1, 2), ElementsAre(3, 4)));
  EXPECT_EQ(outbox.bytes(), 0);
}

}  // namespace
}  // namespace lightship::server
