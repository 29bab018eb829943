#include "lib/base/variables.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "lib/base/text.h"

namespace lightship::base {
namespace {

constexpr absl::string_view kPrefix = "LIGHTSHIP_";

// What may follow the prefix: a trainer's options, of which the commands read a few, and the log
// level. A test compares this with the options.
constexpr auto kVariables = std::to_array<absl::string_view>({"ABORT_TIMEOUT",
                                                              "ADDRESS",
                                                              "ADVERTISE",
                                                              "AUDIT_EVERY",
                                                              "BACKEND",
                                                              "BALANCE",
                                                              "BATCHES_PER_REPLICA",
                                                              "DATA_PORT",
                                                              "DRAIN_ON_SIGTERM",
                                                              "ENCRYPT",
                                                              "GLOBAL_BATCHES",
                                                              "HEAL",
                                                              "HEARTBEAT_TIMEOUT",
                                                              "JOB",
                                                              "LIGHTHOUSE_TIMEOUT",
                                                              "LOG_LEVEL",
                                                              "MAX_REPLICAS",
                                                              "MAX_RETRIES",
                                                              "MIN_REPLICAS",
                                                              "NODE",
                                                              "RANK",
                                                              "RANKS_PER_REPLICA",
                                                              "REPLICA",
                                                              "RESTART_GRACE",
                                                              "RETRY_TIMEOUT",
                                                              "RUN_ID",
                                                              "SPARES",
                                                              "STRAGGLER_TIMEOUT",
                                                              "TLS_CA",
                                                              "TLS_CERT",
                                                              "TLS_KEY",
                                                              "TOKEN",
                                                              "TOKEN_FILE"});

bool IsRead(absl::string_view name) {
  return absl::ConsumePrefix(&name, kPrefix) &&
         (std::ranges::find(kVariables, name) != kVariables.end() ||
          // `lightship run` sets this for its ranks.
          name == "AGENT" ||
          // The project's scripts and tests read these.
          name == "PYTHON_ENV" || absl::StartsWith(name, "TEST_") ||
          absl::StartsWith(name, "CHAOS_"));
}

// Kubernetes gives a pod these for each Service, whose name may well start with "lightship".
bool DescribesAService(absl::string_view name, absl::string_view value) {
  const auto has = [name](absl::string_view part) { return absl::StrContains(name, part); };
  if (has("_SERVICE_HOST") || has("_SERVICE_PORT")) return true;
  if (has("_PORT_")) return has("_TCP") || has("_UDP") || has("_SCTP");
  return absl::EndsWith(name, "_PORT") && absl::StrContains(value, "://");
}

// The share of the letters of both names that are in their longest common subsequence. Unlike an
// edit distance, this finds HEARTBEAT_TIMEOUT for HEARTBEAT, and not HEAL.
double Likeness(absl::string_view a, absl::string_view b) {
  std::vector<size_t> common(b.size() + 1);
  for (const char letter : a) {
    for (size_t j = 0, diagonal = 0; j < b.size(); ++j) {
      const size_t best = letter == b[j] ? diagonal + 1 : std::max(common[j], common[j + 1]);
      diagonal = std::exchange(common[j + 1], best);
    }
  }
  return 2 * static_cast<double>(common.back()) / static_cast<double>(a.size() + b.size());
}

absl::string_view NearestVariable(absl::string_view name) {
  const std::string typed = absl::AsciiStrToUpper(name.substr(kPrefix.size(), 100));
  return std::ranges::max(kVariables, {},
                          [&](absl::string_view known) { return Likeness(typed, known); });
}

bool FirstWarningOf(absl::string_view name) {
  struct Warned {
    Mutex mutex;
    std::set<std::string> names ABSL_GUARDED_BY(mutex);
  };
  static auto& warned = *new Warned;
  const MutexLock lock(warned.mutex);
  return warned.names.emplace(name).second;
}

}  // namespace

void WarnOfUnknownVariables() {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!absl::StartsWithIgnoreCase(*entry, kPrefix)) continue;
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    const auto [name, value] = parts;
    if (value.empty() || IsRead(name) || DescribesAService(name, value)) continue;
    if (!FirstWarningOf(name)) continue;
    // The value stays out of the log, since it may be a token.
    Log(LogLevel::kWarning, "the variable ", Printable(name, 100),
        " is unknown and has no effect; the nearest name is ", kPrefix, NearestVariable(name));
  }
}

}  // namespace lightship::base
