#include "server/store/checks.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/store/store.h"

namespace lightship::server {

bool IsKey(absl::string_view text) {
  return !text.empty() && text.size() <= kMaxKeyBytes && text.front() != '-' &&
         text.back() != '-' && std::all_of(text.begin(), text.end(), [](unsigned char c) {
           return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
         });
}

absl::Status CheckKey(const std::string& key) {
  if (IsKey(key)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(base::Quoted(key), " is not a key; use ", kKeySpelling));
}

absl::Status CheckWrite(const std::string& key, const std::string& value) {
  RETURN_IF_ERROR(CheckKey(key));
  if (value.size() <= kMaxValueBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("record ", key, " has ", value.size(),
                                                 " bytes, and the limit is ", kMaxValueBytes));
}

absl::Status CheckVersion(const std::string& key, const std::string& found,
                          const std::string& expected) {
  if (found == expected) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("record ", key, found.empty() ? " has been removed" : " has been changed"));
}

absl::Status Outdated(const std::string& key) {
  return absl::AbortedError(absl::StrCat("record ", key, " has been changed or removed"));
}

absl::Status Damaged(absl::string_view where, absl::string_view how) {
  return absl::DataLossError(absl::StrCat(where, " is damaged: ", how));
}

std::string NewVersion() { return absl::BytesToHexString(base::RandomBytes(kVersionBytes / 2)); }

}  // namespace lightship::server
