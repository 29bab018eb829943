#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

// Validation and errors that all stores share.
namespace lightship::server {

inline constexpr absl::string_view kKeySpelling =
    "1 to 63 characters of a-z, 0-9 and '-', with no '-' at either end";

bool IsKey(absl::string_view text);

absl::Status CheckKey(const std::string& key);
absl::Status CheckWrite(const std::string& key, const std::string& value);

// Aborted unless the two are equal.
absl::Status CheckVersion(const std::string& key, const std::string& found,
                          const std::string& expected);

// Aborted, for a store that says only that the version was not the expected one.
absl::Status Outdated(const std::string& key);

// The DataLoss error for a record that cannot be read.
absl::Status Damaged(absl::string_view where, absl::string_view how);

// Versions are random, since a counter would start again after the store is wiped.
inline constexpr size_t kVersionBytes = 32;
std::string NewVersion();

}  // namespace lightship::server
