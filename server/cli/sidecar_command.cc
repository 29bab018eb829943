#include "server/cli/sidecar_command.h"

#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/cli/daemon.h"
#include "server/cli/health_flag.h"
#include "server/cli/sidecar_metrics.h"
#include "server/sidecar/server.h"

namespace lightship::cli {

absl::Status RunSidecar(const SidecarFlags& flags) {
  RETURN_IF_ERROR(PrepareDaemon(flags.log_level, flags.log_format));
  const absl::StatusOr<Duration> stop_grace = base::ParseDuration(flags.stop_grace);
  RETURN_IF_ERROR(base::Annotate(stop_grace.status(), "--stop-grace"));
  ASSIGN_OR_RETURN(const auto sidecar,
                   server::SidecarServer::Start({.lighthouse = flags.lighthouse,
                                                 .listen = flags.listen,
                                                 .node = flags.node,
                                                 .tls = flags.tls,
                                                 .lighthouse_ca = flags.lighthouse_ca,
                                                 .insecure = flags.insecure}));
  ASSIGN_OR_RETURN(const auto health,
                   ServeHealth(flags.health, [&] { return sidecar->last_turn(); }));
  ASSIGN_OR_RETURN(const auto metrics, ServeSidecarMetrics(flags, *sidecar));
  ServeUntilSignalled(sidecar->address());
  StayForDrains(*stop_grace, [&, since = Clock::now()] { return sidecar->StillNeeded(since); });
  return absl::OkStatus();
}

}  // namespace lightship::cli
