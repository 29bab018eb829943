#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/store/checks.h"
#include "server/store/store.h"

// For stores that keep a record's version with its value. A stamped record is a line that gives the
// version, and then the value.
namespace lightship::server {

inline constexpr absl::string_view kStampMagic = "lightship-store ";
inline constexpr size_t kStampBytes = kStampMagic.size() + kVersionBytes + 1;

std::string Stamp(const std::string& version, const std::string& value);

// DataLoss, naming `where`, for anything that Stamp did not make.
absl::StatusOr<Versioned> Unstamp(const std::string& bytes, const std::string& where);

}  // namespace lightship::server
