#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/store/store.h"

namespace lightship::server {

// One object for each key, named PREFIX.KEY. `location` is "NAMESPACE?prefix=P&server=HOST:PORT
// &account=DIR", and a pod can leave all of it out. The API server need not be up yet; if it is,
// and refuses the account, that is an error.
absl::StatusOr<std::shared_ptr<Store>> OpenKubernetesStore(absl::string_view location,
                                                           Duration timeout);

}  // namespace lightship::server
