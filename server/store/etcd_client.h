#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"
#include "lib/net/address.h"
#include "server/store/etcd.pb.h"

namespace lightship::server {

// Calls whichever server of an etcd cluster answers, and stays with that one until it fails.
// Thread-safe.
//
// Errors are PermissionDenied, ResourceExhausted, InvalidArgument or Unavailable: never a code that
// has a meaning of its own for a Store.
class EtcdClient {
 public:
  struct Settings {
    std::vector<net::Address> endpoints;
    bool tls = false;
    // Paths, read for each new connection. With no `ca`, the system's authorities are trusted.
    std::string ca, cert, key;
    Duration timeout{};  // For a call, with all its attempts.
  };

  explicit EtcdClient(Settings settings) : settings_(std::move(settings)) {}

  // Reads the TLS files, and sends nothing.
  absl::Status Prepare() { return Current().status(); }

  absl::StatusOr<etcdserverpb::RangeResponse> Range(const etcdserverpb::RangeRequest& request);

  // False means that the comparisons failed and that this call has changed nothing.
  absl::StatusOr<bool> Txn(const etcdserverpb::TxnRequest& request);

 private:
  struct Connection;
  using ConnectionPtr = std::shared_ptr<Connection>;

  absl::StatusOr<ConnectionPtr> Current();
  void MoveOnFrom(const ConnectionPtr& failed);
  // Tries `method` on each endpoint in turn. If it had to retry, `earlier_error` gets the error
  // that caused the last retry.
  template <typename Method>
  absl::Status Call(const Method& method, absl::Status& earlier_error);

  const Settings settings_;
  base::Mutex mutex_;
  size_t endpoint_ ABSL_GUARDED_BY(mutex_) = 0;
  ConnectionPtr connection_ ABSL_GUARDED_BY(mutex_);  // To `endpoint_`, or null.
};

}  // namespace lightship::server
