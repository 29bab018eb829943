#include "server/cli/lighthouse_command.h"

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/cli/daemon.h"
#include "server/cli/default_store.h"
#include "server/cli/health_flag.h"
#include "server/lighthouse/server.h"

namespace lightship::cli {
namespace {

// The leader renews its lease four times within it, each at one of its ticks.
constexpr Duration kShortestLease = std::chrono::milliseconds(100);
constexpr Duration kLongestLease = std::chrono::hours(1);

// Starts a lighthouse on the store `uri`. If that is empty, it becomes the default one.
absl::StatusOr<std::unique_ptr<server::LighthouseServer>> StartOnStore(
    server::LighthouseOptions options, std::string& uri) {
  const bool by_default = base::Trimmed(uri).empty();
  if (by_default) {
    ASSIGN_OR_RETURN(uri, DefaultStoreUri());
  }
  ASSIGN_OR_RETURN(options.store, server::OpenStore(uri));
  ASSIGN_OR_RETURN(auto lighthouse, server::LighthouseServer::Start(options));
  if (!by_default || lighthouse->leading()) return lighthouse;
  // Another machine's lighthouse may have started at the same moment, and won the store.
  ASSIGN_OR_RETURN(const std::string own, DefaultStoreUri());
  if (own == uri) return lighthouse;
  lighthouse.reset();
  uri = own;
  return StartOnStore(std::move(options), uri);
}

absl::StatusOr<Duration> ParseLease(const std::string& flag) {
  ASSIGN_OR_RETURN(const Duration lease, base::ParseDuration(flag));
  if (lease >= kShortestLease && lease <= kLongestLease) return lease;
  return absl::InvalidArgumentError(absl::StrCat(base::Quoted(flag), " is out of range; give from ",
                                                 base::FormatDuration(kShortestLease), " to ",
                                                 base::FormatDuration(kLongestLease)));
}

}  // namespace

absl::Status RunLighthouse(const LighthouseFlags& flags) {
  RETURN_IF_ERROR(PrepareDaemon(flags.log_level, flags.log_format));
  server::LighthouseOptions options = {.listen = flags.listen,
                                       .advertise = flags.advertise,
                                       .tls = flags.tls,
                                       .token_key_file = flags.token_key_file,
                                       .operator_token_file = flags.operator_token_file,
                                       .insecure = flags.insecure,
                                       .http = flags.http.value_or("127.0.0.1"),
                                       .http_may_move = !flags.http,
                                       .http_hosts = flags.http_hosts};
  if (!flags.keep_finished.empty()) {
    const auto keep = base::ParseDuration(flags.keep_finished);
    RETURN_IF_ERROR(base::Annotate(keep.status(), "--keep-finished"));
    options.keep_finished = *keep;
  }
  if (!flags.lease.empty()) {
    const absl::StatusOr<Duration> lease = ParseLease(flags.lease);
    RETURN_IF_ERROR(base::Annotate(lease.status(), "--lease"));
    options.lease = *lease;
  }
  const absl::StatusOr<Duration> stop_grace = base::ParseDuration(flags.stop_grace);
  RETURN_IF_ERROR(base::Annotate(stop_grace.status(), "--stop-grace"));
  std::string uri = flags.store;
  ASSIGN_OR_RETURN(const auto lighthouse, StartOnStore(std::move(options), uri));
  ASSIGN_OR_RETURN(const auto health,
                   ServeHealth(flags.health, [&] { return lighthouse->last_turn(); }));
  base::Log(base::LogLevel::kInfo, "the store is ", base::Trimmed(uri));
  if (!lighthouse->url().empty()) {
    base::Log(base::LogLevel::kInfo, "the dashboard is at ", lighthouse->url());
  }
  ServeUntilSignalled(lighthouse->address());
  lighthouse->GiveWay();
  StayForDrains(
      *stop_grace, [&] { return lighthouse->StillNeeded(); },
      [&] { return lighthouse->HandingOver(); });
  return absl::OkStatus();
}

}  // namespace lightship::cli
