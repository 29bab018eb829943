#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

// What all stores have in common.
namespace lightship::server {

bool IsKey(absl::string_view text);

absl::Status CheckKey(const std::string& key);
absl::Status CheckWrite(const std::string& key, const std::string& value);

// Aborted unless the two are equal.
absl::Status CheckVersion(const std::string& key, const std::string& found,
                          const std::string& expected);

// Random, since a counter would start again after a wipe.
inline constexpr size_t kVersionBytes = 32;
std::string NewVersion();

}  // namespace lightship::server
