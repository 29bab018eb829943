#include "server/store/stamp.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace lightship::server {

std::string Stamp(const std::string& version, const std::string& value) {
  return absl::StrCat(kStampMagic, version, "\n", value);
}

absl::StatusOr<Versioned> Unstamp(const std::string& bytes, const std::string& where) {
  if (bytes.size() < kStampBytes) return Damaged(where, "it is cut short");
  if (!absl::StartsWith(bytes, kStampMagic) || bytes[kStampBytes - 1] != '\n') {
    return Damaged(where, "it does not start like a record");
  }
  return Versioned{.value = bytes.substr(kStampBytes),
                   .version = bytes.substr(kStampMagic.size(), kVersionBytes)};
}

}  // namespace lightship::server
