#include "server/cli/operator_client.h"

#include <grpcpp/channel.h>

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/net/tls_probe.h"
#include "lib/protocol/limits.h"
#include "lightship/v1/operator.grpc.pb.h"

namespace lightship::cli {
namespace {

using Stub = v1::OperatorService::Stub;

constexpr Duration kRetryInterval = std::chrono::milliseconds(100);

// Another lighthouse may do better. A sidecar does not have the service.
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

template <typename Response, typename Request, typename Method>
absl::StatusOr<Response> OperatorClient::Call(Method method, const Request& request) {
  for (;; std::this_thread::sleep_for(kRetryInterval)) {
    Stub stub(net::Dial(current_, tls_, protocol::kMaxMessageBytes));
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
  ASSIGN_OR_RETURN(const auto response, Call<v1::DrainResponse>(&Stub::Drain, request));
  return response.targets();
}

absl::StatusOr<OperatorClient::Targets> OperatorClient::Evict(const v1::Selector& selector) {
  v1::EvictRequest request;
  *request.mutable_selector() = selector;
  ASSIGN_OR_RETURN(const auto response, Call<v1::EvictResponse>(&Stub::Evict, request));
  return response.targets();
}

}  // namespace lightship::cli
