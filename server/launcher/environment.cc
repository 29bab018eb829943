#include "server/launcher/environment.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/base/text.h"
#include "lib/protocol/common/agent_report.h"

namespace lightship::launcher {

Environment CurrentEnvironment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::pair<std::string, std::string> variable = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    environment.insert(std::move(variable));
  }
  return environment;
}

std::string ValueOf(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : base::Trimmed(found->second);
}

std::vector<std::string> VisibleGpus(const Environment& environment, const std::string& devices) {
  std::vector<std::string> gpus;
  if (const auto listed = environment.find("CUDA_VISIBLE_DEVICES"); listed != environment.end()) {
    for (const absl::string_view entry : absl::StrSplit(listed->second, ',')) {
      const std::string name(base::Trimmed(entry));
      // CUDA ignores all from an invalid entry on, and -1 is the usual way to hide the GPUs.
      if (name.empty() || name.starts_with('-')) break;
      gpus.push_back(name);
    }
    return gpus;
  }
  // A container may see the files of GPUs that it cannot open. CUDA numbers the rest from 0.
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(devices, ignored)) {
    const std::string name = file.path().filename();
    absl::string_view number = name;
    if (unsigned index = 0; absl::ConsumePrefix(&number, "nvidia") &&
                            absl::SimpleAtoi(number, &index) &&
                            access(file.path().c_str(), R_OK | W_OK) == 0) {
      gpus.push_back(absl::StrCat(gpus.size()));
    }
  }
  return gpus;
}

std::vector<std::string> ShareOfGpus(const std::vector<std::string>& gpus, int replica,
                                     int replicas, int ranks_per_replica) {
  const size_t each = std::max<size_t>(ranks_per_replica, gpus.size() / replicas);
  std::vector<std::string> share;
  for (size_t i = 0; each < gpus.size() && i < each; ++i) {
    share.push_back(gpus[(replica * each + i) % gpus.size()]);
  }
  return share;
}

Environment RankEnvironment(Environment inherited, const Placement& placement) {
  const std::string rank = absl::StrCat(placement.rank);
  const std::string ranks = absl::StrCat(placement.ranks_per_replica);
  const int local_ranks = placement.ranks_per_replica / placement.nodes;
  // torch.distributed sees one replica as its whole world.
  Environment environment = {
      {"LIGHTSHIP_ADDRESS", placement.lighthouse},
      {"LIGHTSHIP_REPLICA", placement.replica},
      {protocol::AgentReport::kVariable, placement.agent},
      {"RANK", rank},
      {"WORLD_SIZE", ranks},
      {"LOCAL_RANK", absl::StrCat(placement.rank % local_ranks)},
      {"LOCAL_WORLD_SIZE", absl::StrCat(local_ranks)},
      {"GROUP_RANK", absl::StrCat(placement.node)},
      {"MASTER_ADDR", placement.master_host},
      {"MASTER_PORT", absl::StrCat(placement.master_port)},
  };
  if (!placement.gpus.empty()) {
    environment["CUDA_VISIBLE_DEVICES"] = absl::StrJoin(placement.gpus, ",");
  }
  // What is no port is left for the trainer to refuse.
  if (int port = 0; absl::SimpleAtoi(ValueOf(inherited, "LIGHTSHIP_DATA_PORT"), &port) &&
                    port > 0 && port <= UINT16_MAX) {
    environment["LIGHTSHIP_DATA_PORT"] = absl::StrCat(port + placement.index_on_node);
  }
  Environment defaults = {
      {"LIGHTSHIP_JOB", placement.job},
      {"LIGHTSHIP_RUN_ID", placement.run_id},
      // Gloo would listen wherever the host's name points, which is often loopback.
      {"GLOO_SOCKET_IFNAME", placement.interface},
      // Python holds its output back when that goes to a pipe.
      {"PYTHONUNBUFFERED", "1"},
  };
  // These two outrank RANK and WORLD_SIZE. An agent leaves them out, so that its command may be a
  // torchrun that starts the ranks itself.
  inherited.erase("LIGHTSHIP_RANK");
  inherited.erase("LIGHTSHIP_RANKS_PER_REPLICA");
  if (placement.on_one_machine) {
    environment["LIGHTSHIP_RANK"] = rank;
    environment["LIGHTSHIP_RANKS_PER_REPLICA"] = ranks;
    // A holder that has vanished is dead, and not merely out of reach.
    defaults["LIGHTSHIP_RESTART_GRACE"] = "1s";
  }
  environment.merge(inherited);
  for (const auto& [name, value] : defaults) {
    if (!value.empty() && ValueOf(environment, name).empty()) environment[name] = value;
  }
  return environment;
}

}  // namespace lightship::launcher
