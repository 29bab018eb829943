#include "server/launcher/environment.h"

#include <unistd.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/text.h"

namespace lightship::launcher {

Environment CurrentEnvironment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::pair<std::string, std::string> variable = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    environment.insert(std::move(variable));
  }
  return environment;
}

Environment RankEnvironment(Environment inherited, const Placement& placement) {
  const std::string rank = absl::StrCat(placement.rank);
  const std::string ranks = absl::StrCat(placement.ranks_per_replica);
  // torch.distributed sees one replica as its whole world.
  Environment environment = {
      {"LIGHTSHIP_ADDRESS", placement.lighthouse},
      {"LIGHTSHIP_REPLICA", placement.replica},
      {"LIGHTSHIP_RANK", rank},
      {"LIGHTSHIP_RANKS_PER_REPLICA", ranks},
      {"RANK", rank},
      {"WORLD_SIZE", ranks},
      {"LOCAL_RANK", rank},
      {"LOCAL_WORLD_SIZE", ranks},
      {"MASTER_ADDR", "127.0.0.1"},
      {"MASTER_PORT", absl::StrCat(placement.master_port)},
  };
  environment.merge(inherited);

  const Environment defaults = {
      {"LIGHTSHIP_JOB", "default"},
      {"LIGHTSHIP_RUN_ID", placement.run_id},
      // On one machine, a holder that has vanished is dead and not merely out of reach.
      {"LIGHTSHIP_RESTART_GRACE", "1s"},
      // Python holds its output back when that goes to a pipe.
      {"PYTHONUNBUFFERED", "1"},
  };
  for (const auto& [name, value] : defaults) {
    if (base::Trimmed(environment[name]).empty()) environment[name] = value;
  }
  return environment;
}

}  // namespace lightship::launcher
