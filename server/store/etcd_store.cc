// etcd's revisions start again when its data is wiped, so they cannot be versions. Each value is
// stamped with a random one instead, and a change compares the stamp.
#include "server/store/etcd_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/store/checks.h"
#include "server/store/etcd_client.h"
#include "server/store/stamp.h"
#include "server/store/uri.h"

namespace lightship::server {
namespace {

using etcdserverpb::Compare;

constexpr uint16_t kEtcdPort = 2379;
constexpr int kKeysPerPage = 500;
// etcd's own default. A client has no way to ask for the value in force.
constexpr const char* kDefaultMaxRequestBytes = "1572864";
// More than a write needs for its stamps and framing.
constexpr size_t kRequestOverheadBytes = 1024;

// A transaction that does nothing unless `path` is at `version`.
etcdserverpb::TxnRequest IfAt(const std::string& path, const std::string& version) {
  etcdserverpb::TxnRequest request;
  const auto require = [&](Compare::CompareTarget target, Compare::CompareResult result) {
    Compare* compare = request.add_compare();
    compare->set_key(path);
    compare->set_target(target);
    compare->set_result(result);
    return compare;
  };
  if (version.empty()) {
    require(Compare::VERSION, Compare::EQUAL)->set_version(0);
    return request;
  }
  // etcd compares whole values only. Just those that start with the stamp lie between these two.
  std::string bound = Stamp(version, "");
  ++bound.back();
  require(Compare::VALUE, Compare::LESS)->set_value(bound);
  bound.pop_back();
  require(Compare::VALUE, Compare::GREATER)->set_value(bound);
  return request;
}

class EtcdStore final : public Store {
 public:
  EtcdStore(EtcdClient::Settings settings, std::string prefix, size_t max_request_bytes)
      : client_(std::move(settings)),
        prefix_(std::move(prefix)),
        max_request_bytes_(max_request_bytes) {}

  absl::Status Prepare() { return client_.Prepare(); }

  absl::StatusOr<Versioned> Read(const std::string& key) override {
    RETURN_IF_ERROR(CheckKey(key));
    etcdserverpb::RangeRequest request;
    request.set_key(prefix_ + key);
    ASSIGN_OR_RETURN(const etcdserverpb::RangeResponse found, client_.Range(request));
    if (found.kvs().empty()) return Versioned{};
    return Unstamp(found.kvs(0).value(), Describe(key));
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    etcdserverpb::RangeRequest request;
    request.set_key(prefix_ + prefix);
    request.set_range_end(prefix_ + prefix + '\xff');
    request.set_keys_only(true);
    request.set_limit(kKeysPerPage);
    for (std::vector<std::string> keys;;) {
      ASSIGN_OR_RETURN(const etcdserverpb::RangeResponse page, client_.Range(request));
      for (const etcdserverpb::KeyValue& entry : page.kvs()) {
        const absl::string_view key = absl::StripPrefix(entry.key(), prefix_);
        if (IsKey(key)) keys.emplace_back(key);
      }
      if (!page.more() || page.kvs().empty()) return keys;
      request.set_key(page.kvs().rbegin()->key() + '\0');
    }
  }

  absl::StatusOr<std::string> CompareAndSwap(const std::string& key,
                                             const std::string& expected_version,
                                             const std::string& value) override {
    RETURN_IF_ERROR(CheckWrite(key, value));
    std::string version = NewVersion();
    etcdserverpb::TxnRequest request = IfAt(prefix_ + key, expected_version);
    etcdserverpb::PutRequest& put = *request.add_success()->mutable_request_put();
    put.set_key(prefix_ + key);
    put.set_value(Stamp(version, value));
    RETURN_IF_ERROR(Change(key, request));
    return version;
  }

  absl::Status Delete(const std::string& key, const std::string& expected_version) override {
    RETURN_IF_ERROR(CheckKey(key));
    etcdserverpb::TxnRequest request = IfAt(prefix_ + key, expected_version);
    request.add_success()->mutable_request_delete_range()->set_key(prefix_ + key);
    return Change(key, request);
  }

  std::string Describe(const std::string& key) const override {
    return absl::StrCat("etcd key ", prefix_, key);
  }

  size_t max_record_bytes() const override {
    // A write names its key three times.
    const size_t overhead = kRequestOverheadBytes + 3 * (prefix_.size() + kMaxKeyBytes);
    return std::min(kMaxValueBytes,
                    max_request_bytes_ - std::min(overhead, max_request_bytes_ / 2));
  }

 private:
  absl::Status Change(const std::string& key, const etcdserverpb::TxnRequest& request) {
    ASSIGN_OR_RETURN(const bool changed, client_.Txn(request));
    return changed ? absl::OkStatus() : Outdated(key);
  }

  EtcdClient client_;
  const std::string prefix_;  // Ends with a slash.
  const size_t max_request_bytes_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Store>> OpenEtcdStore(absl::string_view location, Duration timeout) {
  const Location::Settings defaults = {{"prefix", "/lightship"},
                                       {"ca", ""},
                                       {"cert", ""},
                                       {"key", ""},
                                       {"max_request_bytes", kDefaultMaxRequestBytes}};
  ASSIGN_OR_RETURN(Location parsed, ParseLocation(location, defaults));
  // Check for a password first, so that no later error can quote it.
  if (parsed.place.find('@') != std::string::npos) {
    return absl::InvalidArgumentError(
        "etcd's user names and passwords are not supported; authenticate with cert= and key=");
  }
  EtcdClient::Settings settings = {.ca = parsed.settings["ca"],
                                   .cert = parsed.settings["cert"],
                                   .key = parsed.settings["key"],
                                   .timeout = timeout};
  if (settings.cert.empty() != settings.key.empty()) {
    return absl::InvalidArgumentError("etcd's client certificate needs both cert= and key=");
  }
  // Accept endpoints written as URLs, as etcdctl does.
  const int secure = absl::StrReplaceAll({{"https://", ""}, {"HTTPS://", ""}}, &parsed.place);
  settings.tls = secure > 0 || !settings.ca.empty() || !settings.cert.empty();
  auto endpoints = net::ParseAddresses(parsed.place, kEtcdPort);
  RETURN_IF_ERROR(base::Annotate(endpoints.status(), "etcd:HOST[:PORT],... needs etcd's members"));
  settings.endpoints = *std::move(endpoints);
  size_t max_request_bytes = 0;
  if (!absl::SimpleAtoi(parsed.settings["max_request_bytes"], &max_request_bytes) ||
      max_request_bytes <= kRequestOverheadBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_request_bytes must be a number above ", kRequestOverheadBytes,
                     "; give the value of etcd's --max-request-bytes"));
  }

  auto store = std::make_shared<EtcdStore>(
      std::move(settings), absl::StrCat(absl::StripSuffix(parsed.settings["prefix"], "/"), "/"),
      max_request_bytes);
  RETURN_IF_ERROR(store->Prepare());
  return store;
}

}  // namespace lightship::server
