#include "server/launcher/options.h"

#include "absl/strings/str_cat.h"
#include "lib/base/random.h"

namespace lightship::launcher {

absl::Status RunOptions::Validate() const {
  if (command.empty()) {
    return absl::InvalidArgumentError(
        "there is no command to run; put it after --, as in: lightship run --replicas 3 -- "
        "./train");
  }
  if (replicas < 1) return absl::InvalidArgumentError("--replicas must be at least 1");
  if (ranks_per_replica.value_or(1) < 1) {
    return absl::InvalidArgumentError("--ranks-per-replica must be at least 1");
  }
  if (nodes_per_replica.value_or(1) < 1) {
    return absl::InvalidArgumentError("--nodes-per-replica must be at least 1");
  }
  if (!address && nodes_per_replica.value_or(1) > 1) {
    return absl::InvalidArgumentError(
        "--nodes-per-replica needs --address, since the nodes meet at a lighthouse");
  }
  if (address && kill_every) {
    return absl::InvalidArgumentError(
        "--kill-every cannot go with --address, since one node cannot tell who has the state");
  }
  if (!address && int64_t{replicas} * ranks_per_replica.value_or(1) > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--replicas times --ranks-per-replica must be at most ", kMaxRanks,
        "; for a larger job, start `lightship lighthouse`, and use --address on each node"));
  }
  if (max_restarts.value_or(0) < 0) {
    return absl::InvalidArgumentError("--max-restarts must not be negative");
  }
  if (kill_every && *kill_every <= Duration::zero()) {
    return absl::InvalidArgumentError(
        "--kill-every must be more than 0; leave it out for no kills");
  }
  if (kill_until_step && !kill_every) {
    return absl::InvalidArgumentError("--kill-until-step needs --kill-every");
  }
  if (kill_until_step.value_or(0) < 0) {
    return absl::InvalidArgumentError("--kill-until-step must not be negative");
  }
  return absl::OkStatus();
}

std::string ReplicaName(int index) {
  constexpr int kLetters = 26;
  std::string name;
  for (; index >= 0; index = index / kLetters - 1) {
    name.insert(name.begin(), static_cast<char>('a' + index % kLetters));
  }
  return name;
}

std::string RankName(const std::string& replica, int rank, int ranks_per_replica) {
  return ranks_per_replica == 1 ? replica : absl::StrCat(replica, "/", rank);
}

std::string RandomName() { return absl::StrCat(absl::Hex(base::RandomId(), absl::kZeroPad16)); }

}  // namespace lightship::launcher
