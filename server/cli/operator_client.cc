#include "server/cli/operator_client.h"

#include <grpcpp/channel.h>

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/net/tls_probe.h"
#include "lib/protocol/common/limits.h"
#include "lightship/v1/operator.grpc.pb.h"
#include "lightship/v1/status.grpc.pb.h"

namespace lightship::cli {
namespace {

// A full history of events can be longer than any message of a rank.
constexpr int kMostResponseBytes = 64 << 20;
constexpr Duration kRetryInterval = std::chrono::milliseconds(100);

// True if another address may give a better answer. A sidecar, for one, lacks the operator's
// services.
bool WorthRetrying(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  return code == grpc::StatusCode::UNAVAILABLE || code == grpc::StatusCode::DEADLINE_EXCEEDED ||
         code == grpc::StatusCode::CANCELLED || code == grpc::StatusCode::UNIMPLEMENTED;
}

std::string Explain(const grpc::Status& status) {
  const bool other_server = status.error_code() == grpc::StatusCode::UNIMPLEMENTED;
  return other_server ? "that is a sidecar or another server" : status.error_message();
}

}  // namespace

absl::StatusOr<OperatorClient> OperatorClient::Make(const std::string& addresses,
                                                    const net::TlsFiles& tls,
                                                    const std::string& token_file, Time deadline) {
  ASSIGN_OR_RETURN(auto parsed, net::ParseAddresses(addresses, protocol::kDefaultPort));
  OperatorClient client(std::move(parsed), deadline);
  ASSIGN_OR_RETURN(client.tls_, net::LoadTls(tls));
  ASSIGN_OR_RETURN(client.token_, net::LoadToken("", token_file));
  return client;
}

OperatorClient::OperatorClient(std::vector<net::Address> addresses, Time deadline)
    : addresses_(std::move(addresses)), current_(addresses_.front()), deadline_(deadline) {}

template <typename Response, typename Request, typename Stub>
absl::StatusOr<Response> OperatorClient::Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                           const Request&,
                                                                           Response*),
                                              const Request& request) {
  for (;; std::this_thread::sleep_for(kRetryInterval)) {
    Stub stub(net::Dial(current_, tls_, kMostResponseBytes));
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + protocol::kLeastTimeToOpen);
    if (!token_.empty()) context.AddMetadata("authorization", "Bearer " + token_);
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (status.ok() && !response.has_redirect()) return response;
    if (!status.ok() && !WorthRetrying(status)) {
      return absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                          status.error_message());
    }
    if (net::MayBeTls(status.error_message())) {
      RETURN_IF_ERROR(net::FindTlsFault(current_.address, tls_, current_.name));
    }
    if (expired()) {
      return absl::UnavailableError(absl::StrCat(
          "no leading lighthouse answered in time. ", current_.address.ToString(), ": ",
          status.ok() ? response.redirect().reason() : Explain(status), ". Check --address"));
    }
    const auto leader = net::ParseAddress(response.redirect().address());
    current_ = leader.ok() ? current_.RedirectedTo(*leader)
                           : net::Target(addresses_[next_++ % addresses_.size()]);
  }
}

absl::StatusOr<OperatorClient::Targets> OperatorClient::Drain(const v1::Selector& selector) {
  v1::DrainRequest request;
  *request.mutable_selector() = selector;
  ASSIGN_OR_RETURN(const auto response, Call(&v1::OperatorService::Stub::Drain, request));
  return response.targets();
}

absl::StatusOr<OperatorClient::Targets> OperatorClient::Evict(const v1::Selector& selector) {
  v1::EvictRequest request;
  *request.mutable_selector() = selector;
  ASSIGN_OR_RETURN(const auto response, Call(&v1::OperatorService::Stub::Evict, request));
  return response.targets();
}

absl::StatusOr<v1::GetStatusResponse> OperatorClient::Status(const v1::GetStatusRequest& request) {
  return Call(&v1::StatusService::Stub::GetStatus, request);
}

absl::StatusOr<v1::ListEventsResponse> OperatorClient::Events(
    const v1::ListEventsRequest& request) {
  return Call(&v1::StatusService::Stub::ListEvents, request);
}

}  // namespace lightship::cli
