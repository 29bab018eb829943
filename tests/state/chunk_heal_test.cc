// Donors and joiners that exchange chunks over real sockets, without a lighthouse.

#include <algorithm>
#include <deque>
#include <future>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "client/src/state/checksum.h"
#include "client/src/state/donor.h"
#include "client/src/state/joiner.h"
#include "client/src/state/room.h"
#include "lib/net/wire.h"
#include "tests/support/status_matchers.h"
#include "tests/support/tcp_proxy.h"
#include "tests/support/wait.h"

namespace lightship::client {
namespace {

using namespace std::chrono_literals;
using test::Require;
using Bytes = std::vector<uint8_t>;
using HealKind = HealResult::Kind;
constexpr auto kToJoiner = test::TcpProxy::Direction::kFromTarget;
constexpr size_t kLarge = (4 << 20) + 13;

Bytes Noise(size_t count, unsigned seed) {
  std::minstd_rand random(seed);
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() >> 8);
  return bytes;
}

// A rank with a plain tensor, a list of tensors behind callbacks, and per-replica state. Its data
// port is behind a proxy.
struct HealingRank {
  HealingRank(const std::string& replica, unsigned seed, size_t bytes = kLarge)
      : name(replica), weights(Noise(bytes, seed)), statistics(Noise(100, seed)) {
    port->Open(key());
    Require(registry.Add("weights", Tensor(weights), {}));
    Require(registry.Add("statistics", Tensor(statistics), {.replicated = false}));
    Require(registry.Add(
        "optimizer",
        [this] {
          State state = {.metadata = settings};
          for (auto& [part, moment] : moments) state.tensors.push_back({part, Tensor(moment)});
          return state;
        },
        [this](const State& state) {
          ++loads;
          settings = state.metadata;
          moments.clear();  // This frees what was saved before the new state is read.
          for (const auto& [part, tensor] : state.tensors) {
            const auto* data = static_cast<const uint8_t*>(tensor.data());
            moments.emplace_back(part, Bytes(data, data + tensor.bytes()));
          }
          return absl::OkStatus();
        },
        {}));
  }

  net::ConnectionKey key() const {
    return {"job", 1, "secret", net::Purpose::kHeal, name + "/0", test::kPatience};
  }
  net::Peer peer() const { return {name, 0, proxy.address()}; }
  uint64_t sent() const {
    const std::vector<uint64_t> passed = proxy.passed(kToJoiner);
    return std::accumulate(passed.begin(), passed.end(), uint64_t{0});
  }

  void Offer(uint64_t round = 0) {
    SavedState saved = Require(registry.Save(StateRegistry::Use::kServeAll));
    Require(donor.Offer({.port = port, .key = key()}, round,
                        std::make_shared<ChunkSource>(std::move(saved.snapshot), saved.traits)));
  }

  HealRoute RouteTo(const std::vector<HealingRank*>& donors) {
    cancellation = std::make_shared<net::Cancellation>();
    HealRoute route = {
        .port = port, .key = key(), .donor = donors[0]->peer(), .cancellation = cancellation};
    for (size_t i = 1; i < donors.size(); ++i) route.more_donors.push_back(donors[i]->peer());
    return route;
  }
  HealResult Fetch(const std::vector<HealingRank*>& donors, bool in_place = false) {
    return joiner.Fetch(RouteTo(donors), in_place, donor);
  }

  bool Equals(const HealingRank& other) const {
    return weights == other.weights && statistics == other.statistics && moments == other.moments &&
           settings == other.settings;
  }

  std::string name;
  Bytes weights;
  Bytes statistics;
  std::vector<std::pair<std::string, Bytes>> moments;
  std::string settings;
  int loads = 0;
  StateRegistry registry;
  std::shared_ptr<net::DataPort> port = Require(net::DataPort::Listen({"127.0.0.1", 0}));
  test::TcpProxy proxy{port->address().port};
  std::shared_ptr<net::Cancellation> cancellation;
  Donor donor{[](const absl::Status& why) { ADD_FAILURE() << why; }};
  Joiner joiner{registry};
};

TEST(ChunkedHeal, CarriesStateOfAnyShapeInBothWays) {
  for (const bool in_place : {false, true}) {
    HealingRank a("a", 1);
    HealingRank b("b", 2);
    a.settings = std::string(300'000, 's');
    for (unsigned i = 0; i < 1500; ++i)
      a.moments.emplace_back(std::to_string(i % 7), Noise(i % 99, i));
    a.moments.emplace_back("large", Noise(kLarge, 3));
    b.moments = {{"large", Noise(5, 4)}, {"3", Noise(3, 5)}, {"gone", Noise(9, 6)}};
    a.Offer();
    EXPECT_OK(b.Fetch({&a}, in_place).error);
    EXPECT_TRUE(b.Equals(a));
    EXPECT_EQ(b.joiner.done_bytes(), b.joiner.total_bytes());
    EXPECT_GT(b.joiner.total_bytes(), 2 * kLarge);
  }
}

TEST(ChunkedHeal, MovesNothingOfEqualStateAndOnlyTheChunksThatDiffer) {
  HealingRank a("a", 1);
  HealingRank b("b", 1);
  a.moments = b.moments = {{"mean", Noise(kLarge, 2)}};
  a.Offer();
  EXPECT_OK(b.Fetch({&a}).error);
  EXPECT_EQ(b.joiner.received_bytes(), 0);
  EXPECT_LT(a.sent(), 2 * kLarge / 1000);
  EXPECT_EQ(b.loads, 1);

  ++b.weights[kLarge - 1];
  ++b.moments[0].second[1'000'001];
  EXPECT_OK(b.Fetch({&a}).error);
  EXPECT_TRUE(b.Equals(a));
  EXPECT_LE(b.joiner.received_bytes(), 2 * kMaxChunkBytes);
}

TEST(ChunkedHeal, InPlaceNamesWhatDifferedAndAlwaysCallsTheProgramsCallbacks) {
  HealingRank a("a", 1);
  HealingRank b("b", 1);
  a.moments = b.moments = {{"mean", Noise(999, 2)}};
  ++b.weights[7];
  a.Offer();
  EXPECT_THAT(b.Fetch({&a}, /*in_place=*/true).differed, testing::ElementsAre("weights"));
  EXPECT_EQ(b.loads, 1);
  ++b.moments[0].second[7];
  EXPECT_THAT(b.Fetch({&a}, /*in_place=*/true).differed, testing::ElementsAre("optimizer/mean"));
  EXPECT_TRUE(b.Equals(a));
}

TEST(ChunkedHeal, AddsConnectionsWhereEachIsSlow) {
  HealingRank a("a", 1, 6 * kLarge);
  HealingRank b("b", 2, 6 * kLarge);
  a.proxy.Throttle(kToJoiner, 1 << 20);
  a.Offer();
  auto fetch = std::async(std::launch::async, [&] { return b.Fetch({&a}); });
  test::Await("more connections", [&] { return a.proxy.passed(kToJoiner).size() > 5; });
  a.proxy.Restore();
  EXPECT_OK(fetch.get().error);
  EXPECT_TRUE(b.Equals(a));
}

TEST(ChunkedHeal, AddsNoConnectionsToADonorOnThisMachine) {
  HealingRank a("a", 1);
  HealingRank b("b", 2);
  a.proxy.Throttle(kToJoiner, 1 << 20);
  a.Offer();
  HealRoute route = b.RouteTo({&a});
  route.donor.on_this_machine = true;
  EXPECT_OK(b.joiner.Fetch(route, /*in_place=*/false, b.donor).error);
  EXPECT_LE(a.proxy.passed(kToJoiner).size(), 5);
}

TEST(ChunkedHeal, UsesSeveralConnectionsToEachDonorAndTakesPerReplicaStateFromItsOwn) {
  HealingRank a("a", 1);
  HealingRank b("b", 1);
  HealingRank c("c", 2);
  std::ranges::copy(Noise(100, 9), b.statistics.begin());  // The registry points at this memory.
  for (HealingRank* donor : {&a, &b}) {
    donor->proxy.StallAfter(kToJoiner, kLarge / 10);
    donor->Offer();
  }
  auto fetch = std::async(std::launch::async, [&] { return c.Fetch({&a, &b}); });
  for (HealingRank* donor : {&a, &b}) {
    test::Await("two connections to carry their share", [&] {
      return std::ranges::count(donor->proxy.passed(kToJoiner), kLarge / 10) >= 2;
    });
  }
  a.proxy.Restore();
  b.proxy.Restore();
  EXPECT_OK(fetch.get().error);
  EXPECT_TRUE(c.Equals(a));
  EXPECT_EQ(c.joiner.received_bytes(), kLarge + 100);
}

TEST(ChunkedHeal, GoesOnWithoutDonorsThatDieFallSilentNeverStartOrListTheirStateDifferently) {
  std::deque<HealingRank> ranks;
  std::vector<HealingRank*> donors;
  for (const char* name : {"main", "dies", "silent", "absent", "odd"}) {
    donors.push_back(&ranks.emplace_back(name, 1));
    ranks.back().moments = {{"x", Noise(kLarge, 2)}, {"y", Noise(kLarge, 3)}};
  }
  ranks[1].proxy.CutAfter(kToJoiner, 50'000);
  ranks[2].proxy.StallAfter(kToJoiner, 50'000);
  std::swap(ranks[4].moments[0], ranks[4].moments[1]);
  for (const int offering : {0, 1, 2, 4}) ranks[offering].Offer();
  ranks[0].proxy.StallAfter(kToJoiner, 50'000);
  HealingRank joiner("joiner", 5);
  HealRoute route = joiner.RouteTo(donors);
  route.key.connect_timeout = 1s;
  auto fetch = std::async(std::launch::async,
                          [&] { return joiner.joiner.Fetch(route, false, joiner.donor); });
  test::Await("the others to have work",
              [&] { return ranks[1].sent() >= 50'000 && ranks[2].proxy.stalled(); });
  ranks[0].proxy.Restore();
  EXPECT_OK(fetch.get().error);
  EXPECT_TRUE(joiner.Equals(ranks[0]));
  EXPECT_EQ(joiner.joiner.received_bytes(), 3 * kLarge + 100);
}

TEST(ChunkedHeal, ThatFailsChangesNothingAndKeepsWhatHasArrived) {
  // Each connection leaves gaps in what has arrived. The next try cuts its chunks elsewhere, and so
  // fetches up to a chunk again at either end of each gap. More than that must have arrived.
  constexpr size_t kFetchedAgain = 24 * kMaxChunkBytes;
  constexpr size_t kBytes = 4 * kFetchedAgain + 13;
  HealingRank a("a", 1, kBytes);
  HealingRank b("b", 1, kBytes);
  HealingRank c("c", 2, kBytes);
  const HealingRank untouched("c", 2, kBytes);
  a.proxy.StallAfter(kToJoiner, kBytes / 8);
  a.Offer();
  auto fetch = std::async(std::launch::async, [&] { return c.Fetch({&a}); });
  test::Await("a part to arrive", [&] { return c.joiner.received_bytes() > kBytes / 3; });
  a.donor.Stop();
  a.proxy.Reset();
  const HealResult failed = fetch.get();
  EXPECT_EQ(failed.kind, HealKind::kTransferFailed);
  EXPECT_EQ(net::SuspectOf(failed.error), "a");
  EXPECT_TRUE(c.Equals(untouched));

  ++b.weights[0];  // What has arrived is compared again.
  b.Offer();
  EXPECT_OK(c.Fetch({&b}).error);
  EXPECT_TRUE(c.Equals(b));
  EXPECT_LT(c.joiner.received_bytes(), kBytes + kFetchedAgain);
}

TEST(ChunkedHeal, IsPassedOnBeforeItIsWhole) {
  HealingRank a("a", 1);
  HealingRank b("b", 2);
  HealingRank c("c", 3);
  std::copy_n(a.weights.begin(), kLarge / 8, b.weights.begin());  // This part comes from b's own.
  a.moments = {{"mean", Noise(kLarge / 100, 4)}};
  a.proxy.StallAfter(kToJoiner, kLarge / 20);
  a.Offer();
  auto first = std::async(std::launch::async, [&] {
    HealRoute route = b.RouteTo({&a});
    route.passes_on = 1;
    return b.joiner.Fetch(route, /*in_place=*/true, b.donor);
  });
  auto second = std::async(std::launch::async, [&] { return c.Fetch({&b}); });
  test::Await("c to get some", [&] { return c.joiner.received_bytes() > 100; });
  EXPECT_EQ(b.loads, 0);
  a.proxy.Restore();
  EXPECT_OK(first.get().error);
  EXPECT_OK(second.get().error);
  EXPECT_TRUE(b.Equals(a) && c.Equals(a));
}

TEST(ChunkedHeal, IsNotInstalledUntilItHasBeenPassedOn) {
  HealingRank a("a", 1);
  HealingRank b("b", 2);
  HealingRank c("c", 3);
  a.Offer();
  HealRoute route = b.RouteTo({&a});
  route.passes_on = 1;
  auto first =
      std::async(std::launch::async, [&] { return b.joiner.Fetch(route, false, b.donor); });
  test::Await("b to have all", [&] { return b.joiner.received_bytes() == kLarge + 100; });
  EXPECT_EQ(first.wait_for(100ms), std::future_status::timeout);
  EXPECT_OK(c.Fetch({&b}).error);
  EXPECT_OK(first.get().error);
  EXPECT_TRUE(b.Equals(a) && c.Equals(a));
}

TEST(ChunkedHeal, RestoresEqualStateThatALoadCallbackResets) {
  HealingRank a("a", 1);
  HealingRank b("b", 1);
  for (HealingRank* rank : {&a, &b}) {
    Require(rank->registry.Add(
        "config", [] { return State(); },
        [rank](const State&) {
          std::ranges::fill(rank->weights, 0);
          return absl::OkStatus();
        },
        {}));
  }
  a.Offer();
  EXPECT_OK(b.Fetch({&a}).error);
  EXPECT_TRUE(b.Equals(a));
  EXPECT_EQ(b.joiner.received_bytes(), 0);
}

TEST(ChunkedHeal, InPlaceTellsApartTensorsThatShareMemoryOnlyOnTheJoiner) {
  HealingRank a("a", 1);
  HealingRank b("b", 2);
  Bytes best = Noise(kLarge, 3);
  Bytes loaded;
  Require(a.registry.Add(
      "~best", [&] { return State{"", {{"", Tensor(best)}}}; },
      [](const State&) { return absl::OkStatus(); }, {}));
  Require(b.registry.Add(
      "~best", [&] { return State{"", {{"", Tensor(b.weights)}}}; },
      [&](const State& state) {
        const auto* data = static_cast<uint8_t*>(state.tensors[0].tensor.data());
        loaded.assign(data, data + kLarge);
        return absl::OkStatus();
      },
      {}));
  a.Offer();
  EXPECT_OK(b.Fetch({&a}, /*in_place=*/true).error);
  EXPECT_TRUE(b.Equals(a) && loaded == best);
}

TEST(ChunkedHeal, EndsWhenItIsCancelledOrTheDonorLeavesTheRound) {
  HealingRank a("a", 1);
  HealingRank b("b", 2);
  a.proxy.StallAfter(kToJoiner, 100'000);
  a.Offer();
  for (const bool cancel : {true, false}) {
    const HealRoute route = b.RouteTo({&a});
    const uint64_t before = b.joiner.received_bytes();
    auto fetch =
        std::async(std::launch::async, [&] { return b.joiner.Fetch(route, false, b.donor); });
    test::Await("some to arrive", [&] { return b.joiner.received_bytes() > before + 100; });
    if (cancel) {
      b.cancellation->Cancel(absl::AbortedError("verdict"));
      EXPECT_EQ(fetch.get().error, absl::AbortedError("verdict"));
      continue;
    }
    a.donor.EndRound();
    a.weights = {};  // The sanitizer sees any later read.
    a.proxy.Restore();
    EXPECT_THAT(fetch.get().error, test::Fails(absl::StatusCode::kCancelled, "has left the round"));
  }
}

TEST(ChunkedHeal, RefusesStateThatDoesNotFitOrHasNoRoomBeforeItFetches) {
  HealingRank a("a", 1);
  HealingRank b("b", 2, 1000);
  a.Offer();
  const HealResult misfit = b.Fetch({&a});
  EXPECT_EQ(misfit.kind, HealKind::kCannotInstall);
  EXPECT_THAT(misfit.error,
              test::Fails(absl::StatusCode::kFailedPrecondition, "1000 x uint8 here"));

  SavedState huge = Require(b.registry.Save(StateRegistry::Use::kServeAll));
  huge.snapshot["optimizer"].tensors = {
      {"x", Tensor(nullptr, 2 * FindRoom().bytes, DataType::kUInt8)}};
  ASSERT_OK(a.donor.Offer({}, 0, std::make_shared<ChunkSource>(huge.snapshot, huge.traits)));
  const HealResult no_room = b.Fetch({&a});
  EXPECT_EQ(no_room.kind, HealKind::kCannotInstall);
  EXPECT_THAT(no_room.error, test::Fails(absl::StatusCode::kResourceExhausted, "no memory"));
  EXPECT_EQ(b.joiner.received_bytes(), 0);
}

TEST(ChunkedHeal, NoticesAnyDamagedByteOfAnAnswer) {
  HealingRank a("a", 1);
  const Request request = {.ask = Request::Ask::kBytes, .chunks = {{2, 0, 5, 20}}};
  const std::string payload(20, 'x');
  const uint64_t seed = ChecksumOf(net::BytesOf(EncodeRequest(request)));
  const std::string good =
      EncodeFrame(FrameFor(Frame::Answer::kData, net::BytesOf(payload), seed)) + payload;
  const net::Cancellation never;
  for (size_t i = 0; i <= good.size(); ++i) {
    std::string bytes = good;
    if (i < good.size()) bytes[i] ^= 1;
    DonorLink link(a.key(), {"a", 0, a.port->address().ToString()}, never);
    bool taken = false;
    auto fetch = std::async(std::launch::async, [&] {
      return link.FetchBytes(request, [&](const Chunk&, auto) {
        taken = true;
        return absl::OkStatus();
      });
    });
    const net::Connection socket = Require(a.port->Accept(a.key(), net::kAnyPeer, never));
    ASSERT_OK(net::SendAll(socket, net::BytesOf(bytes), never));
    EXPECT_EQ(net::SuspectOf(fetch.get()), i < good.size() ? "a" : "") << i;
    EXPECT_EQ(taken, i == good.size());
  }
}

TEST(ChunkedHeal, ADonorHangsUpOnARequestForMemoryThatIsNotItsState) {
  HealingRank a("a", 1);
  a.Offer();
  const net::Cancellation never;
  DonorLink link(a.key(), a.peer(), never);
  const auto fetch = [&](Chunk chunk) {
    return link.FetchBytes({.ask = Request::Ask::kBytes, .chunks = {chunk}},
                           [](const Chunk&, auto) { return absl::OkStatus(); });
  };
  for (const Chunk chunk : {Chunk{3, 0, 0, 1}, Chunk{2, 1, 0, 1}, Chunk{2, 0, kLarge, 1},
                            Chunk{2, 0, UINT64_MAX, 2}, Chunk{2, 0, 0, 0}}) {
    EXPECT_EQ(net::SuspectOf(fetch(chunk)), "a");
  }
  EXPECT_OK(fetch({2, 0, kLarge - 1, 1}));
}

TEST(RollingRound, GivesWayToGradientsAndWritesNothingAfterItsEnd) {
  HealingRank a("a", 1);
  HealingRank b("b", 2);
  a.settings = "step 7";
  a.moments = {{"mean", Noise(kLarge, 3)}};
  a.Offer();
  a.donor.CountReduction(1);
  const HealRoute route = b.RouteTo({&a});
  EXPECT_OK(b.joiner.Roll(route, 0, /*afresh=*/true).error);
  // The small state has come first, and the optimizer has tensors to fill.
  EXPECT_EQ(b.settings, a.settings);
  EXPECT_EQ(b.statistics, a.statistics);
  ASSERT_EQ(b.moments.size(), 1);
  test::Await("the connections", [&] { return a.proxy.passed(kToJoiner).size() > 2; });
  EXPECT_FALSE(b.joiner.EndRound());
  EXPECT_EQ(b.joiner.received_bytes(), 100);

  a.donor.CountReduction(-1);
  a.proxy.StallAfter(kToJoiner, kLarge / 8);
  a.Offer(1);
  EXPECT_OK(b.joiner.Roll(route, 1, /*afresh=*/false).error);
  test::Await("a part to arrive", [&] { return b.joiner.done_bytes() > kLarge / 16; });
  EXPECT_FALSE(b.joiner.EndRound());
  const Bytes at_the_end = b.weights;
  a.proxy.Restore();
  a.donor.CountReduction(1);
  a.Offer(2);
  EXPECT_OK(b.joiner.Roll(route, 2, /*afresh=*/false).error);
  EXPECT_FALSE(b.joiner.EndRound());
  EXPECT_TRUE(b.weights == at_the_end);

  a.donor.CountReduction(-1);
  a.Offer(3);
  EXPECT_OK(b.joiner.Roll(route, 3, /*afresh=*/false).error);
  test::Await("the rest", [&] { return b.joiner.done_bytes() == b.joiner.total_bytes(); });
  b.joiner.EndRound();
  EXPECT_TRUE(b.Equals(a));
  EXPECT_EQ(b.loads, 1);
}

}  // namespace
}  // namespace lightship::client
