#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace lightship::server {

// What follows the scheme in a remote store's URI: "PLACE?name=value&name=value".
struct Location {
  using Settings = std::map<std::string, std::string>;

  std::string place;
  Settings settings;
};

// `defaults` has every setting that may be given.
absl::StatusOr<Location> ParseLocation(absl::string_view text, Location::Settings defaults);

}  // namespace lightship::server
