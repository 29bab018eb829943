#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/store/store.h"

namespace lightship::server {

// One file for each key, KEY.record, in a directory. Any number of processes can share it, also on
// several machines if docs/stores.md allows their file system. There is no lock, so one that is
// frozen holds up no other.
absl::StatusOr<std::shared_ptr<Store>> OpenFileStore(const std::string& directory);

}  // namespace lightship::server
