#include "server/store/etcd_client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/store/etcd.grpc.pb.h"
#include "server/store/files.h"
#include "server/store/store.h"

namespace lightship::server {
namespace {

using Stub = etcdserverpb::KV::Stub;

// A call's time is split between the endpoints, but into no more than this many shares.
constexpr size_t kMostShares = 3;

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(
    const EtcdClient::Settings& settings) {
  if (!settings.tls) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions options;
  for (const auto& [path, pem] : {std::pair(&settings.ca, &options.pem_root_certs),
                                  std::pair(&settings.cert, &options.pem_cert_chain),
                                  std::pair(&settings.key, &options.pem_private_key)}) {
    if (path->empty()) continue;
    ASSIGN_OR_RETURN(*pem, ReadCredential(*path));
    if (!absl::StrContains(*pem, "-----BEGIN ")) {
      return absl::InvalidArgumentError(absl::StrCat(*path, " is not in PEM format; convert it"));
    }
  }
  return grpc::SslCredentials(options);
}

absl::Status Explain(const grpc::Status& status, const net::Address& endpoint) {
  const std::string& said = status.error_message();
  const std::string what =
      absl::StrCat("etcd at ", endpoint.ToString(), ": ", base::Printable(said, /*limit=*/300));
  if (absl::StrContains(said, "too large") || absl::StrContains(said, "larger than max")) {
    return absl::InvalidArgumentError(
        absl::StrCat(what, "; the record is over etcd's limit, so raise its --max-request-bytes"));
  }
  if (absl::StrContains(said, "database space exceeded")) {
    return absl::ResourceExhaustedError(
        absl::StrCat(what, "; compact and defragment etcd, then disarm its alarm"));
  }
  switch (status.error_code()) {
    case grpc::StatusCode::PERMISSION_DENIED:
    case grpc::StatusCode::UNAUTHENTICATED:
      return absl::PermissionDeniedError(absl::StrCat(
          what, "; the user named in the client certificate must read and write the prefix"));
    case grpc::StatusCode::UNAVAILABLE:
      return absl::UnavailableError(
          absl::StrCat(what, "; check that it is up, and the store's ca, cert and key"));
    default:
      return absl::UnavailableError(what);
  }
}

}  // namespace

struct EtcdClient::Connection {
  net::Address endpoint;
  std::unique_ptr<Stub> stub;
};

absl::StatusOr<EtcdClient::ConnectionPtr> EtcdClient::Current() {
  const base::MutexLock lock(mutex_);
  if (connection_) return connection_;
  ASSIGN_OR_RETURN(const auto credentials, Credentials(settings_));
  grpc::ChannelArguments arguments;
  // gRPC's shared pool would keep an old back-off, or a socket to a machine that has gone.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(2 * kMaxValueBytes);
  const net::Address& endpoint = settings_.endpoints[endpoint_];
  const std::string target = absl::StrCat(endpoint.is_unix() ? "" : "dns:///", endpoint.ToString());
  const auto channel = grpc::CreateCustomChannel(target, credentials, arguments);
  connection_ = std::make_shared<Connection>(Connection{endpoint, std::make_unique<Stub>(channel)});
  return connection_;
}

void EtcdClient::MoveOnFrom(const ConnectionPtr& failed) {
  const base::MutexLock lock(mutex_);
  if (connection_ != failed) return;  // Another thread has already moved on.
  connection_.reset();
  endpoint_ = (endpoint_ + 1) % settings_.endpoints.size();
}

template <typename Method>
absl::Status EtcdClient::Call(const Method& method, absl::Status& earlier_error) {
  const size_t endpoints = settings_.endpoints.size();
  const Duration share = settings_.timeout / static_cast<int>(std::min(endpoints, kMostShares));
  const Time deadline = Clock::now() + settings_.timeout;
  for (size_t attempt = 1;; ++attempt) {
    ASSIGN_OR_RETURN(const ConnectionPtr connection, Current());
    grpc::ClientContext context;
    const std::chrono::nanoseconds allowed = std::min(share, deadline - Clock::now());
    context.set_deadline(gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                      gpr_time_from_nanos(allowed.count(), GPR_TIMESPAN)));
    // With this, an etcd server that is cut off from the others fails the call at once.
    context.AddMetadata("hasleader", "true");
    const grpc::Status result = method(*connection->stub, context);
    if (result.ok()) return absl::OkStatus();
    absl::Status error = Explain(result, connection->endpoint);
    if (!absl::IsUnavailable(error)) return error;
    MoveOnFrom(connection);
    if (attempt == endpoints || Clock::now() >= deadline) return error;
    earlier_error = std::move(error);
  }
}

absl::StatusOr<etcdserverpb::RangeResponse> EtcdClient::Range(
    const etcdserverpb::RangeRequest& request) {
  etcdserverpb::RangeResponse response;
  const auto range = [&](Stub& stub, grpc::ClientContext& context) {
    return stub.Range(&context, request, &response);
  };
  absl::Status earlier_error;
  RETURN_IF_ERROR(Call(range, earlier_error));
  return response;
}

absl::StatusOr<bool> EtcdClient::Txn(const etcdserverpb::TxnRequest& request) {
  etcdserverpb::TxnResponse response;
  const auto txn = [&](Stub& stub, grpc::ClientContext& context) {
    return stub.Txn(&context, request, &response);
  };
  absl::Status earlier_error;
  RETURN_IF_ERROR(Call(txn, earlier_error));
  // The comparisons may have failed because an earlier attempt was applied and its reply lost.
  if (!response.succeeded()) RETURN_IF_ERROR(earlier_error);
  return response.succeeded();
}

}  // namespace lightship::server
