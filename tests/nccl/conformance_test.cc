// What ProcessGroup promises, on the host, staged from a GPU, and by NCCL.

#include <cmath>
#include <csignal>
#include <limits>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/collective/reference.h"
#include "tests/nccl/ranks.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using enum DataType;

class Conformance : public OnEveryRoute {
 protected:
  void CheckAllreduce(ProcessGroup& group, int contributors, DataType type, ReduceOp op,
                      size_t count) {
    Array data = Place(InputOf(type, group.rank(), count));
    Require(group.Allreduce(data.tensor(), op).Wait());
    EXPECT_TRUE(data.Read() == Reduced(contributors, type, op, 0, count)) << "allreduce";
  }

  // Odd ranks work in place.
  void CheckReduceScatter(ProcessGroup& group, int contributors, DataType type, ReduceOp op,
                          size_t count) {
    const int rank = group.rank();
    Values whole = InputOf(type, rank, count * group.size());
    Array input = Place(whole);
    Array output = Place(Values(type, count));
    const Tensor to = rank % 2 == 1 ? input.tensor().Slice(rank * count, count) : output.tensor();
    Require(group.ReduceScatter(to, input.tensor(), op).Wait());
    Values expected = Reduced(contributors, type, op, rank * count, count);
    if (rank % 2 == 1) {
      std::ranges::copy(expected.bytes(), whole.bytes().data() + rank * to.bytes());
    } else {
      EXPECT_TRUE(output.Read() == expected) << "reduce-scatter";
    }
    EXPECT_TRUE(input.Read() == whole) << "reduce-scatter's input";
  }

  void CheckAllgather(ProcessGroup& group, int contributors, DataType type, size_t count) {
    const int rank = group.rank();
    const size_t part = count * SizeOf(type);
    Values expected(type, count * group.size());
    for (int other = 0; other < contributors; ++other) {
      std::ranges::copy(InputOf(type, other, count).bytes(),
                        expected.bytes().data() + other * part);
    }
    Values own = InputOf(type, rank, count);
    Values before(type, count * group.size(), {1});
    if (rank % 2 == 1) std::ranges::copy(own.bytes(), before.bytes().data() + rank * part);
    Array input = Place(own);
    Array output = Place(before);
    const Tensor from = rank % 2 == 1 ? output.tensor().Slice(rank * count, count) : input.tensor();
    Require(group.Allgather(output.tensor(), from).Wait());
    EXPECT_TRUE(output.Read() == expected) << "allgather";
    EXPECT_TRUE(input.Read() == own) << "allgather's input";
  }

  void CheckAll(ProcessGroup& group, int contributors) {
    for (const DataType type : kAllTypes) {
      for (const size_t count : {0, 1, 1021}) {
        SCOPED_TRACE(absl::StrCat(count, " x ", NameOf(type)));
        for (const ReduceOp op : kAllOps) {
          if (type == kBool && op == ReduceOp::kAverage) continue;
          SCOPED_TRACE(absl::StrCat("op ", static_cast<int>(op)));
          CheckAllreduce(group, contributors, type, op, count);
          CheckReduceScatter(group, contributors, type, op, count);
        }
        CheckAllgather(group, contributors, type, count);
        Array data = Place(InputOf(type, group.rank(), count));
        Require(group.Broadcast(data.tensor(), contributors - 1).Wait());
        EXPECT_TRUE(data.Read() == InputOf(type, contributors - 1, count)) << "broadcast";
      }
    }
    Require(group.Barrier().Wait());
    for (const double scale : {1, 0}) {
      Array data = Place(InputOf(kBFloat16, group.rank(), 99));
      Require(
          group.Allreduce(data.tensor(), ReduceOp::kAverage, scale * (group.rank() + 0.1)).Wait());
      double total = 0;
      for (int rank = 0; rank < contributors; ++rank) total += rank + 0.1;
      EXPECT_TRUE(data.Read() == Reduced(contributors, kBFloat16, ReduceOp::kAverage, 0, 99,
                                         scale == 0 ? 1 : total));
    }
  }

  Values Allreduced(Rank& rank, Values input, ReduceOp op) {
    Array data = Place(std::move(input));
    Require(rank.lane().Allreduce(data.tensor(), op).Wait());
    return data.Read();
  }
};
RUN_ON_EVERY_ROUTE(Conformance);

TEST_P(Conformance, AloneInTheQuorum) {
  Run({.replicas = 1}, [&](Rank& rank) {
    rank.Begin();
    CheckAll(rank.lane(), 1);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST_P(Conformance, AcrossThreeReplicas) {
  Run({.replicas = 3}, [&](Rank& rank) {
    rank.Begin();
    CheckAll(rank.lane(), 3);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST_P(Conformance, WithinAReplicaAndBetweenSteps) {
  Run({.replicas = 1, .options = {.ranks_per_replica = 2}}, [&](Rank& rank) {
    rank.Begin();
    EXPECT_TRUE(rank.Commit());
    CheckAll(rank.manager().replica_group(), 2);
  });
}

TEST_P(Conformance, AReplicaThatIsBeingHealedAddsTheIdentity) {
  Run({.replicas = 3, .options = {.min_replicas = 2, .heal = HealMode::kOverlapped}},
      [&](Rank& rank) {
        if (rank.replica == 2) rank.AwaitAnnouncement("training");
        for (rank.Begin(); rank.lane().size() < 3; rank.Begin()) {
          std::this_thread::sleep_for(std::chrono::milliseconds(2));
          if (rank.Commit()) rank.Announce("training");
        }
        ASSERT_EQ(rank.manager().num_participants(), 2);
        CheckAll(rank.lane(), 2);
        EXPECT_TRUE(rank.Commit());
      });
}

TEST_P(Conformance, TensorsOfSeveralPieces) {
  Run({}, [&](Rank& rank) {
    rank.Begin();
    CheckAllreduce(rank.lane(), 2, kInt32, ReduceOp::kAverage, (size_t{4} << 20) + 77);
    CheckReduceScatter(rank.lane(), 2, kFloat64, ReduceOp::kMin, (size_t{2} << 20) + 77);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST_P(Conformance, ExtremeValues) {
  Run({.replicas = 3}, [&](Rank& rank) {
    rank.Begin();
    const double inf = std::numeric_limits<double>::infinity();
    const double nan = std::numeric_limits<double>::quiet_NaN();
    const bool odd = rank.lane().rank() == 1;
    for (const DataType type : {kFloat16, kBFloat16, kFloat32, kFloat64}) {
      const Values input = odd ? Values(type, 5, {nan, -nan, -0.0, -inf, -1})
                               : Values(type, 5, {inf, -inf, 0, -2, inf});
      EXPECT_TRUE(Allreduced(rank, input, ReduceOp::kMax) ==
                  Values(type, 5, {nan, nan, 0, -2, inf}));
      EXPECT_TRUE(Allreduced(rank, input, ReduceOp::kMin) ==
                  Values(type, 5, {nan, nan, -0.0, -inf, -1}));
    }
    // The sum behind an average neither overflows nor rounds.
    for (const Values& same : {Values(kFloat16, 1, {65504}), Values(kBFloat16, 1, {255}),
                               Values(kUInt8, 1, {255}), Values(kInt32, 1, {-0x1p31})}) {
      EXPECT_TRUE(Allreduced(rank, same, ReduceOp::kAverage) == same);
    }
    EXPECT_TRUE(Allreduced(rank, {kUInt8, 1, {100}}, ReduceOp::kSum) == Values(kUInt8, 1, {44}));
    // Any byte but 0 is true, also where such bytes add up to 256.
    Values flag(kBool, 1);
    flag.bytes()[0] = odd ? 2 : 127;
    EXPECT_TRUE(Allreduced(rank, flag, ReduceOp::kSum) == Values(kBool, 1, {1}));
    EXPECT_TRUE(rank.Commit());
  });
}

TEST_P(Conformance, AMismatchNamesBothCallsAndTheNextStepWorks) {
  Run({}, [&](Rank& rank) {
    rank.Begin();
    CheckAllreduce(rank.lane(), 2, kFloat32, ReduceOp::kSum, 8);
    Array data = Place(Values(kFloat32, rank.replica == 0 ? 8 : 4));
    EXPECT_FALSE(rank.lane().Allreduce(data.tensor()).Wait().ok());
    EXPECT_FALSE(rank.Commit());
    for (const char* call : {"allreduce sum, 8 x fp32", "allreduce sum, 4 x fp32"}) {
      EXPECT_THAT(rank.manager().last_error(), testing::HasSubstr(call));
    }
    rank.Begin();
    CheckAllreduce(rank.lane(), 2, kFloat32, ReduceOp::kSum, 8);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST_P(Conformance, HostAndGpuTensorsAlternateInOneStep) {
  Run({}, [&](Rank& rank) {
    rank.Begin();
    std::vector<Array> arrays;
    for (int i = 0; i < 8; ++i) {
      arrays.emplace_back(InputOf(kFloat32, rank.lane().rank(), 10 + i), on_gpu() && i % 2 == 0);
      static_cast<void>(rank.lane().Allreduce(arrays.back().tensor()));
    }
    EXPECT_TRUE(rank.Commit());
    for (int i = 0; i < 8; ++i) {
      EXPECT_TRUE(arrays[i].Read() == Reduced(2, kFloat32, ReduceOp::kSum, 0, 10 + i));
    }
  });
}

TEST_P(Conformance, ReplicasMayStartTheirGroupsInAnyOrder) {
  Run({.options = {.ranks_per_replica = 2}}, [&](Rank& rank) {
    Manager& manager = rank.manager();
    // NCCL needs one order among the ranks of a replica, and the host not even that.
    std::mt19937 random(2 * rank.replica + (by_nccl() ? 0 : manager.rank()));
    Array gradient = Place(Values(kFloat32, 50));
    GradientSync sync(manager, {.op = ReduceOp::kSum});
    sync.Add("gradient", gradient.tensor());
    for (int step = 0; step < 30; ++step) {
      rank.Begin();
      gradient.Write(InputOf(kFloat32, rank.lane().rank(), 50));
      Array across = Place(InputOf(kFloat32, rank.lane().rank(), 50));
      Array within = Place(InputOf(kFloat32, manager.rank(), 50));
      std::array order = {0, 1, 2};
      std::ranges::shuffle(order, random);
      for (const int group : order) {
        if (group == 0) static_cast<void>(rank.lane().Allreduce(across.tensor()));
        if (group == 1) static_cast<void>(manager.replica_group().Allreduce(within.tensor()));
        if (group == 2) sync.Ready("gradient");
      }
      ASSERT_TRUE(Require(sync.Commit())) << manager.last_error();
      for (Array* array : {&gradient, &across, &within}) {
        EXPECT_TRUE(array->Read() == Reduced(2, kFloat32, ReduceOp::kSum, 0, 50));
      }
    }
  });
}

TEST_P(Conformance, APeerIsKilledInTheMiddleOfAnAllreduce) {
  const RankSetup setup = {
      .replicas = 3, .options = {.min_replicas = 2}, .endings = {{2, {-SIGKILL, ""}}}};
  Run(setup, [&](Rank& rank) {
    Array large = Place(Values(kFloat32, size_t{1} << (OnRealGpu() ? 25 : 20)));
    rank.Assemble(3);
    Require(rank.lane().Allreduce(large.tensor()).Wait());
    rank.Meet("connected", 3);
    if (rank.replica == 2) SetControl("stall");
    // Queue far more collectives than can finish by the time of the kill.
    Work last;
    for (int i = 0; i < 1000; ++i) last = rank.lane().Allreduce(large.tensor());
    if (rank.replica == 2) {
      if (by_nccl() && !OnRealGpu())
        Await("a kernel", [] { return ReadControl("running_collectives") > 0; });
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      raise(SIGKILL);
    }
    EXPECT_FALSE(last.Wait().ok());
    EXPECT_FALSE(rank.Commit());
    // The first refusal may be for a broken link, before the lighthouse knows of the death.
    for (rank.Begin(); rank.lane().size() == 3; rank.Begin()) EXPECT_FALSE(rank.Commit());
    CheckAllreduce(rank.lane(), 2, kFloat16, ReduceOp::kAverage, 1000);
    EXPECT_TRUE(rank.Commit());
  });
}

}  // namespace
}  // namespace lightship::test
