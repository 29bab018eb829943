#include "server/cli/operator_client.h"

#include <grpcpp/channel.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/limits.h"
#include "lightship/v1/agent.grpc.pb.h"
#include "lightship/v1/operator.grpc.pb.h"
#include "lightship/v1/status.grpc.pb.h"

namespace lightship::cli {
namespace {

// A full history of events can be longer than any message of a rank.
constexpr int kMostResponseBytes = 64 << 20;
constexpr Duration kRetryInterval = std::chrono::milliseconds(100);
constexpr Duration kGapAtSilentAddress = std::chrono::milliseconds(250);

// True if another address may give a better answer. A sidecar, for one, lacks the operator's
// services.
bool WorthRetrying(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  return code == grpc::StatusCode::UNAVAILABLE || code == grpc::StatusCode::DEADLINE_EXCEEDED ||
         code == grpc::StatusCode::CANCELLED || code == grpc::StatusCode::UNIMPLEMENTED;
}

std::string Explain(const grpc::Status& status) {
  const bool other_server = status.error_code() == grpc::StatusCode::UNIMPLEMENTED;
  return other_server
             ? "that is a sidecar or another server, or a lighthouse too old for this request"
             : status.error_message();
}

absl::Status NoLeader(absl::string_view why) {
  return absl::UnavailableError(
      absl::StrCat("no leading lighthouse answered in time. ", why, ". Check --address"));
}

}  // namespace

absl::StatusOr<OperatorClient> OperatorClient::Make(const std::string& addresses,
                                                    const net::TlsFiles& tls,
                                                    const std::string& token_file, Time deadline) {
  ASSIGN_OR_RETURN(auto parsed, net::ParseAddresses(addresses, protocol::kDefaultPort));
  RETURN_IF_ERROR(net::LoadTls(tls).status());
  OperatorClient client(std::move(parsed), tls, deadline);
  ASSIGN_OR_RETURN(client.token_, net::LoadToken("", token_file));
  return client;
}

OperatorClient::OperatorClient(std::vector<net::Address> addresses, const net::TlsFiles& tls,
                               Time deadline)
    : addresses_(std::move(addresses)),
      names_(std::make_unique<net::NameCache>()),
      dialer_(std::make_unique<net::Dialer>(tls, kMostResponseBytes, *names_)),
      deadline_(deadline) {}

absl::StatusOr<net::Dialer::Connection> OperatorClient::Connect(Time start) {
  if (kept_) return *std::exchange(kept_, std::nullopt);
  std::vector<net::Target> targets;
  if (leader_) targets.push_back(*leader_);
  for (size_t i = 0; i < addresses_.size(); ++i) {
    targets.emplace_back(addresses_[(next_ + i) % addresses_.size()]);
  }
  ++next_;
  const std::string silence = targets.front().ToString() + ": no answer";
  dialer_->Begin(std::move(targets), start, kGapAtSilentAddress);
  // However short the timeout, a first try gets the time to connect.
  for (std::string trouble;;) {
    std::optional<absl::StatusOr<net::Dialer::Connection>> news =
        dialer_->Poll(Clock::now() + kRetryInterval);
    if (news && (news->ok() || absl::IsUnauthenticated(news->status()))) return *std::move(news);
    if (news) trouble = std::string(news->status().message());
    const Duration least = trouble.empty() ? protocol::kLeastTimeToOpen : kGapAtSilentAddress;
    if (expired() && Clock::now() - start >= least) {
      return NoLeader(trouble.empty() ? silence : trouble);
    }
  }
}

template <typename Response, typename Request, typename Stub>
absl::StatusOr<Response> OperatorClient::Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                           const Request&,
                                                                           Response*),
                                              const Request& request) {
  for (Time start = Clock::now();; start = Clock::now() + kRetryInterval) {
    ASSIGN_OR_RETURN(const net::Dialer::Connection server, Connect(start));
    Stub stub(server.channel);
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + protocol::kLeastTimeToOpen);
    if (!token_.empty()) context.AddMetadata("authorization", "Bearer " + token_);
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (status.ok() && !response.has_redirect()) {
      leader_ = server.target;
      kept_ = server;
      dialer_->Reset();
      return response;
    }
    if (!status.ok() && !WorthRetrying(status)) {
      return absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                          status.error_message());
    }
    if (expired()) {
      return NoLeader(absl::StrCat(server.target.ToString(), ": ",
                                   status.ok() ? response.redirect().reason() : Explain(status)));
    }
    const auto leader = net::ParseAddress(response.redirect().address());
    leader_ = leader.ok() ? std::optional(server.target.RedirectedTo(*leader)) : std::nullopt;
  }
}

absl::StatusOr<v1::DrainResponse> OperatorClient::Drain(const v1::Selector& selector) {
  v1::DrainRequest request;
  *request.mutable_selector() = selector;
  return Call(&v1::OperatorService::Stub::Drain, request);
}

absl::StatusOr<v1::EvictResponse> OperatorClient::Evict(const v1::Selector& selector) {
  v1::EvictRequest request;
  *request.mutable_selector() = selector;
  return Call(&v1::OperatorService::Stub::Evict, request);
}

absl::StatusOr<v1::SetCordonResponse> OperatorClient::SetCordon(
    const v1::SetCordonRequest& request) {
  return Call(&v1::OperatorService::Stub::SetCordon, request);
}

absl::StatusOr<v1::GetStatusResponse> OperatorClient::Status(const v1::GetStatusRequest& request) {
  return Call(&v1::StatusService::Stub::GetStatus, request);
}

absl::StatusOr<v1::ListEventsResponse> OperatorClient::Events(
    const v1::ListEventsRequest& request) {
  return Call(&v1::StatusService::Stub::ListEvents, request);
}

absl::StatusOr<v1::MeetResponse> OperatorClient::Meet(const v1::MeetRequest& request) {
  return Call(&v1::AgentService::Stub::Meet, request);
}

}  // namespace lightship::cli
