#include "lib/net/credentials.h"

#include <openssl/err.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/openssl.h"

namespace lightship::net {
namespace {

constexpr size_t kMaxFileBytes = 1 << 20;
constexpr size_t kMaxTokenBytes = 1024;

absl::Status Bad(const std::string& path, absl::string_view fault) {
  return absl::InvalidArgumentError(absl::StrCat(base::Quoted(path), " ", fault));
}

// Such as a job's token, a PEM file's text, or what `openssl rand -hex` prints.
bool LooksLikeASecret(absl::string_view text) {
  return absl::StartsWith(text, "lsj1.") || absl::StrContains(text, "-----BEGIN") ||
         (text.size() >= 32 && std::ranges::all_of(text, absl::ascii_isxdigit));
}

absl::Status CheckPair(const TlsFiles& files, const TlsKeys& keys) {
  const auto chain = openssl::Certificates(keys.cert);
  if (chain.empty()) return Bad(files.cert, "holds no PEM certificate");
  if (X509_cmp_current_time(X509_get0_notAfter(chain[0].get())) < 0) {
    return Bad(files.cert, "holds a certificate that has expired; renew it");
  }
  if (X509_cmp_current_time(X509_get0_notBefore(chain[0].get())) > 0) {
    return Bad(files.cert, "holds a certificate that is not valid yet; check this machine's clock");
  }
  const auto key = openssl::PrivateKey(keys.key);
  if (key == nullptr) return Bad(files.key, "holds no PEM private key without a password");
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return Bad(files.key, "is not the key of " + base::Quoted(files.cert));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadSecret(const std::string& path) {
  const auto failure = [&] {
    return Bad(path, "cannot be read: " + std::generic_category().message(errno));
  };
  std::FILE* file = std::fopen(base::Trimmed(path).c_str(), "re");
  if (file == nullptr && LooksLikeASecret(base::Trimmed(path))) {
    return absl::InvalidArgumentError(
        "what should be a file's path looks like the secret itself; save it, and give the path");
  }
  if (file == nullptr) return failure();
  const absl::Cleanup close = [&] { std::fclose(file); };
  std::string text(kMaxFileBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file));
  if (std::ferror(file) != 0) return failure();
  if (text.size() > kMaxFileBytes) return Bad(path, "is over 1 MiB, so it is not the right file");
  if (text.find('\0') != std::string::npos) return Bad(path, "is not plain text; save it as UTF-8");
  text = base::Trimmed(absl::StripPrefix(text, "\xef\xbb\xbf"));
  if (text.empty()) return Bad(path, "is empty");
  return text;
}

absl::StatusOr<std::string> LoadToken(absl::string_view token, const std::string& path) {
  std::string text = base::Trimmed(token);
  if (text.empty() && !path.empty()) {
    ASSIGN_OR_RETURN(text, ReadSecret(path));
  }
  if (text.size() <= kMaxTokenBytes && std::ranges::all_of(text, absl::ascii_isgraph)) return text;
  return absl::InvalidArgumentError(
      absl::StrCat("a token must be one word of up to ", kMaxTokenBytes, " ASCII characters"));
}

absl::StatusOr<TlsKeys> LoadTls(const TlsFiles& files) {
  // Errors left in this thread's OpenSSL queue would confuse the next code that reads it.
  const absl::Cleanup clear = [] { ERR_clear_error(); };
  if (files.cert.empty() != files.key.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key go together; give both");
  }
  TlsKeys keys;
  if (!files.ca.empty()) {
    ASSIGN_OR_RETURN(keys.ca, ReadSecret(files.ca));
    if (openssl::Certificates(keys.ca).empty()) return Bad(files.ca, "holds no PEM certificate");
  }
  if (!files.cert.empty()) {
    ASSIGN_OR_RETURN(keys.cert, ReadSecret(files.cert));
    ASSIGN_OR_RETURN(keys.key, ReadSecret(files.key));
    RETURN_IF_ERROR(CheckPair(files, keys));
  }
  return keys;
}

}  // namespace lightship::net
