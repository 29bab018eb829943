// Ranks that disagree on their collectives or their gradients are told who differed and how.

#include <array>
#include <string>
#include <vector>

#include "tests/gradients/lab.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;

// The others' last collective is an allreduce sum of 4 x fp32.
struct Slip {
  std::string name;
  std::function<Work(ProcessGroup&, std::array<float, 8>&)> instead;
  std::vector<std::string> told;
};

Work Usual(ProcessGroup& group, std::array<float, 8>& memory) {
  return group.Allreduce(Tensor(memory.data(), 4));
}

std::vector<Slip> Slips() {
  const std::string usual = "allreduce sum, 4 x fp32";
  return {
      {"Length",
       [](auto& group, auto& memory) { return group.Allreduce(Tensor(memory.data(), 5)); },
       {usual, "allreduce sum, 5 x fp32"}},
      {"Type",
       [](auto& group, auto& memory) {
         return group.Allreduce(Tensor(memory.data(), 4, DataType::kInt32));
       },
       {usual, "allreduce sum, 4 x int32"}},
      {"Operation",
       [](auto& group, auto& memory) {
         return group.Allreduce(Tensor(memory.data(), 4), ReduceOp::kMax);
       },
       {usual, "allreduce max, 4 x fp32"}},
      {"Collective",
       [](auto& group, auto& memory) { return group.Broadcast(Tensor(memory.data(), 4)); },
       {usual, "broadcast"}},
      {"Skipped",
       [](auto&, auto&) { return Work(); },
       {"voted after 1 collective", "in number 2 (" + usual + ")", "barrier"}},
      {"Added",
       [](auto& group, auto& memory) {
         Usual(group, memory).Wait().IgnoreError();
         return group.Allreduce(Tensor(memory.data(), 1), ReduceOp::kMax);
       },
       {"voted after 2 collectives", "in number 3 (allreduce max, 1 x fp32)", usual}},
  };
}

class Mismatch : public ::testing::TestWithParam<Slip> {
 protected:
  // One step in which `culprit` slips, and then a good one.
  static void SlipOnce(Manager& manager, ProcessGroup& group, const std::string& culprit) {
    const bool slips = manager.replica() + "/" + std::to_string(manager.rank()) == culprit;
    std::array<float, 8> memory{};
    Begin(manager);
    group.Barrier().Wait().IgnoreError();
    (slips ? GetParam().instead(group, memory) : Usual(group, memory)).Wait().IgnoreError();
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    EXPECT_THAT(manager.last_error(), AllOf(HasSubstr("step 0"), HasSubstr(culprit)));
    for (const std::string& text : GetParam().told) {
      EXPECT_THAT(manager.last_error(), HasSubstr(text));
    }

    Begin(manager);
    memory[0] = 1;
    EXPECT_OK(Usual(group, memory).Wait());
    EXPECT_EQ(memory[0], group.size());
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  }
};
INSTANTIATE_TEST_SUITE_P(, Mismatch, ::testing::ValuesIn(Slips()),
                         [](const auto& slip) { return slip.param.name; });

TEST_P(Mismatch, InTheLaneIsExplainedToEveryRank) {
  Lab(3).Run([](Manager& manager, int) { SlipOnce(manager, manager.process_group(), "b/0"); });
}

TEST_P(Mismatch, InsideAReplicaIsExplainedToEveryRank) {
  Lab(2, {.ranks_per_replica = 2}).Run([](Manager& manager, int) {
    SlipOnce(manager, manager.replica_group(), "b/1");
  });
}

TEST(LastingMismatch, EndsTheJobWithTheDiagnosis) {
  Lab(2, {.max_retries = 3}).Run([](Manager& manager, int replica) {
    std::vector<float> values(4 + replica);
    for (int attempt = 0; attempt < 3; ++attempt) {
      Begin(manager);
      EXPECT_THAT(manager.Allreduce(Tensor(values)).Wait(),
                  Fails(StatusCode::kFailedPrecondition, "5 x fp32"));
      EXPECT_FALSE(Require(manager.ShouldCommit()));
    }
    EXPECT_THAT(manager.StartStep(),
                AllOf(Fails(StatusCode::kAborted, "max_retries"),
                      Fails(StatusCode::kAborted, "b/0 called allreduce sum, 5 x fp32")));
  });
}

TEST(GradientMismatch, AReplicaThatVotesWithoutReducingIsNamed) {
  Lab(2).Run([](Manager& manager, int replica) {
    Begin(manager);
    if (replica == 1) {
      EXPECT_FALSE(Require(manager.ShouldCommit()));
      Begin(manager);
    } else {
      EXPECT_FALSE(Require(GradientSync(manager).Commit()));
    }
    EXPECT_THAT(manager.last_error(),
                HasSubstr("b/0 voted after 0 gradient collectives, while a/0 waits in number 1"));
  });
}

// The rank that skips is itself blocked, in the gradients' group, and has not voted.
TEST(GradientMismatch, SkippingACollectiveOnTheWayToCommitIsNoDeadlock) {
  for (const bool in_lane : {true, false}) {
    Lab(2, {.ranks_per_replica = 2}).Run([&](Manager& manager, int replica) {
      float gradient = 1;
      GradientSync sync(manager);
      sync.Add("gradient", Tensor(&gradient, 1));
      Begin(manager);
      if (replica == 0 || manager.rank() == 0) {
        (in_lane ? manager.process_group() : manager.replica_group())
            .Barrier()
            .Wait()
            .IgnoreError();
      }
      EXPECT_FALSE(Require(sync.Commit()));
      EXPECT_THAT(manager.last_error(), AllOf(HasSubstr("b/1"), HasSubstr("barrier")));
      EXPECT_EQ(gradient, 0);

      Begin(manager);
      EXPECT_EQ(sync.batches().size(), 1) << "what was computed beside a mismatch is suspect";
    });
  }
}

// The others have "x" and "y", each 2 x fp32, and the default options.
struct Layout {
  struct Gradient {
    std::string name;
    size_t count = 2;
    DataType type = DataType::kFloat32;
    GradientOptions options = {};
  };

  std::string name;
  std::vector<Gradient> gradients = {{"x"}, {"y"}};
  GradientSyncOptions options = {};
  std::string told = {};
};

std::vector<Layout> Layouts() {
  return {
      {"Order", {{"y"}, {"x"}}, {}, R"(has "y" (2 x fp32) where the primary has "x" (2 x fp32))"},
      {"Length", {{"x"}, {"y", 1}}, {}, R"("y" (1 x fp32) where the primary has "y" (2 x fp32))"},
      {"Type", {{"x"}, {"y", 2, DataType::kBFloat16}}, {}, R"("y" (2 x bf16) where)"},
      {"Missing", {{"x"}}, {}, R"(has nothing more where the primary has "y")"},
      {"Extra", {{"x"}, {"y"}, {"z"}}, {}, R"("z" (2 x fp32) where the primary has nothing more)"},
      {"Sharding", {{"x"}, {"y", 2, DataType::kFloat32, {.sharded = false}}}, {}, "not sharded"},
      {.name = "Operation", .options = {.op = ReduceOp::kSum}, .told = "op sum"},
      {.name = "Predivide", .options = {.predivide = 2}, .told = "predivide 2"},
      {.name = "Wire", .options = {.wire = WireFormat::kCompress}, .told = "wire compress"},
  };
}

class LayoutDifference : public ::testing::TestWithParam<Layout> {};
INSTANTIATE_TEST_SUITE_P(, LayoutDifference, ::testing::ValuesIn(Layouts()),
                         [](const auto& layout) { return layout.param.name; });

TEST_P(LayoutDifference, StopsTheOddReplicaAndTheRestGoOn) {
  Lab(3, {.min_replicas = 2}).Run([](Manager& manager, int) {
    Assemble(manager, 3);
    const int index = manager.process_group().rank();
    const Layout layout = index == 2 ? GetParam() : Layout();
    std::array<float, 6> memory{};
    GradientSync sync(manager, layout.options);
    for (size_t i = 0; const Layout::Gradient& each : layout.gradients) {
      sync.Add(each.name, Tensor(&memory[2 * i++], each.count, each.type), each.options);
    }
    absl::StatusOr<bool> committed;
    do {
      memory.fill(static_cast<float>(1 + index));
      committed = sync.Commit();
    } while (committed.ok() && !*committed && Require(manager.StartStep()));
    if (index == 2) {
      EXPECT_THAT(committed, Fails(StatusCode::kFailedPrecondition, layout.told));
      EXPECT_THAT(manager.StartStep(), Fails(StatusCode::kFailedPrecondition, layout.told));
    } else {
      EXPECT_OK(committed);
      EXPECT_THAT(std::vector(memory.begin(), memory.begin() + 4), Each(1.5));
    }
  });
}

TEST(LateLayoutDifference, AGradientThatOneReplicaAddsInTheMiddleOfAnEpochIsNamed) {
  Lab(2, {.min_replicas = 1}).Run([](Manager& manager, int) {
    Assemble(manager, 2);
    const bool odd = !manager.is_primary();
    std::array<float, 2> memory{};
    GradientSync sync(manager);
    sync.Add("body", Tensor(memory.data(), 1));
    ASSERT_TRUE(Require(sync.Commit()));
    if (odd) sync.Add("head", Tensor(&memory[1], 1));
    absl::StatusOr<bool> committed = false;
    while (committed.ok() && !*committed) {
      Begin(manager);
      committed = sync.Commit();
    }
    if (odd) {
      EXPECT_THAT(committed, Fails(StatusCode::kFailedPrecondition, "this rank has \"head\""));
    } else {
      EXPECT_OK(committed);
      EXPECT_EQ(manager.num_participants(), 1);
    }
  });
}

}  // namespace
}  // namespace lightship::test
