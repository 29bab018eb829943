#include "server/cli/default_store.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/net/address.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "server/store/store.h"

namespace lightship::cli {
namespace {

constexpr Duration kLongestWatch = std::chrono::seconds(15);
constexpr Duration kWatchInterval = std::chrono::milliseconds(50);

absl::StatusOr<std::string> StateDirectory() {
  // The XDG specification says to ignore a path that is not absolute.
  if (const char* state = std::getenv("XDG_STATE_HOME"); state != nullptr && *state == '/') {
    return absl::StrCat(state, "/lightship");
  }
  if (const char* home = std::getenv("HOME"); home != nullptr && *home == '/') {
    return absl::StrCat(home, "/.local/state/lightship");
  }
  return absl::FailedPreconditionError(
      "neither XDG_STATE_HOME nor HOME says where to keep records; give --store file:DIRECTORY");
}

// Whether a lighthouse that only another machine can reach is renewing its lease. A record alone
// does not show that, and may even be this machine's own, from when it had another name.
bool LedFromElsewhere(server::Store& store) {
  const Time start = Clock::now();
  for (std::string first_version;; std::this_thread::sleep_for(kWatchInterval)) {
    const absl::StatusOr<server::Versioned> found = store.Read(protocol::kLeaderKey);
    // The lighthouse reports any trouble with the record when it starts.
    if (!found.ok()) return false;
    const auto leader = protocol::DecodeLeaderRecord(found->value);
    if (!leader.ok() || absl::StartsWith(leader->seat(), net::HostName() + " ")) return false;
    const auto address = net::ParseAddress(leader->address(), protocol::kDefaultPort);
    if (!address.ok() || !address->is_local()) return false;
    if (first_version.empty()) first_version = found->version;
    if (found->version != first_version) return true;
    const Duration lease = std::chrono::milliseconds(leader->lease_ms());
    if (Clock::now() - start >= std::min(lease / 2, kLongestWatch)) return false;
  }
}

}  // namespace

absl::StatusOr<std::string> DefaultStoreUri() {
  ASSIGN_OR_RETURN(const std::string common, StateDirectory());
  const std::string own =
      absl::StrCat(common, "/hosts/", absl::StrReplaceAll(net::HostName(), {{"/", "_"}}));
  if (std::error_code ignored; std::filesystem::exists(own, ignored)) return "file:" + own;
  ASSIGN_OR_RETURN(const auto store, server::OpenStore("file:" + common));
  if (!LedFromElsewhere(*store)) return "file:" + common;
  base::Log(base::LogLevel::kWarning, "another machine's lighthouse is using ", common,
            ", so this machine keeps its records in ", own,
            " from now on. Any that it had stay behind; give --store to choose");
  return "file:" + own;
}

}  // namespace lightship::cli
