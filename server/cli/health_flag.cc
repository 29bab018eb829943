#include "server/cli/health_flag.h"

#include <utility>

#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::cli {

absl::StatusOr<std::unique_ptr<server::HealthServer>> ServeHealth(const std::string& flag,
                                                                  std::function<Time()> last_turn) {
  if (base::Trimmed(flag).empty()) return std::unique_ptr<server::HealthServer>();
  auto health = server::HealthServer::Start(flag, std::move(last_turn));
  RETURN_IF_ERROR(base::Annotate(health.status(), "--health"));
  base::Log(base::LogLevel::kInfo, "health checks on ", (*health)->address());
  return health;
}

}  // namespace lightship::cli
