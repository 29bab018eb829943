#include "server/cli/run_command.h"

#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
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

int Fail(const absl::Status& status, int exit_code) {
  std::cerr << "lightship run: " + base::Printable(status.message()) + "\n";
  return exit_code;
}

}  // namespace

int RunJob(const RunFlags& flags) {
  constexpr int kUsageError = 2;
  constexpr int kSignalled = 128;
  const absl::StatusOr<launcher::RunOptions> options = ToOptions(flags);
  if (!options.ok()) return Fail(options.status(), kUsageError);
  const launcher::RunResult result = launcher::Run(*options);
  if (result.status.ok()) return EXIT_SUCCESS;
  return Fail(result.status, result.signal != 0 ? kSignalled + result.signal : EXIT_FAILURE);
}

}  // namespace lightship::cli
