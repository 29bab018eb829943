#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/store/store.h"

namespace lightship::server {

// One etcd key for each key. `location` is "HOST[:PORT],...?prefix=P&ca=FILE&cert=FILE&key=FILE",
// in which all settings are optional. etcd need not be up yet.
absl::StatusOr<std::shared_ptr<Store>> OpenEtcdStore(absl::string_view location, Duration timeout);

}  // namespace lightship::server
