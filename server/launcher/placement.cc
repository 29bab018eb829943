#include "server/launcher/placement.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"

namespace lightship::launcher {
namespace {

// What a scheduler says of this agent.
struct Scheduled {
  std::string replica;  // Empty if it names none.
  std::optional<uint32_t> place;
};

absl::StatusOr<std::optional<uint32_t>> NumberIn(const Environment& environment, const char* name) {
  const std::string text = ValueOf(environment, name);
  if (text.empty()) return std::nullopt;
  if (uint32_t number = 0; absl::SimpleAtoi(text, &number)) return number;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", base::Quoted(text), ", which is not a whole number"));
}

// Each run of `nodes` agents is a replica.
Scheduled ByIndex(uint32_t index, uint32_t nodes) {
  return {absl::StrCat(index / nodes), index % nodes};
}

absl::StatusOr<Scheduled> FromSlurm(const Environment& environment, uint32_t task, uint32_t nodes) {
  if (nodes == 1) {
    ASSIGN_OR_RETURN(const auto local, NumberIn(environment, "SLURM_LOCALID"));
    const std::string node = ValueOf(environment, "SLURMD_NODENAME");
    if (node.empty()) return ByIndex(task, nodes);
    return Scheduled{local.value_or(0) == 0 ? node : absl::StrCat(node, ".", *local)};
  }
  // Tasks are numbered within their step, so a step of one task says nothing about the others.
  ASSIGN_OR_RETURN(const auto tasks, NumberIn(environment, "SLURM_STEP_NUM_TASKS"));
  const bool alone = tasks ? *tasks == 1 : !ValueOf(environment, "SLURM_JOB_NODELIST").empty();
  return alone && task == 0 ? Scheduled() : ByIndex(task, nodes);
}

absl::StatusOr<Scheduled> FromScheduler(const Environment& environment, uint32_t nodes) {
  ASSIGN_OR_RETURN(const auto task, NumberIn(environment, "SLURM_PROCID"));
  if (task) return FromSlurm(environment, *task, nodes);

  ASSIGN_OR_RETURN(const auto worker, NumberIn(environment, "LWS_WORKER_INDEX"));
  if (const std::string leader = ValueOf(environment, "LWS_LEADER_ADDRESS");
      worker && !leader.empty()) {
    // The address starts with the name of the group's first pod.
    const std::string group = leader.substr(0, leader.find('.'));
    return Scheduled{*worker < nodes ? group : absl::StrCat(group, ".", *worker / nodes),
                     *worker % nodes};
  }

  ASSIGN_OR_RETURN(const auto index, NumberIn(environment, "JOB_COMPLETION_INDEX"));
  return index ? ByIndex(*index, nodes) : Scheduled();
}

std::string FirstValueOf(const Environment& environment, const char* first, const char* second) {
  const std::string value = ValueOf(environment, first);
  return value.empty() ? ValueOf(environment, second) : value;
}

}  // namespace

absl::StatusOr<NodePlacement> PlaceNode(const RunOptions& options, const Environment& environment,
                                        const std::string& unique) {
  ASSIGN_OR_RETURN(const auto group_size, NumberIn(environment, "LWS_GROUP_SIZE"));
  const int64_t nodes =
      options.nodes_per_replica ? *options.nodes_per_replica : int64_t{group_size.value_or(1)};
  const int64_t ranks = options.ranks_per_replica ? *options.ranks_per_replica : nodes;
  if (nodes < 1 || ranks % nodes != 0 || ranks > protocol::kMaxRanksPerReplica) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a replica of ", ranks, " ranks cannot be spread over ", nodes,
        " nodes; --ranks-per-replica counts the ranks on all of them, so make it a multiple of "
        "--nodes-per-replica, up to ",
        protocol::kMaxRanksPerReplica));
  }
  if (options.replicas * (ranks / nodes) > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrCat("a node can have at most ", kMaxRanks,
                     " ranks; lower --replicas, or raise --nodes-per-replica"));
  }
  NodePlacement placement = {
      .job = FirstValueOf(environment, "LIGHTSHIP_JOB", "SLURM_JOB_NAME"),
      .run_id = FirstValueOf(environment, "LIGHTSHIP_RUN_ID", "SLURM_JOB_ID"),
      .node = ValueOf(environment, "LIGHTSHIP_NODE"),
      .nodes = static_cast<int>(nodes),
      .ranks_per_replica = static_cast<int>(ranks)};
  if (placement.job.empty()) placement.job = "default";
  RETURN_IF_ERROR(protocol::ValidateName("LIGHTSHIP_JOB", placement.job));

  ASSIGN_OR_RETURN(const Scheduled scheduled, FromScheduler(environment, placement.nodes));
  std::string name = ValueOf(environment, "LIGHTSHIP_REPLICA");
  if (name.empty()) name = scheduled.replica;
  placement.named = !name.empty();
  placement.place = scheduled.place;
  if (name.empty()) name = unique;
  for (int i = 0; i < options.replicas; ++i) {
    placement.replicas.push_back(options.replicas == 1 ? name : name + "-" + ReplicaName(i));
    RETURN_IF_ERROR(protocol::ValidateName("LIGHTSHIP_REPLICA", placement.replicas.back()));
  }
  return placement;
}

}  // namespace lightship::launcher
