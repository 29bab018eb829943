#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "lightship/v1/agent.pb.h"
#include "server/cli/operator_client.h"
#include "server/launcher/environment.h"

namespace lightship::cli {

// An agent's calls to the lighthouse, with the credentials and the host that its trainers will use.
// It starts no thread before the first call. For one thread only.
class AgentClient {
 public:
  AgentClient(std::string addresses, launcher::Environment environment);

  // A launcher::MeetCall.
  absl::StatusOr<v1::MeetResponse> Meet(v1::MeetRequest& request);

 private:
  absl::Status Prepare();
  absl::StatusOr<std::string> FindHost() const;
  std::string Variable(const char* name) const;

  const std::string addresses_;
  const launcher::Environment environment_;
  std::optional<OperatorClient> client_;
  std::string host_;
};

}  // namespace lightship::cli
