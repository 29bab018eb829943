#include "client/src/state/stream.h"

#include <poll.h>

#include <algorithm>
#include <future>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "client/src/state/manifest.h"
#include "client/src/state/staging.h"
#include "lib/base/mutex.h"
#include "lib/net/connect.h"
#include "lib/net/wire.h"
#include "tests/support/status_matchers.h"
#include "tests/support/tcp_proxy.h"
#include "tests/support/wait.h"

namespace lightship::client {
namespace {

using namespace std::chrono_literals;
using test::Fails;
using test::Require;
constexpr auto kFromDonor = test::TcpProxy::Direction::kFromTarget;
constexpr size_t kMoreThanSocketsHold = 48 << 20;

net::ConnectionKey ConnectionKeyOf(const std::string& replica, uint64_t epoch = 1) {
  return {"job", epoch, "secret", net::Purpose::kHeal, replica + "/0", test::kPatience};
}

absl::string_view ContentsOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), tensor.bytes()};
}

void ExpectSame(const Snapshot& got, const Snapshot& sent) {
  ASSERT_EQ(ManifestOf(got), ManifestOf(sent));
  for (const auto& [name, state] : got) {
    EXPECT_EQ(state.metadata, sent.at(name).metadata);
    for (size_t i = 0; i < state.tensors.size(); ++i) {
      const Tensor& tensor = state.tensors[i].tensor;
      EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.data()) % 64, 0);
      EXPECT_TRUE(ContentsOf(tensor) == ContentsOf(sent.at(name).tensors[i].tensor)) << name << i;
    }
  }
}

Snapshot RandomSnapshot(const Manifest& manifest) {
  std::minstd_rand random(1);
  Snapshot snapshot = Require(Stage(manifest));
  // An odd length, so that no stretch of a transfer repeats the one before.
  std::vector<std::byte> noise(10'007);
  for (std::byte& byte : noise) byte = static_cast<std::byte>(random());
  const auto fill = [&](std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      const size_t start = random() % 100;
      const size_t count = std::min(bytes.size(), noise.size() - start);
      std::copy_n(&noise[start], count, bytes.data());
      bytes = bytes.subspan(count);
    }
  };
  for (auto& [name, state] : snapshot) {
    fill(net::WritableBytesOf(state.metadata));
    for (const State::Entry& entry : state.tensors) fill(MemoryOf(entry.tensor));
  }
  return snapshot;
}

Snapshot SnapshotOfSize(size_t bytes) {
  return RandomSnapshot({{"weights", {3, {{"w", DataType::kUInt8, bytes}}}}});
}

class StreamedHeal : public testing::Test {
 protected:
  StreamedHeal() { data_port_->Open(ConnectionKeyOf("donor")); }

  void Serve(const Snapshot& snapshot, std::vector<net::Peer> joiners = {{"joiner"}},
             uint64_t epoch = 1) {
    state_server_.emplace(*data_port_, ConnectionKeyOf("donor", epoch), std::move(joiners),
                          snapshot, [this](absl::Status status) {
                            const base::MutexLock lock(mutex_);
                            failures_.push_back(std::move(status));
                          });
  }

  absl::StatusOr<Snapshot> Fetch(const std::string& joiner = "joiner") {
    return FetchSnapshot(ConnectionKeyOf(joiner), donor_, cancellation_, received_);
  }

  // Connects as a joiner that reads nothing, and returns once its transfer has begun.
  net::Connection Freeze(const std::string& joiner) {
    net::Connection socket =
        Require(net::ConnectToPeer(ConnectionKeyOf(joiner), donor_, cancellation_));
    Require(net::WaitFor(socket.socket(), POLLIN, cancellation_, Clock::now() + test::kPatience));
    return socket;
  }

  // The bytes that a donor sends for a snapshot.
  std::string Record(const Snapshot& snapshot) {
    Serve(snapshot);
    const net::Connection socket = Freeze("joiner");
    std::string bytes;
    for (std::string byte = "?";
         net::ReceiveAll(socket, net::WritableBytesOf(byte), cancellation_).ok();) {
      bytes += byte;
    }
    state_server_.reset();
    return bytes;
  }

  // Fetches from a donor that sends `bytes` and hangs up.
  absl::StatusOr<Snapshot> FetchBytes(const std::string& bytes) {
    auto fetch = std::async(std::launch::async, [&] { return Fetch(); });
    Require(net::SendAll(
        Require(data_port_->Accept(ConnectionKeyOf("donor"), {"joiner"}, cancellation_)),
        net::BytesOf(bytes), cancellation_));
    return fetch.get();
  }

  std::vector<absl::Status> failures() {
    const base::MutexLock lock(mutex_);
    return failures_;
  }

  const std::unique_ptr<net::DataPort> data_port_ =
      Require(net::DataPort::Listen({"127.0.0.1", 0}));
  net::Peer donor_ = {"donor", 0, data_port_->address().ToString()};
  net::Cancellation cancellation_;
  std::atomic<uint64_t> received_ = 0;
  base::Mutex mutex_;
  std::vector<absl::Status> failures_ ABSL_GUARDED_BY(mutex_);
  std::optional<StreamServer> state_server_;
};

TEST_F(StreamedHeal, CarriesEveryTypeAndSize) {
  Manifest manifest = {{"empty", {}},
                       {"large", {70'000, {{"w", DataType::kFloat32, 1'000'003}}}},
                       {"metadata only", {5}}};
  for (uint64_t i = 0; i < 500; ++i) {
    manifest["many"].tensors.push_back({std::to_string(i), static_cast<DataType>(i % 8), i % 37});
  }
  const Snapshot sent = RandomSnapshot(manifest);
  Serve(sent);
  ExpectSame(Require(Fetch()), sent);
  EXPECT_EQ(received_, kHeaderBytes + Require(EncodeManifest(manifest)).size() +
                           Require(ContentBytes(manifest)) + kTrailerBytes);
  state_server_.reset();
  EXPECT_THAT(failures(), testing::IsEmpty());
}

TEST_F(StreamedHeal, CarriesNothing) {
  Serve({});
  EXPECT_TRUE(Require(Fetch()).empty());
}

TEST_F(StreamedHeal, TheDonorReadsLiveMemory) {
  const Snapshot live = SnapshotOfSize(100);
  Serve(live);
  std::ranges::fill(MemoryOf(live.at("weights").tensors[0].tensor), std::byte{7});
  ExpectSame(Require(Fetch()), live);
}

TEST_F(StreamedHeal, OneStateOutlivesTheRestThroughItsOwner) {
  const StateLayout layout = {0, {{"w", DataType::kUInt8, (12 << 20) + 1}}};
  const Snapshot sent = RandomSnapshot({{"a", layout}, {"b", layout}, {"c", layout}});
  Serve(sent);
  Snapshot got = Require(Fetch());
  ExpectSame(got, sent);
  const State kept = got.at("b");
  const std::weak_ptr<void> other = got.at("c").owner;
  got.clear();
  EXPECT_TRUE(other.expired());
  ExpectSame({{"b", kept}}, {{"b", sent.at("b")}});
}

TEST_F(StreamedHeal, AJoinerOutwaitsItsConnectTimeout) {
  net::ConnectionKey key = ConnectionKeyOf("joiner", 2);
  key.connect_timeout = 200ms;
  auto fetch = std::async(std::launch::async,
                          [&] { return FetchSnapshot(key, donor_, cancellation_, received_); });
  EXPECT_EQ(fetch.wait_for(300ms), std::future_status::timeout);
  data_port_->Open(ConnectionKeyOf("donor", 2));
  EXPECT_EQ(fetch.wait_for(300ms), std::future_status::timeout);
  const Snapshot sent = SnapshotOfSize(100);
  Serve(sent, {{"joiner"}}, 2);
  ExpectSame(Require(fetch.get()), sent);
}

TEST_F(StreamedHeal, FrozenAndAbsentJoinersStarveNobody) {
  const Snapshot sent = SnapshotOfSize(kMoreThanSocketsHold);
  std::vector<net::Peer> joiners(12);
  for (size_t i = 0; i < joiners.size(); ++i) joiners[i].replica = std::to_string(i);
  Serve(sent, joiners);
  // There are more joiners than the donor has threads. Joiner 5 never calls.
  std::vector<net::Connection> frozen(5);
  for (size_t i = 0; i < frozen.size(); ++i) frozen[i] = Freeze(joiners[i].replica);
  std::vector<std::future<absl::StatusOr<Snapshot>>> fetches;
  for (size_t i = 6; i < joiners.size(); ++i) {
    fetches.push_back(std::async(std::launch::async, [&, i] { return Fetch(joiners[i].replica); }));
  }
  for (auto& fetch : fetches) ExpectSame(Require(fetch.get()), sent);
  state_server_.reset();
  EXPECT_THAT(failures(), testing::IsEmpty());
}

TEST_F(StreamedHeal, AJoinerThatVanishesIsReportedAndTheOthersAreServed) {
  const Snapshot sent = SnapshotOfSize(kMoreThanSocketsHold);
  Serve(sent, {{"gone"}, {"joiner"}});
  Freeze("gone");
  test::Await("the donor to notice", [&] { return !failures().empty(); });
  ExpectSame(Require(Fetch()), sent);
  state_server_.reset();
  ASSERT_THAT(failures(),
              testing::ElementsAre(Fails(absl::StatusCode::kUnavailable, "the link to gone/0")));
  EXPECT_EQ(net::SuspectOf(failures()[0]), "gone");
}

TEST_F(StreamedHeal, ADonorThatStopsHalfWayLetsGoOfItsMemory) {
  test::TcpProxy proxy(data_port_->address().port);
  proxy.StallAfter(kFromDonor, 1 << 20);
  donor_.address = proxy.address();
  Serve(SnapshotOfSize(kMoreThanSocketsHold));
  auto fetch = std::async(std::launch::async, [&] { return Fetch(); });
  test::Await("the transfer to stall", [&] { return proxy.stalled(); });
  state_server_.reset();  // This unmaps the snapshot.
  proxy.Restore();
  const absl::Status status = fetch.get().status();
  EXPECT_THAT(status, Fails(absl::StatusCode::kUnavailable, "the link to donor/0"));
  EXPECT_EQ(net::SuspectOf(status), "donor");
  EXPECT_THAT(failures(), testing::IsEmpty());
}

TEST_F(StreamedHeal, ProgressShowsAndCancellingEndsAStall) {
  test::TcpProxy proxy(data_port_->address().port);
  proxy.StallAfter(kFromDonor, 100'000);
  donor_.address = proxy.address();
  Serve(SnapshotOfSize(1 << 20));
  auto fetch = std::async(std::launch::async, [&] { return Fetch(); });
  test::Await("some bytes to arrive", [&] { return received_ > 99'000; });
  cancellation_.Cancel(absl::AbortedError("verdict"));
  EXPECT_EQ(fetch.get().status(), absl::AbortedError("verdict"));
}

TEST_F(StreamedHeal, NoByteCanBeDamagedOrMissingUnnoticed) {
  const Snapshot sent = SnapshotOfSize(20);
  const std::string bytes = Record(sent);
  ExpectSame(Require(FetchBytes(bytes)), sent);
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string damaged = bytes;
    damaged[i] ^= 0x10;
    EXPECT_EQ(net::SuspectOf(FetchBytes(damaged).status()), "donor") << "byte " << i;
    EXPECT_THAT(FetchBytes(bytes.substr(0, i)), Fails(absl::StatusCode::kUnavailable, "closed"))
        << i << " bytes";
  }
  std::string damaged = bytes;
  damaged[bytes.size() - kTrailerBytes - 1] ^= 1;
  EXPECT_THAT(FetchBytes(damaged), Fails(absl::StatusCode::kUnavailable, "arrived damaged"));
}

TEST_F(StreamedHeal, StateLargerThanMemoryIsRefused) {
  const std::string manifest =
      Require(EncodeManifest({{"weights", {0, {{"", DataType::kUInt8, kMaxContentBytes}}}}}));
  const absl::Status status = FetchBytes(EncodeHeader(manifest) + manifest).status();
  EXPECT_THAT(status, Fails(absl::StatusCode::kResourceExhausted, "no memory"));
  EXPECT_EQ(net::SuspectOf(status), "");
}

TEST_F(StreamedHeal, ASnapshotThatCannotBeSentBlamesNoJoiner) {
  Serve({{"", {}}});
  test::Await("the donor to give up", [&] { return !failures().empty(); });
  EXPECT_THAT(failures()[0], Fails(absl::StatusCode::kInvalidArgument, "cannot serve"));
  EXPECT_EQ(net::SuspectOf(failures()[0]), "");
}

TEST_F(StreamedHeal, StateOfAnotherShapeArrivesAndIsNotInstalled) {
  std::vector<float> theirs(8, 1);
  std::vector<float> ours(6, 2);
  StateRegistry donor;
  StateRegistry joiner;
  ASSERT_OK(donor.Add("weights", Tensor(theirs), {}));
  ASSERT_OK(joiner.Add("weights", Tensor(ours), {}));
  Serve(Require(donor.Save(StateRegistry::Use::kServeAll)).snapshot);
  EXPECT_THAT(joiner.Install(Require(Fetch())),
              Fails(absl::StatusCode::kFailedPrecondition, "6 x fp32 here but 8 x fp32"));
  EXPECT_THAT(ours, testing::Each(2));
  state_server_.reset();
}

}  // namespace
}  // namespace lightship::client
