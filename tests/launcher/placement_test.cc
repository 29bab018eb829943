#include "server/launcher/placement.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/status_matchers.h"

namespace lightship::launcher {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsSupersetOf;
using testing::Key;
using testing::Not;
using testing::Pair;

// Such as "r, node 1 of 2, 4 ranks", or the error.
std::string Placed(const RunOptions& options, const Environment& environment) {
  const absl::StatusOr<NodePlacement> placed = PlaceNode(options, environment, "made-up");
  if (!placed.ok()) return std::string(placed.status().message());
  return absl::StrCat(absl::StrJoin(placed->replicas, " "), placed->named ? "" : "?", ", node ",
                      placed->place ? absl::StrCat(*placed->place) : "?", " of ", placed->nodes,
                      ", ", placed->local_ranks(), " ranks");
}

TEST(PlaceNode, FollowsSlurm) {
  Environment slurm = {{"SLURM_JOB_NAME", "my job"},
                       {"SLURM_JOB_ID", "17"},
                       {"SLURMD_NODENAME", "gpu-3"},
                       {"SLURM_PROCID", "5"},
                       {"SLURM_LOCALID", "0"},
                       {"SLURM_STEP_NUM_TASKS", "6"},
                       {"SLURM_JOB_NODELIST", "gpu-[0-5]"}};
  EXPECT_EQ(Placed({.ranks_per_replica = 8}, slurm), "gpu-3, node ? of 1, 8 ranks");
  EXPECT_EQ(Placed({.ranks_per_replica = 8, .nodes_per_replica = 2}, slurm),
            "2, node 1 of 2, 4 ranks");
  EXPECT_EQ(PlaceNode({}, slurm, "x")->job, "my job");
  EXPECT_EQ(PlaceNode({}, slurm, "x")->run_id, "17");

  slurm["SLURM_LOCALID"] = "1";
  EXPECT_EQ(Placed({}, slurm), "gpu-3.1, node ? of 1, 1 ranks");

  // With a step for each node, all the agents are task 0.
  slurm["SLURM_PROCID"] = "0";
  slurm["SLURM_STEP_NUM_TASKS"] = "1";
  EXPECT_EQ(Placed({.nodes_per_replica = 2}, slurm), "made-up?, node ? of 2, 1 ranks");

  slurm["LIGHTSHIP_JOB"] = " mine ";
  EXPECT_EQ(PlaceNode({}, slurm, "x")->job, "mine");
}

TEST(PlaceNode, FollowsAnIndexedJobAndAJobSet) {
  EXPECT_EQ(Placed({}, {{"JOB_COMPLETION_INDEX", "7"}}), "7, node 0 of 1, 1 ranks");
  EXPECT_EQ(Placed({.nodes_per_replica = 3}, {{"JOB_COMPLETION_INDEX", "7"}}),
            "2, node 1 of 3, 1 ranks");
  EXPECT_EQ(Placed({.replicas = 2, .nodes_per_replica = 2},
                   {{"JOB_COMPLETION_INDEX", "1"}, {"LIGHTSHIP_REPLICA", "set-4"}}),
            "set-4-a set-4-b, node 1 of 2, 1 ranks");
}

TEST(PlaceNode, FollowsALeaderWorkerSet) {
  const Environment pod = {{"LWS_LEADER_ADDRESS", "llm-3.llm.training"},
                           {"LWS_GROUP_SIZE", "4"},
                           {"LWS_WORKER_INDEX", "2"}};
  EXPECT_EQ(Placed({.ranks_per_replica = 32}, pod), "llm-3, node 2 of 4, 8 ranks");
  EXPECT_EQ(Placed({.nodes_per_replica = 2}, pod), "llm-3.1, node 0 of 2, 1 ranks");
}

TEST(PlaceNode, NamesWhatIsWrong) {
  EXPECT_THAT(Placed({.ranks_per_replica = 3, .nodes_per_replica = 2}, {}),
              HasSubstr("a multiple of --nodes-per-replica"));
  EXPECT_THAT(Placed({}, {{"LWS_GROUP_SIZE", "0"}}), HasSubstr("over 0 nodes"));
  EXPECT_THAT(Placed({.ranks_per_replica = 1024}, {}), HasSubstr("at most 256 ranks"));
  EXPECT_THAT(Placed({}, {{"JOB_COMPLETION_INDEX", "$(INDEX)"}}),
              HasSubstr("JOB_COMPLETION_INDEX is \"$(INDEX)\""));
  EXPECT_THAT(Placed({}, {{"LIGHTSHIP_REPLICA", std::string(101, 'r')}}),
              HasSubstr("LIGHTSHIP_REPLICA is"));
}

TEST(RankEnvironment, PlacesARankOfAReplicaThatSpansNodes) {
  const Environment environment = RankEnvironment(
      {{"LIGHTSHIP_DATA_PORT", " 7000"}, {"LIGHTSHIP_RANK", "0"}}, {.rank = 6,
                                                                    .ranks_per_replica = 8,
                                                                    .node = 1,
                                                                    .nodes = 2,
                                                                    .index_on_node = 2,
                                                                    .on_one_machine = false,
                                                                    .master_host = "10.0.0.2",
                                                                    .interface = "ib0"});
  EXPECT_THAT(environment,
              IsSupersetOf({Pair("RANK", "6"), Pair("WORLD_SIZE", "8"), Pair("LOCAL_RANK", "2"),
                            Pair("LOCAL_WORLD_SIZE", "4"), Pair("GROUP_RANK", "1"),
                            Pair("MASTER_ADDR", "10.0.0.2"), Pair("GLOO_SOCKET_IFNAME", "ib0"),
                            Pair("LIGHTSHIP_DATA_PORT", "7002")}));
  // A holder on another node may only be out of reach, and a torchrun must be free to set the rank.
  for (const char* unset : {"LIGHTSHIP_RESTART_GRACE", "LIGHTSHIP_RANK", "LIGHTSHIP_RUN_ID"}) {
    EXPECT_THAT(environment, Not(Contains(Key(unset))));
  }
}

}  // namespace
}  // namespace lightship::launcher
