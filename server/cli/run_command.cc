#include "server/cli/run_command.h"

#include <fcntl.h>
#include <unistd.h>

#include <functional>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/address.h"
#include "lib/protocol/common/limits.h"
#include "server/cli/agent_client.h"
#include "server/launcher/agent.h"
#include "server/launcher/run.h"

namespace lightship::cli {
namespace {

template <typename Integer>
absl::StatusOr<Integer> ParseInteger(absl::string_view text) {
  Integer value = 0;
  if (absl::SimpleAtoi(text, &value)) return value;
  return absl::InvalidArgumentError(
      absl::StrCat(base::Quoted(text), " is not a whole number, or is out of range"));
}

// Leaves `option` at its default if the flag was not given.
absl::Status Read(const char* flag, const std::optional<std::string>& text, auto parse,
                  auto& option) {
  if (!text) return absl::OkStatus();
  const auto value = parse(*text);
  if (value.ok()) option = *value;
  return base::Annotate(value.status(), flag);
}

absl::StatusOr<launcher::RunOptions> ToOptions(const RunFlags& flags) {
  if (!flags.unknown.empty()) {
    return absl::InvalidArgumentError(base::Quoted(flags.unknown.front()) +
                                      " is not an option (see --help); the command goes after --");
  }
  // Short, because the user may want to type it next time.
  const uint64_t seed = base::RandomId() % 1'000'000;
  launcher::RunOptions options = {.command = flags.command, .log = flags.log, .seed = seed};
  if (flags.address) {
    const auto addresses = net::ParseAddresses(*flags.address, protocol::kDefaultPort);
    RETURN_IF_ERROR(base::Annotate(addresses.status(), "--address"));
    if (flags.http) {
      return absl::InvalidArgumentError(
          "--http cannot go with --address; give it to `lightship lighthouse`");
    }
    options.address = base::Trimmed(*flags.address);
    // The scheduler has a deadline of its own, and until then the ranks may as well go on saving.
    options.stop_grace = std::chrono::minutes(10);
  } else if (!flags.replicas) {
    return absl::InvalidArgumentError(
        "--replicas is required, unless --address names a lighthouse to join");
  }
  RETURN_IF_ERROR(Read("--nodes-per-replica", flags.nodes_per_replica, ParseInteger<int>,
                       options.nodes_per_replica));
  RETURN_IF_ERROR(Read("--replicas", flags.replicas, ParseInteger<int>, options.replicas));
  RETURN_IF_ERROR(Read("--ranks-per-replica", flags.ranks_per_replica, ParseInteger<int>,
                       options.ranks_per_replica));
  RETURN_IF_ERROR(
      Read("--max-restarts", flags.max_restarts, ParseInteger<int>, options.max_restarts));
  RETURN_IF_ERROR(Read("--stop-grace", flags.stop_grace, base::ParseDuration, options.stop_grace));
  RETURN_IF_ERROR(Read("--kill-every", flags.kill_every, base::ParseDuration, options.kill_every));
  RETURN_IF_ERROR(Read("--kill-until-step", flags.kill_until_step, ParseInteger<int64_t>,
                       options.kill_until_step));
  RETURN_IF_ERROR(Read("--seed", flags.seed, ParseInteger<uint64_t>, options.seed));
  if (flags.http) options.http = *flags.http;
  RETURN_IF_ERROR(options.Validate());
  return options;
}

// Opens /dev/null for each standard stream that is closed. Otherwise the next pipe or socket would
// get that descriptor, and be mistaken for the stream.
void OpenStandardStreams() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

launcher::RunResult Launch(const RunFlags& flags) {
  constexpr int kUsageError = 2;
  const absl::StatusOr<launcher::RunOptions> options = ToOptions(flags);
  if (!options.ok()) return {options.status(), kUsageError};
  OpenStandardStreams();
  if (!options->address) return launcher::Run(*options);

  const launcher::Environment environment = launcher::CurrentEnvironment();
  const std::string host = net::HostName();
  const std::string unique = absl::StrCat(base::Printable(host.substr(0, host.find('.')), 64), "-",
                                          launcher::RandomName().substr(0, 8));
  auto placement = launcher::PlaceNode(*options, environment, unique);
  if (!placement.ok()) return {placement.status(), kUsageError};
  if (placement->node.empty()) placement->node = host;
  AgentClient client(*options->address, environment);
  return launcher::RunAgent(*options, *placement, std::bind_front(&AgentClient::Meet, &client));
}

}  // namespace

int RunJob(const RunFlags& flags) {
  const auto [status, exit_code] = Launch(flags);
  if (!status.ok()) std::cerr << "lightship run: " + base::Printable(status.message()) + "\n";
  return exit_code;
}

}  // namespace lightship::cli
