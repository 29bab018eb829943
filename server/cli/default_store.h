#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace lightship::cli {

// The URI of the store for a lighthouse that is given none: the directory `lightship` among the
// user's state files. A home directory may be shared by many machines, and none can stand by for a
// lighthouse on another's loopback. So a machine that finds such a one running there gets
// `lightship/hosts/NAME`, and keeps to that once it exists.
//
// To tell a running lighthouse from a dead one, this may block for half of that one's lease.
absl::StatusOr<std::string> DefaultStoreUri();

}  // namespace lightship::cli
