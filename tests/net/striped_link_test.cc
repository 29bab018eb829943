#include "lib/net/striped_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>
#include <string>

#include "tests/support/proxied_rank.h"
#include "tests/support/status_matchers.h"

namespace lightship::net {
namespace {

using test::Require;

// The parameter is `encrypt`.
class Striped : public testing::TestWithParam<bool> {
 protected:
  static constexpr auto kInward = test::TcpProxy::Direction::kToTarget;

  void Link(bool sliced = true) {
    at_a_.emplace(*a_.port, a_.key, b_.peer, sliced, wake_);
    at_b_.emplace(*b_.port, b_.key, a_.peer, sliced, wake_);
    Require(at_a_->Connect(never_));
  }

  // Sends seeded bytes in two pieces. It waits just as the header says that a caller may.
  absl::Status Carry(StripedLink& from, StripedLink& to, size_t count) {
    std::string bytes = test::SeededBytes(count, ++seed_);
    std::string got(count, '\0');
    const auto rest = [](std::string& all, size_t at) {
      const size_t middle = std::max(at, all.size() / 3);
      return std::array<iovec, 2>{
          {{all.data() + at, middle - at}, {all.data() + middle, all.size() - middle}}};
    };
    for (size_t sent = 0, received = 0; received < count;) {
      Drain(*wake_);
      ASSIGN_OR_RETURN(const size_t out, from.Send(rest(bytes, sent)));
      ASSIGN_OR_RETURN(const size_t in, to.Receive(rest(got, received)));
      sent += out;
      received += in;
      std::array<pollfd, 3> fds = {{{sent < count ? from.send_socket() : -1, POLLOUT, 0},
                                    {to.receive_socket(), POLLIN, 0},
                                    {wake_->get(), POLLIN, 0}}};
      if (received < count &&
          poll(fds.data(), fds.size(), PollTimeout(Clock::now() + test::kPatience)) == 0) {
        return absl::DeadlineExceededError("the link stands still");
      }
    }
    return got == bytes ? absl::OkStatus() : absl::DataLossError("other bytes arrived");
  }

  void Spread(StripedLink& from, StripedLink& to, int flows) {
    test::Await("the change", [&] {
      Require(Carry(from, to, 300'001));
      return from.Spread(flows);
    });
  }

  // How many of the connections into a rank carry a part of some more bytes.
  int64_t FlowsUsed(StripedLink& from, StripedLink& to, const test::TcpProxy& proxy) {
    std::vector<uint64_t> before = proxy.passed(kInward);
    Require(Carry(from, to, 2 << 20));
    const std::vector<uint64_t> after = proxy.passed(kInward);
    before.resize(after.size());
    int64_t used = 0;
    for (size_t i = 0; i < after.size(); ++i) used += after[i] > before[i] + 1000 ? 1 : 0;
    return used;
  }

  test::ProxiedRank a_{"a", GetParam()};
  test::ProxiedRank b_{"b", GetParam()};
  const std::shared_ptr<const Descriptor> wake_ =
      std::make_shared<Descriptor>(Require(MakeEvent()));
  Cancellation never_;
  std::optional<StripedLink> at_a_;
  std::optional<StripedLink> at_b_;
  unsigned seed_ = 0;
};

TEST_P(Striped, KeepsTheOrderOverAnyNumberOfFlowsAndReusesThem) {
  Link();
  for (const int flows : {1, 3, kMaxFlows, 2, 8, 1}) {
    Spread(*at_a_, *at_b_, flows);
    EXPECT_EQ(FlowsUsed(*at_a_, *at_b_, b_.proxy), flows);
    for (const size_t count : {1, 65'535, 65'536, 65'537, 40})
      EXPECT_OK(Carry(*at_a_, *at_b_, count));
    EXPECT_OK(Carry(*at_b_, *at_a_, 100));
  }
  EXPECT_EQ(b_.proxy.passed(kInward).size(), kMaxFlows);
}

TEST_P(Striped, TheEndThatAcceptedMakesItsOwnFlows) {
  Link();
  Spread(*at_b_, *at_a_, 4);
  EXPECT_EQ(FlowsUsed(*at_b_, *at_a_, a_.proxy), 3);
}

TEST_P(Striped, MakesDoIfItCannotConnect) {
  Link();
  a_.proxy.CutAfter(kInward, 0);
  Spread(*at_b_, *at_a_, 4);
  EXPECT_OK(Carry(*at_b_, *at_a_, 2 << 20));
  EXPECT_EQ(at_b_->flows_held(), 1);
  EXPECT_TRUE(at_b_->Spread(4));
  EXPECT_EQ(at_b_->flows_held(), 1);
}

TEST_P(Striped, GoesOnInALaterEpochWithFlowsThatThePeerHadNotClaimed) {
  Link();
  Spread(*at_a_, *at_b_, 2);
  EXPECT_FALSE(at_a_->Spread(8));
  test::Await("eight flows to be admitted", [&] {
    const std::vector<uint64_t> replies = b_.proxy.passed(test::TcpProxy::Direction::kFromTarget);
    return replies.size() == 8 && std::ranges::min(replies) >= kReplyBytes;
  });
  for (test::ProxiedRank* rank : {&a_, &b_}) {
    ++rank->key.epoch;
    rank->port->Open(rank->key);
  }
  Spread(*at_a_, *at_b_, 8);
  EXPECT_EQ(FlowsUsed(*at_a_, *at_b_, b_.proxy), 8);
}

TEST_P(Striped, ABrokenFlowBreaksTheLink) {
  Link();
  Spread(*at_b_, *at_a_, 4);
  EXPECT_EQ(a_.proxy.Reset(), 3);
  EXPECT_THAT(Carry(*at_b_, *at_a_, 1 << 20), test::Fails(absl::StatusCode::kUnavailable, ""));
}

TEST_P(Striped, IsDestroyedWithoutWaitingForFlowsThatHang) {
  a_.key.connect_timeout = std::chrono::hours(1);
  Link();
  b_.proxy.StallAfter(kInward, 0);
  EXPECT_FALSE(at_a_->Spread(4));
  test::Await("the calls", [&] { return b_.proxy.passed(kInward).size() == 4; });
  at_a_.reset();
}

// qemu-user passes on only the first four bytes of TCP_INFO.
bool SystemHasTcpCounters() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM, 0));
  tcp_info info{};
  socklen_t length = sizeof info;
  return getsockopt(probe.get(), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         length == sizeof info;
}

TEST_P(Striped, MeasuresWhatHasArrived) {
  if (!SystemHasTcpCounters()) GTEST_SKIP() << "this system gives no TCP_INFO";
  Link();
  Spread(*at_a_, *at_b_, 4);
  uint64_t bytes = 0;
  test::Await("all to be acknowledged", [&] {
    const FlowTuner::Sample sample = at_a_->Measure();
    bytes += sample.bytes;
    return sample.queued == 0 && bytes >= at_a_->bytes_sent();
  });
  EXPECT_LT(bytes, at_a_->bytes_sent() + at_a_->bytes_sent() / 100);
}

INSTANTIATE_TEST_SUITE_P(, Striped, testing::Bool(),
                         [](const auto& each) { return each.param ? "Encrypted" : "InTheClear"; });

using Unsliced = Striped;

TEST_P(Unsliced, AddsNoByteToTheStream) {
  Link(/*sliced=*/false);
  EXPECT_OK(Carry(*at_a_, *at_b_, 3 << 20));
  EXPECT_THAT(b_.proxy.passed(kInward), testing::ElementsAre(kHelloBytes + (3 << 20)));
}

INSTANTIATE_TEST_SUITE_P(, Unsliced, testing::Values(false));

}  // namespace
}  // namespace lightship::net
