#include "server/cli/agent_client.h"

#include <utility>

#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/address.h"
#include "lib/net/advertise.h"
#include "lib/protocol/common/limits.h"

namespace lightship::cli {

AgentClient::AgentClient(std::string addresses, launcher::Environment environment)
    : addresses_(std::move(addresses)), environment_(std::move(environment)) {}

absl::StatusOr<v1::MeetResponse> AgentClient::Meet(v1::MeetRequest& request) {
  RETURN_IF_ERROR(Prepare());
  request.mutable_offer()->set_host(host_);
  client_->set_deadline(Clock::now() + std::chrono::seconds(1));
  return client_->Meet(request);
}

absl::Status AgentClient::Prepare() {
  if (!client_) {
    ASSIGN_OR_RETURN(
        client_, OperatorClient::Make(
                     addresses_, {Variable("TLS_CA"), Variable("TLS_CERT"), Variable("TLS_KEY")},
                     /*token_file=*/"", Clock::now()));
  }
  // An agent outlives its ranks, which read the file at each start, so it too sees a new token.
  ASSIGN_OR_RETURN(std::string token, net::LoadToken(Variable("TOKEN"), Variable("TOKEN_FILE")));
  client_->set_token(std::move(token));
  if (host_.empty()) {
    ASSIGN_OR_RETURN(host_, FindHost());
  }
  return absl::OkStatus();
}

// A sidecar on loopback says nothing about how other nodes reach this one, so it comes last.
absl::StatusOr<std::string> AgentClient::FindHost() const {
  if (const std::string advertise = Variable("ADVERTISE"); !advertise.empty()) {
    const absl::StatusOr<std::string> host = net::AdvertisedHost(advertise);
    return host.ok() ? host : base::Annotate(host.status(), "LIGHTSHIP_ADVERTISE");
  }
  ASSIGN_OR_RETURN(const auto addresses, net::ParseAddresses(addresses_, protocol::kDefaultPort));
  absl::StatusOr<std::string> best = "127.0.0.1";
  for (const net::Address& address : addresses) {
    absl::StatusOr<std::string> host = net::LocalHostFor(address);
    if (host.ok() && !net::Address{.host = *host}.is_local()) return host;
    if (!host.ok() || best.ok()) best = std::move(host);
  }
  return best;
}

std::string AgentClient::Variable(const char* name) const {
  return launcher::ValueOf(environment_, std::string("LIGHTSHIP_") + name);
}

}  // namespace lightship::cli
