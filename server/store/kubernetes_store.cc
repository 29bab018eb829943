#include "server/store/kubernetes_store.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/address.h"
#include "lib/protocol/common/formats.h"
#include "server/store/checks.h"
#include "server/store/files.h"
#include "server/store/https_client.h"
#include "server/store/kubernetes_objects.h"
#include "server/store/uri.h"

namespace lightship::server {
namespace {

using kubernetes::Object;

constexpr const char* kAccountDirectory = "/var/run/secrets/kubernetes.io/serviceaccount";
constexpr uint16_t kHttpsPort = 443;
constexpr int kNamesPerPage = 500;
constexpr const char* kNamesOnly =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

constexpr int kOk = 200;
constexpr int kUnauthorized = 401;
constexpr int kForbidden = 403;

bool Succeeded(const HttpsClient::Response& response) { return response.code / 100 == kOk / 100; }

// True if the object does not exist. The name is compared because a missing namespace is NotFound
// too.
bool IsMissing(const HttpsClient::Response& response, const Object& object) {
  const kubernetes::ApiError error = kubernetes::ParseApiError(response.body);
  return error.reason == "NotFound" && error.name == object.name();
}

absl::Status Explain(const HttpsClient::Response& response) {
  const std::string said = kubernetes::ParseApiError(response.body).message;
  const std::string what = absl::StrCat("the Kubernetes API answered ", response.code,
                                        said.empty() ? "" : ": ", base::Printable(said, 400));
  if (response.code == kUnauthorized) {
    return absl::PermissionDeniedError(
        absl::StrCat(what, "; the service account's token is wrong or has expired"));
  }
  if (response.code == kForbidden && absl::StrContains(said, " cannot ")) {
    return absl::PermissionDeniedError(absl::StrCat(
        what, "; bind the account to a Role like that in deploy/kubernetes/base/rbac.yaml"));
  }
  return absl::UnavailableError(what);
}

std::string PercentEncoded(const std::string& text) {
  std::string encoded;
  for (const unsigned char c : text) absl::StrAppend(&encoded, "%", absl::Hex(c, absl::kZeroPad2));
  return encoded;
}

class KubernetesStore final : public Store {
 public:
  KubernetesStore(HttpsClient::Settings settings, std::string space, std::string prefix)
      : client_(std::move(settings)), namespace_(std::move(space)), prefix_(std::move(prefix)) {}

  absl::StatusOr<Versioned> Read(const std::string& key) override {
    RETURN_IF_ERROR(CheckKey(key));
    const Object object = kubernetes::ObjectFor(prefix_, key);
    ASSIGN_OR_RETURN(const auto response, Send(object, {.path = PathOf(object)}));
    if (Succeeded(response)) return kubernetes::ParseRecord(object, response.body, Describe(key));
    if (IsMissing(response, object)) return Versioned{};
    return Explain(response);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    ASSIGN_OR_RETURN(std::vector<std::string> keys, ListConfigMaps());
    std::erase_if(keys, [&](const std::string& key) { return !key.starts_with(prefix); });
    // The Role allows access to the one Lease by name, which rules out listing Leases.
    if (absl::StartsWith(protocol::kLeaderKey, prefix)) {
      const absl::StatusOr<Versioned> leader = Read(protocol::kLeaderKey);
      if (!leader.ok() && !absl::IsDataLoss(leader.status())) return leader.status();
      if (!leader.ok() || !leader->version.empty()) keys.emplace_back(protocol::kLeaderKey);
    }
    std::ranges::sort(keys);
    return keys;
  }

  absl::StatusOr<std::string> CompareAndSwap(const std::string& key,
                                             const std::string& expected_version,
                                             const std::string& value) override {
    const Object object = kubernetes::ObjectFor(prefix_, key);
    RETURN_IF_ERROR(CheckWrite(key, value));
    if (value.size() > object.kind->max_value_bytes) {
      return absl::InvalidArgumentError(absl::StrCat(
          "record ", key, " has ", value.size(), " bytes, and the limit for a ", object.kind->name,
          " is ", object.kind->max_value_bytes, "; a job this large needs the etcd store"));
    }
    std::optional<std::string> body = kubernetes::WriteBody(object, expected_version, value);
    if (!body) return Outdated(key);
    const bool create = expected_version.empty();
    ASSIGN_OR_RETURN(const std::string written,
                     Change(object, {.method = create ? "POST" : "PUT",
                                     .path = create ? PathOf(*object.kind) : PathOf(object),
                                     .json = *std::move(body)}));
    return kubernetes::ParseVersion(written);
  }

  absl::Status Delete(const std::string& key, const std::string& expected_version) override {
    RETURN_IF_ERROR(CheckKey(key));
    if (expected_version.empty()) {
      ASSIGN_OR_RETURN(const Versioned found, Read(key));
      return CheckVersion(key, found.version, expected_version);
    }
    std::optional<std::string> body = kubernetes::DeleteBody(expected_version);
    if (!body) return Outdated(key);
    const Object object = kubernetes::ObjectFor(prefix_, key);
    return Change(object, {.method = "DELETE", .path = PathOf(object), .json = *std::move(body)})
        .status();
  }

  std::string Describe(const std::string& key) const override {
    const Object object = kubernetes::ObjectFor(prefix_, key);
    return absl::StrCat(object.kind->name, " ", namespace_, "/", object.name());
  }

  size_t max_record_bytes() const override { return kubernetes::kConfigMap.max_value_bytes; }

  // A managed API server stalls for seconds now and then. A renewal begins after a quarter of the
  // lease. The rest leaves time for it to be given up, and for a slow read and a slow write.
  Duration default_lease() const override { return std::chrono::seconds(10); }

 private:
  std::string PathOf(const kubernetes::Kind& kind) const {
    return absl::StrCat(kind.api_root, kind.api_version, "/namespaces/", namespace_, "/",
                        kind.resource);
  }

  std::string PathOf(const Object& object) const {
    return absl::StrCat(PathOf(*object.kind), "/", object.name());
  }

  absl::StatusOr<std::vector<std::string>> ListConfigMaps() {
    const std::string query =
        absl::StrCat(PathOf(kubernetes::kConfigMap), "?labelSelector=", kubernetes::kStoreLabel,
                     "%3D", prefix_, "&limit=", kNamesPerPage, "&continue=");
    std::vector<std::string> keys;
    kubernetes::Page page;
    do {
      ASSIGN_OR_RETURN(const auto response, client_.Send({.path = query + PercentEncoded(page.next),
                                                          .accept = kNamesOnly}));
      if (!Succeeded(response)) return Explain(response);
      ASSIGN_OR_RETURN(page, kubernetes::ParsePage(response.body));
      for (absl::string_view name : page.names) {
        if (absl::ConsumePrefix(&name, prefix_ + ".") && IsKey(name)) keys.emplace_back(name);
      }
    } while (!page.next.empty());
    return keys;
  }

  // A pause that the server asks of some job's request must not cost the leader its lease.
  absl::StatusOr<HttpsClient::Response> Send(const Object& object, HttpsClient::Request request) {
    request.urgent = object.key == protocol::kLeaderKey;
    return client_.Send(request);
  }

  // Sends a write or a delete, and returns the body of the response.
  absl::StatusOr<std::string> Change(const Object& object, HttpsClient::Request request) {
    ASSIGN_OR_RETURN(HttpsClient::Response response, Send(object, std::move(request)));
    if (Succeeded(response)) return std::move(response.body);
    const std::string reason = kubernetes::ParseApiError(response.body).reason;
    const bool outdated =
        reason == "Conflict" || reason == "AlreadyExists" || IsMissing(response, object);
    // If the request was sent twice, the conflict may be with its own first copy.
    return outdated && !response.resent ? Outdated(object.key) : Explain(response);
  }

  HttpsClient client_;
  const std::string namespace_;
  const std::string prefix_;
};

absl::StatusOr<net::Address> ServerAddress(const std::string& setting) {
  if (!setting.empty()) {
    return net::ParseAddress(absl::StripPrefix(base::Keyword(setting), "https://"), kHttpsPort);
  }
  const char* host = std::getenv("KUBERNETES_SERVICE_HOST");
  const char* port = std::getenv("KUBERNETES_SERVICE_PORT");
  if (host == nullptr || port == nullptr) {
    return absl::FailedPreconditionError(
        "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set, so this is no pod; "
        "outside one, use kubernetes:NAMESPACE?server=HOST:PORT&account=DIRECTORY");
  }
  return net::ParseAddress(absl::StrCat("[", host, "]:", port));
}

// Namespaces and label values are spelt like our keys.
absl::StatusOr<std::string> ParseName(absl::string_view what, absl::string_view text) {
  std::string name = base::Keyword(text);
  if (IsKey(name)) return name;
  return absl::InvalidArgumentError(
      absl::StrCat(base::Quoted(text), " is not a ", what, "; use ", kKeySpelling));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Store>> OpenKubernetesStore(absl::string_view location,
                                                           Duration timeout) {
  const Location::Settings defaults = {
      {"prefix", "lightship"}, {"server", ""}, {"account", kAccountDirectory}};
  ASSIGN_OR_RETURN(Location parsed, ParseLocation(location, defaults));
  ASSIGN_OR_RETURN(const net::Address server, ServerAddress(parsed.settings["server"]));
  if (server.is_unix()) return absl::InvalidArgumentError("the API server must be a HOST:PORT");
  const std::string& account = parsed.settings["account"];
  if (parsed.place.empty()) {
    ASSIGN_OR_RETURN(parsed.place, ReadCredential(account + "/namespace"));
  }
  ASSIGN_OR_RETURN(std::string space, ParseName("namespace", parsed.place));
  ASSIGN_OR_RETURN(std::string prefix, ParseName("prefix", parsed.settings["prefix"]));
  HttpsClient::Settings settings = {.origin = "https://" + server.ToString(),
                                    .ca_file = account + "/ca.crt",
                                    .token_file = account + "/token",
                                    .timeout = timeout};
  RETURN_IF_ERROR(ReadCredential(settings.ca_file).status());

  auto store =
      std::make_shared<KubernetesStore>(std::move(settings), std::move(space), std::move(prefix));
  // A lighthouse that can never lead should stop a rollout, not pass for a healthy standby.
  const absl::Status first = store->Read(protocol::kLeaderKey).status();
  if (absl::IsPermissionDenied(first)) return first;
  return store;
}

}  // namespace lightship::server
