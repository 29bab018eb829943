#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace lightship::net {

// Paths of PEM files. Any may be empty.
struct TlsFiles {
  std::string ca;  // The authority to trust. For a client, empty means the system's roots.
  std::string cert;
  std::string key;

  bool any() const { return !ca.empty() || !cert.empty() || !key.empty(); }
};

// The contents of TlsFiles.
struct TlsKeys {
  std::string ca;
  std::string cert;
  std::string key;

  bool any() const { return !ca.empty() || !cert.empty(); }
};

// Reads the files, and refuses a certificate that is out of date or does not go with its key.
absl::StatusOr<TlsKeys> LoadTls(const TlsFiles& files);

// A file's text without surrounding white space or a byte-order mark. No error quotes that text.
absl::StatusOr<std::string> ReadSecret(const std::string& path);

// Returns the trimmed `token` if there is one, else the text of the file at `path`, else "".
absl::StatusOr<std::string> LoadToken(absl::string_view token, const std::string& path);

}  // namespace lightship::net
