// Heals from GPU to GPU, and what falls back to the data port.

#include <csignal>
#include <thread>

#include "tests/collective/reference.h"
#include "tests/nccl/ranks.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using enum DataType;

constexpr int64_t kWeights = 5 << 20;  // In bytes, as is the next.
constexpr int64_t kMoments = (1 << 20) + 6;
// Hashes take 8 bytes for a chunk or a tensor, and they are all that should reach the host.
constexpr int64_t kFewBytes = 16 << 10;

// Replica 0 has the values that all should end with.
struct Model {
  explicit Model(Rank& rank, bool moments_on_gpu = true)
      : weights(InputOf(kFloat32, rank.replica, kWeights / 4), true),
        moments(InputOf(kBFloat16, rank.replica, kMoments / 2), moments_on_gpu),
        counter(InputOf(kInt64, rank.replica, 1), false),
        gradient({kFloat32, 10, {1}}, true),
        sync(rank.manager()) {
    rank.manager().RegisterState("weights", weights.tensor());
    rank.manager().RegisterState("moments", moments.tensor());
    rank.manager().RegisterState("counter", counter.tensor());
    sync.Add("gradient", gradient.tensor());
    SetControl("copied_bytes", 0);
  }

  // Replica 0 trains alone at first, so that it is the donor. `healing` runs in each later step.
  void Join(Rank& rank, int replicas, const std::function<void()>& healing = [] {}) {
    if (rank.replica == 0) {
      rank.Assemble(1, sync);
      rank.Announce("training");
    }
    rank.AwaitAnnouncement("training");
    for (rank.Begin(); rank.manager().num_participants() < replicas; rank.Begin()) {
      if (rank.lane().size() > 1) healing();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      Require(sync.Commit());
    }
    Require(sync.Commit());
    rank.Assemble(replicas, sync);
  }

  void ExpectTheDonors() {
    EXPECT_TRUE(weights.Read() == InputOf(kFloat32, 0, kWeights / 4));
    EXPECT_TRUE(moments.Read() == InputOf(kBFloat16, 0, kMoments / 2));
    EXPECT_TRUE(counter.Read() == InputOf(kInt64, 0, 1));
  }

  Array weights;
  Array moments;
  Array counter;
  Array gradient;
  GradientSync sync;
};

void ExpectReceived(const Rank& rank, int64_t bytes) {
  EXPECT_EQ(ReadControl("received_bytes"), rank.replica == 0 || OnRealGpu() ? 0 : bytes);
}

class NcclHeal : public testing::TestWithParam<HealMode> {
 protected:
  static RankSetup Setup(int replicas = 2) {
    return {.replicas = replicas,
            .options = {.min_replicas = 1, .heal = GetParam(), .audit_every = 1}};
  }
};
INSTANTIATE_TEST_SUITE_P(, NcclHeal,
                         testing::Values(HealMode::kBlocking, HealMode::kOverlapped,
                                         HealMode::kRolling));

TEST_P(NcclHeal, CopiesNoStateToTheHostAndNeitherDoAudits) {
  RunRanks(Setup(), [](Rank& rank) {
    Model model(rank);
    // A rolling heal has NCCL during the forward pass, which here lasts until the joiner has all.
    model.Join(rank, 2, [&] {
      if (GetParam() != HealMode::kRolling) return;
      rank.replica == 1 ? rank.Announce("fetched") : rank.AwaitAnnouncement("fetched");
    });
    EXPECT_LT(ReadControl("copied_bytes"), kFewBytes);
    ExpectReceived(rank, kWeights + kMoments);
    model.ExpectTheDonors();
  });
}

TEST_P(NcclHeal, ReachesSeveralJoinersWhileTheDonorGoesOn) {
  RunRanks(Setup(4), [](Rank& rank) {
    Model model(rank);
    model.Join(rank, 4);
    model.ExpectTheDonors();
  });
}

TEST_P(NcclHeal, TakesTheDataPortForWhatEitherSideHasOnTheHost) {
  RunRanks(Setup(3), [](Rank& rank) {
    Model model(rank, /*moments_on_gpu=*/rank.replica == 1);
    model.Join(rank, 3);
    model.ExpectTheDonors();
  });
}

TEST(NcclHealing, MovesOnlyTheChunksThatDiffer) {
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    Model model(rank);
    Values nearly = InputOf(kFloat32, 0, kWeights / 4);
    if (rank.replica == 1) nearly.Set(kWeights / 8, 0.123);
    model.weights.Write(nearly);
    model.Join(rank, 2);
    ExpectReceived(rank, (256 << 10) + kMoments);
    model.ExpectTheDonors();
  });
}

TEST(NcclHealing, JoinersPassTheStateOnFromGpuToGpu) {
  RunRanks({.replicas = 4}, [](Rank& rank) {
    Model model(rank);
    rank.Begin();
    const bool donor = rank.manager().is_primary();
    EXPECT_LT(ReadControl("copied_bytes"), kFewBytes);
    EXPECT_EQ(ReadControl("received_bytes"), donor || OnRealGpu() ? 0 : kWeights + kMoments);
    EXPECT_TRUE(Require(model.sync.Commit()));
    std::array<int32_t, 1> source = {donor ? rank.replica : 0};
    Require(rank.lane().Allreduce(Tensor(source)).Wait());
    EXPECT_TRUE(model.weights.Read() == InputOf(kFloat32, source[0], kWeights / 4));
    rank.Meet("the end", 4);
  });
}

TEST(NcclHealing, StagesOnTheHostWhatTheGpuHasNoRoomFor) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    Model model(rank);
    // That leaves none for hashing either.
    if (rank.replica == 1) SetControl("memory_bytes", ReadControl("used_bytes") + 4 * kMoments);
    model.Join(rank, 2);
    ExpectReceived(rank, kMoments);
    model.ExpectTheDonors();
  });
}

TEST(NcclHealing, NoticesDamageAndThenDoesWithoutNccl) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    Model model(rank);
    SetControl("corrupt", 1000);
    model.Join(rank, 2);
    EXPECT_EQ(ReadControl("corrupt") < 1000, rank.replica == 1);
    model.ExpectTheDonors();
  });
}

TEST(NcclHealing, GoesOnWithAnotherDonorIfOneDiesInTheMiddle) {
  NEEDS_STAND_IN();
  const RankSetup setup = {
      .replicas = 3, .options = {.min_replicas = 1}, .endings = {{0, {-SIGKILL, ""}}}};
  RunRanks(setup, [](Rank& rank) {
    Model model(rank);
    if (rank.replica == 2) {
      rank.AwaitAnnouncement("two");
    } else {
      model.Join(rank, 2);
    }
    std::jthread killer;
    if (rank.replica == 0) {
      killer = std::jthread([] {
        Await("a joiner", [] { return ReadControl("communicators") > 1; });
        SetControl("stall");
        Await("a transfer", [] { return ReadControl("running_collectives") > 0; });
        raise(SIGKILL);
      });
      rank.Announce("two");
    }
    // The joiner has come once there is a contributor besides the second replica, and the first has
    // gone once that is the primary.
    do {
      rank.Begin();
    } while (!Require(model.sync.Commit()) || rank.replica == 0 || rank.lane().size() != 2 ||
             rank.lane().rank() != rank.replica - 1);
    model.ExpectTheDonors();
  });
}

}  // namespace
}  // namespace lightship::test
