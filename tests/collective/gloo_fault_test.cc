// The Gloo backend when ranks disagree, lag, die or are cancelled.

#include <filesystem>
#include <functional>
#include <future>
#include <random>
#include <thread>

#include "lib/collective/gloo/frame.h"
#include "tests/collective/local_group.h"
#include "tests/support/status_matchers.h"

namespace lightship::collective {
namespace {

using absl::StatusCode;
using test::Fails;
using test::LocalGroup;
using test::LocalRank;
using testing::Each;

constexpr size_t kLarge = 100'000;

absl::Status Aborted() { return absl::AbortedError("the step was aborted"); }

size_t Entries(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

Work Barrier(LocalRank& rank) { return rank.Barrier(); }

// Waits for the first of `works` to complete, cancels every rank as an abort would, and returns
// that first result.
absl::Status AbortAtFirstResult(LocalGroup& group, const std::vector<Work>& works) {
  std::promise<absl::Status> first;
  std::once_flag once;
  std::vector<Work> watchers;
  watchers.reserve(works.size());
  for (const Work& work : works) {
    watchers.push_back(work.Then([&](const absl::Status& result) {
      std::call_once(once, [&] { first.set_value(result); });
    }));
  }
  absl::Status result = first.get_future().get();
  for (int rank = 0; rank < group.size(); ++rank) group[rank].backend().Cancel(Aborted());
  for (const Work& watcher : watchers) EXPECT_FALSE(watcher.Wait().ok());
  return result;
}

struct Call {
  std::string description;
  std::function<Work(LocalRank&, Tensor memory)> start;
};

std::vector<Call> DifferentCalls(size_t size) {
  const auto allreduce = [](size_t count, ReduceOp op) {
    return [=](LocalRank& r, Tensor t) { return r.Allreduce(t.Slice(0, count), op); };
  };
  const auto broadcast = [](int root) {
    return [=](LocalRank& r, Tensor t) { return r.Broadcast(t.Slice(0, 8), root); };
  };
  return {
      {"allreduce sum, 8 x fp32", allreduce(8, ReduceOp::kSum)},
      {"allreduce sum, 0 x fp32", allreduce(0, ReduceOp::kSum)},
      {"allreduce sum, 100000 x fp32", allreduce(kLarge, ReduceOp::kSum)},
      {"allreduce average, 8 x fp32", allreduce(8, ReduceOp::kAverage)},
      {"allreduce weighted average, 8 x fp32",
       [](LocalRank& r, Tensor t) { return r.Allreduce(t.Slice(0, 8), ReduceOp::kAverage, 1); }},
      {"allreduce sum, 8 x int32",
       [](LocalRank& r, Tensor t) { return r.Allreduce(Tensor(t.data(), 8, DataType::kInt32)); }},
      {"allgather, 8 x fp32",
       [=](LocalRank& r, Tensor t) { return r.Allgather(t.Slice(8, 8 * size), t.Slice(0, 8)); }},
      {absl::StrCat("reduce-scatter sum, ", 8 * size, " x fp32"),
       [=](LocalRank& r, Tensor t) {
         return r.ReduceScatter(t.Slice(0, 8), t.Slice(8, 8 * size));
       }},
      {"broadcast from rank 0, 8 x fp32", broadcast(0)},
      {"broadcast from rank 1, 8 x fp32", broadcast(1)},
      {"barrier", [](LocalRank& r, Tensor) { return r.Barrier(); }},
  };
}

TEST(GlooMismatch, AnyTwoCallsAreToldApartAndNobodySucceeds) {
  std::mt19937 random(1);
  for (const int size : {2, 3, 5}) {
    LocalGroup group(size);
    std::vector<std::vector<float>> memory(size, std::vector<float>(kLarge));
    const std::vector<Call> calls = DifferentCalls(size);
    for (const Call& usual : calls) {
      for (const Call& odd : calls) {
        if (&usual == &odd) continue;
        group.NextEpoch();
        const auto odd_rank = static_cast<int>(random() % size);
        std::vector<Work> works;
        works.reserve(size);
        for (int rank = 0; rank < size; ++rank) {
          works.push_back(
              (rank == odd_rank ? odd : usual).start(group[rank], Tensor(memory[rank])));
        }
        const absl::Status found = AbortAtFirstResult(group, works);
        const std::string culprit = group.PeerOf(odd_rank).name();
        ASSERT_THAT(found,
                    Fails(StatusCode::kFailedPrecondition, culprit + " called " + odd.description));
        ASSERT_THAT(found, Fails(StatusCode::kFailedPrecondition, usual.description));
      }
    }
  }
}

TEST(GlooMismatch, NamesThePositionBothRanksAndBothCallsAndSticks) {
  LocalGroup group(2);
  for (int i = 0; i < 2; ++i) ASSERT_THAT(group.Run(Barrier), Each(absl::OkStatus()));
  std::vector<float> one(1);
  std::vector<float> eight(8);
  const std::vector<absl::Status> results = group.Run([&](LocalRank& r) {
    return r.rank() == 0 ? r.Allreduce(Tensor(one), ReduceOp::kMax) : r.Allreduce(Tensor(eight));
  });
  EXPECT_EQ(results[0], absl::FailedPreconditionError(
                            "step 12, collective 3: a/0 called allreduce max, 1 x fp32, but b/0 "
                            "called allreduce sum, 8 x fp32"));
  EXPECT_THAT(results[1], Fails(StatusCode::kFailedPrecondition, "but a/0 called allreduce max"));
  EXPECT_EQ(group.Run(Barrier), results);
}

TEST(GlooMismatch, LikeCallsFromDifferentPositionsDiffer) {
  for (const auto& [position, text] :
       {std::pair(CallPosition{.step = 13}, "step 13, collective 1"),
        std::pair(CallPosition{.step = 12, .number = 1}, "step 12, collective 2"),
        std::pair(CallPosition{.step = 12, .between_steps = true},
                  "step 12 (between steps), collective 1")}) {
    LocalGroup group(2);
    group[1].position = position;
    EXPECT_THAT(group.Run(Barrier)[0],
                Fails(StatusCode::kFailedPrecondition,
                      absl::StrCat("but b/0 is at ", text, " and called barrier")));
  }
}

// The rank that accepts can get its connection between a try to send and a try to receive.
TEST(GlooMismatch, BothEndsOfANewConnectionSeeIt) {
  LocalGroup group(2);
  for (int round = 0; round < 2000; ++round) {
    group.NextEpoch();
    group[1].position = {.step = 13};
    for (const Work& work : {group[0].Barrier(), group[1].Barrier()}) {
      ASSERT_THAT(work.WaitFor(absl::Seconds(20)),
                  testing::Optional(Fails(StatusCode::kFailedPrecondition, "step 13")));
    }
  }
}

TEST(GlooBackend, NobodyPassesABarrierBeforeASlowRank) {
  for (int slow = 0; slow < 3; ++slow) {
    LocalGroup group(3);
    const Work first = group[(slow + 1) % 3].Barrier();
    const Work second = group[(slow + 2) % 3].Barrier();
    EXPECT_EQ(first.WaitFor(absl::Milliseconds(20)), std::nullopt);
    EXPECT_FALSE(second.done());
    EXPECT_OK(group[slow].Barrier().Wait());
    EXPECT_OK(first.Wait());
    EXPECT_OK(second.Wait());
  }
}

TEST(GlooBackend, QueuedCollectivesRunInOrder) {
  LocalGroup group(3);
  std::vector<int64_t> values = {1, 0, 0};
  // One rank queues all of its calls before the next has begun.
  const std::vector<absl::Status> results = group.Run([&](LocalRank& r) {
    Work last;
    for (int i = 0; i < 30; ++i) last = r.Allreduce(Tensor(&values[r.rank()], 1));
    return last;
  });
  EXPECT_THAT(results, Each(absl::OkStatus()));
  EXPECT_THAT(values, Each(68'630'377'364'883));  // 3^29
}

TEST(GlooBackend, ARankThatFinishesAndLeavesDisturbsNobody) {
  constexpr int kSize = 5;
  for (int round = 0; round < 10; ++round) {
    LocalGroup group(kSize);
    std::vector<std::jthread> threads;
    threads.reserve(kSize);
    for (int rank = 0; rank < kSize; ++rank) {
      threads.emplace_back([&, rank] {
        std::vector<int32_t> data(round < 4 ? 1 : 10 * kLarge, rank + 1);
        const bool broadcast = round % 2 == 0;
        LocalRank& self = group[rank];
        EXPECT_OK((broadcast ? self.Broadcast(Tensor(data)) : self.Allreduce(Tensor(data))).Wait());
        group.Kill(rank);
        EXPECT_EQ(data.back(), broadcast ? 1 : 15);
      });
    }
  }
}

TEST(GlooBackend, AnUnusedBackendStartsNoThreadAndOneAloneOpensNoSocket) {
  LocalGroup group(1);
  const size_t threads = Entries("/proc/self/task");
  const std::unique_ptr<Backend> unused = MakeGlooBackend(group.data_port(0), group.SpecOf(0));
  EXPECT_LE(Entries("/proc/self/task"), threads);
  const size_t descriptors = Entries("/proc/self/fd");
  EXPECT_OK(group[0].Barrier().Wait());
  EXPECT_EQ(Entries("/proc/self/fd"), descriptors);
}

TEST(GlooCancel, WakesARankWhosePeerNeverComes) {
  for (const bool connected : {false, true}) {
    for (int rank = 0; rank < 2; ++rank) {
      LocalGroup group(2);
      if (connected) group.Run(Barrier);
      const Work work = group[rank].Barrier();
      EXPECT_EQ(work.WaitFor(absl::Milliseconds(5)), std::nullopt);
      group[rank].backend().Cancel(Aborted());
      EXPECT_EQ(work.Wait(), Aborted());
      EXPECT_EQ(group[rank].Barrier().Wait(), Aborted());
    }
  }
}

TEST(GlooCancel, WakesAConnectionAttemptToAPeerThatHasNotHeardOfTheEpoch) {
  LocalGroup group(2);
  GroupSpec ahead = group.SpecOf(0);
  ++ahead.key.epoch;
  LocalRank rank(group.data_port(0), ahead);
  const Work work = rank.Barrier();
  EXPECT_EQ(work.WaitFor(absl::Milliseconds(5)), std::nullopt);
  rank.backend().Cancel(Aborted());
  EXPECT_EQ(work.Wait(), Aborted());
}

TEST(GlooCancel, DestructionAnswersEveryCallEvenOneMadeMeanwhile) {
  LocalGroup group(2);
  Backend& backend = group[1].backend();
  std::vector<absl::Status> results;
  const Backend::Done note = [&](absl::Status result) { results.push_back(std::move(result)); };
  EXPECT_OK(backend.Submit({}, {}, [&](absl::Status) { EXPECT_OK(backend.Submit({}, {}, note)); }));
  EXPECT_OK(backend.Submit({}, {}, note));
  group[1].Close();
  EXPECT_THAT(results, testing::ElementsAre(Fails(StatusCode::kCancelled, "closed"),
                                            Fails(StatusCode::kCancelled, "closed")));
}

TEST(GlooCancel, AtRandomPointsGivesTheRightSumOrTheReasonAndLeaksNothing) {
  constexpr int kSize = 3;
  constexpr int kCalls = 6;
  const size_t descriptors = Entries("/proc/self/fd");
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    LocalGroup group(kSize);
    const bool connecting = seed % 4 == 0;
    if (!connecting) group.Run(Barrier);
    std::vector<std::vector<int32_t>> data(size_t{kSize} * kCalls);
    std::vector<Work> works;
    for (size_t i = 0; i < data.size(); ++i) {
      data[i].assign(i / kSize % 2 == 0 ? 5 : kLarge, 1 << i % kSize);
    }
    works.reserve(data.size());
    for (size_t i = 0; i < data.size(); ++i) {
      works.push_back(group[static_cast<int>(i % kSize)].Allreduce(Tensor(data[i])));
    }
    if (!connecting) works[random() % works.size()].Wait().IgnoreError();
    works.back().WaitFor(absl::Microseconds(random() % 300));
    for (int i = 0; i < kSize; ++i) group[(seed + i) % kSize].backend().Cancel(Aborted());

    for (size_t i = 0; i < works.size(); ++i) {
      const absl::Status result = works[i].Wait();
      // A rank that is cancelled while connecting closes its socket, and its peer may see that
      // before its own cancellation.
      const bool explained = result == Aborted() || (connecting && absl::IsUnavailable(result));
      ASSERT_TRUE(result.ok() ? data[i] == std::vector(data[i].size(), 7) : explained) << result;
      data[i] = std::vector<int32_t>();  // The sanitizer sees any later use.
    }
  }
  EXPECT_EQ(Entries("/proc/self/fd"), descriptors);
}

TEST(GlooDeadPeer, IsNamedWhenItNeverAdmitsTheConnection) {
  LocalGroup group(2);
  GroupSpec spec = group.SpecOf(0);
  spec.key.connect_timeout = std::chrono::milliseconds(100);
  // The peer's port keeps listening, but never opens this epoch.
  ++spec.key.epoch;
  const absl::Status result = LocalRank(group.data_port(0), spec).Barrier().Wait();
  EXPECT_THAT(result, Fails(StatusCode::kUnavailable, "b/0"));
  EXPECT_EQ(net::SuspectOf(result), "b");
}

TEST(GlooDeadPeer, IsNamedByWhoeverNoticesAndNoSurvivorIsBlamed) {
  for (int dead = 0; dead < 3; ++dead) {
    LocalGroup group(3);
    ASSERT_THAT(group.Run(Barrier), Each(absl::OkStatus()));
    const std::string name = group.PeerOf(dead).replica;
    const Work first = group[(dead + 1) % 3].Barrier();
    const Work second = group[(dead + 2) % 3].Barrier();
    group.Kill(dead);
    EXPECT_EQ(net::SuspectOf(first.Wait()), name);
    group[(dead + 2) % 3].backend().Cancel(Aborted());
    EXPECT_TRUE(second.Wait() == Aborted() || net::SuspectOf(second.Wait()) == name);
  }
}

// Rank 1 is played by the test, over a connection that rank 0 made to it.
class GlooScriptedPeer : public testing::Test {
 protected:
  // Lets rank 0 begin a broadcast too big for the sockets' buffers, and takes its opening frame.
  void SetUp() override {
    work_ = group_[0].Broadcast(Tensor(data_));
    ASSERT_OK_AND_ASSIGN(
        socket_, group_.data_port(1).Accept(group_.ConnectionKeyOf(1), group_.PeerOf(0), never_));
    ASSERT_OK(net::ReceiveAll(socket_, opening_, never_));
  }

  void Send(std::span<const std::byte> bytes) { ASSERT_OK(net::SendAll(socket_, bytes, never_)); }

  std::vector<uint8_t> data_ = std::vector<uint8_t>(size_t{64} << 20);
  LocalGroup group_{2};
  net::Cancellation never_;
  Work work_;
  net::Connection socket_;
  EncodedFrame opening_{};
};

TEST_F(GlooScriptedPeer, ACloseInMidTransferIsALinkErrorAndNoSignal) {
  for (const std::byte byte : opening_) Send({&byte, 1});
  EncodedFrame next{};
  ASSERT_OK(net::ReceiveAll(socket_, next, never_));
  socket_ = {};
  EXPECT_THAT(work_.Wait(), Fails(StatusCode::kUnavailable, "b/0"));
}

TEST_F(GlooScriptedPeer, ACancelWakesASendThatIsHeldBack) {
  Send(opening_);
  EXPECT_EQ(work_.WaitFor(absl::Milliseconds(20)), std::nullopt);
  group_[0].backend().Cancel(Aborted());
  EXPECT_EQ(work_.Wait(), Aborted());
}

TEST_F(GlooScriptedPeer, GarbageIsALinkError) {
  Send(EncodedFrame{});
  EXPECT_THAT(work_.Wait(), Fails(StatusCode::kUnavailable, "malformed frame"));
  EXPECT_EQ(net::SuspectOf(work_.Wait()), "b");
}

TEST_F(GlooScriptedPeer, AWrongLengthIsALinkError) {
  ASSERT_OK_AND_ASSIGN(Frame frame, DecodeFrame(opening_));
  frame.bytes = 9;
  Send(Encode(frame));
  EXPECT_THAT(work_.Wait(), Fails(StatusCode::kUnavailable, "9 bytes in place of 0"));
}

TEST(GlooGroup, ConnectsBeforeItsFirstCollectiveIfAskedTo) {
  LocalGroup group(2);
  group[0].backend().Connect();
  const net::Cancellation never;
  EXPECT_OK(group.data_port(1).Accept(group.ConnectionKeyOf(1), group.PeerOf(0), never).status());
  EXPECT_FALSE(group[0].backend().used());
}

TEST(GlooGroup, ConnectsToItsPeersSideBySide) {
  LocalGroup group(4);
  GroupSpec spec = group.SpecOf(0);
  spec.key.epoch = 2;
  LocalRank early(group.data_port(0), spec);
  early.backend().Connect();
  // Until a peer opens that epoch, its connection waits. Rank 1 never does.
  for (const int rank : {2, 3}) {
    net::ConnectionKey key = group.ConnectionKeyOf(rank);
    key.epoch = 2;
    group.data_port(rank).Open(key);
    EXPECT_TRUE(group.data_port(rank).Accept(key, group.PeerOf(0), net::Cancellation()).ok());
  }
}

TEST(GlooGroup, WorksIfOnlySomeRanksConnectEarly) {
  LocalGroup group(7);
  for (const int rank : {0, 3, 4}) group[rank].backend().Connect();
  EXPECT_THAT(group.Run(Barrier), Each(absl::OkStatus()));
}

TEST(GlooGroup, AnEarlyConnectionThatFailsFailsTheFirstCollective) {
  LocalGroup group(2);
  group.Kill(1);
  group[0].backend().Connect();
  EXPECT_THAT(group[0].Barrier().Wait(), Fails(StatusCode::kUnavailable, "b/0"));
}

TEST(GlooGroup, ThatIsKeptConnectsWithTheKeyOfItsNewEpoch) {
  LocalGroup group(3);
  for (int rank = 0; rank < group.size(); ++rank) {
    net::ConnectionKey later = group.ConnectionKeyOf(rank);
    ++later.epoch;
    later.secret = "another";
    group.data_port(rank).Open(later);
    group[rank].backend().EnterEpoch(later, group.size());
  }
  EXPECT_THAT(group.Run(Barrier), Each(absl::OkStatus()));
}

// The ports then admit only another epoch, so any connection that was still to be made would fail.
TEST(GlooGroup, NeedsNoConnectionAfterItsFirstCollective) {
  for (const int size : {2, 3, 6, 7, 13}) {
    LocalGroup group(size);
    ASSERT_THAT(group.Run(Barrier), Each(absl::OkStatus()));
    for (int rank = 0; rank < size; ++rank) {
      net::ConnectionKey later = group.ConnectionKeyOf(rank);
      ++later.epoch;
      group.data_port(rank).Open(later);
    }
    std::vector<std::vector<float>> whole(size, std::vector<float>(kLarge * size));
    std::vector<std::vector<float>> part(size, std::vector<float>(kLarge));
    const auto expect_ok = [&](const std::function<Work(LocalRank&, Tensor, Tensor)>& call) {
      const auto run = [&](LocalRank& r) {
        return call(r, Tensor(whole[r.rank()]), Tensor(part[r.rank()]));
      };
      EXPECT_THAT(group.Run(run), Each(absl::OkStatus())) << size << " ranks";
    };
    expect_ok([](LocalRank& r, Tensor, Tensor own) { return r.Allreduce(own); });
    expect_ok([](LocalRank& r, Tensor all, Tensor own) { return r.Allgather(all, own); });
    expect_ok([](LocalRank& r, Tensor all, Tensor own) { return r.ReduceScatter(own, all); });
    for (int root = 0; root < size; ++root) {
      expect_ok([&](LocalRank& r, Tensor, Tensor own) { return r.Broadcast(own, root); });
    }
  }
}

}  // namespace
}  // namespace lightship::collective
