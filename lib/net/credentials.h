#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace lightship::net {

// Paths of PEM files. Any may be empty.
struct TlsFiles {
  std::string ca;  // Whom to trust at the other end. For a client, empty means the system's roots.
  std::string cert;
  std::string key;

  bool any() const { return !ca.empty() || !cert.empty() || !key.empty(); }
};

// Their contents.
struct TlsKeys {
  std::string ca;
  std::string cert;
  std::string key;

  bool any() const { return !ca.empty() || !cert.empty(); }
};

// Reads the files, and refuses a certificate that is out of date or does not go with its key.
absl::StatusOr<TlsKeys> LoadTls(const TlsFiles& files);

// A file's text without surrounding white space or a byte-order mark. No error quotes it.
absl::StatusOr<std::string> ReadSecret(const std::string& path);

// The trimmed `token`, or else what is in the file, or else nothing.
absl::StatusOr<std::string> LoadToken(absl::string_view token, const std::string& path);

}  // namespace lightship::net
