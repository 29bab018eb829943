#include "server/cli/token_command.h"

#include <iostream>

#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/validate.h"
#include "server/lighthouse/access.h"

namespace lightship::cli {

absl::Status RunToken(const TokenFlags& flags) {
  const std::string job = base::Trimmed(flags.job);
  if (flags.viewer == !job.empty()) return absl::InvalidArgumentError("give --job or --viewer");
  if (!flags.viewer) RETURN_IF_ERROR(protocol::ValidateName("--job", job));
  server::AccessPolicy access;
  ASSIGN_OR_RETURN(access.token_keys, server::AccessPolicy::ReadTokenKeys(flags.token_key_file));
  std::cout << (flags.viewer ? access.ViewerToken() : access.TokenFor(job)) << std::endl;
  return std::cout ? absl::OkStatus() : absl::UnavailableError("cannot write to standard output");
}

}  // namespace lightship::cli
