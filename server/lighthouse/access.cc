#include "server/lighthouse/access.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/credentials.h"
#include "lib/protocol/common/limits.h"

namespace lightship::server {
namespace {

constexpr size_t kLeastKeyBytes = 16;
constexpr size_t kMostKeys = 16;
// The digit is the format's version.
constexpr absl::string_view kPrefix = "lsj1";
constexpr absl::string_view kViewerPrefix = "lsv1";

std::string Mac(absl::string_view key, absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> mac{};
  INVARIANT(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
                 reinterpret_cast<const unsigned char*>(text.data()), text.size(), mac.data(),
                 nullptr) != nullptr);
  return {mac.begin(), mac.end()};
}

std::string Sign(absl::string_view key, absl::string_view job) {
  const std::string claim = absl::StrCat(kPrefix, ".", absl::WebSafeBase64Escape(job));
  return absl::StrCat(claim, ".", absl::WebSafeBase64Escape(Mac(key, claim)));
}

std::string SignViewer(absl::string_view key) {
  return absl::StrCat(kViewerPrefix, ".", absl::WebSafeBase64Escape(Mac(key, kViewerPrefix)));
}

// The job that `token` is for, if it was signed with one of `keys`.
std::optional<std::string> JobOf(absl::string_view token, const std::vector<std::string>& keys) {
  const std::vector<absl::string_view> parts = absl::StrSplit(token, absl::MaxSplits('.', 2));
  std::string claimed;
  if (parts.size() != 3 || !absl::WebSafeBase64Unescape(parts[1], &claimed) ||
      claimed.size() > protocol::kMaxNameBytes ||
      std::ranges::none_of(
          keys, [&](const std::string& key) { return SameSecret(Sign(key, claimed), token); })) {
    return std::nullopt;
  }
  return claimed;
}

}  // namespace

bool SameSecret(absl::string_view a, absl::string_view b) {
  return CRYPTO_memcmp(Mac(kPrefix, a).data(), Mac(kPrefix, b).data(), SHA256_DIGEST_LENGTH) == 0;
}

absl::StatusOr<std::vector<std::string>> AccessPolicy::ReadTokenKeys(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, net::ReadSecret(path));
  std::vector<std::string> keys;
  for (const absl::string_view line :
       absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
    keys.push_back(base::Trimmed(line));
    if (keys.back().size() >= kLeastKeyBytes && keys.size() <= kMostKeys) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        base::Quoted(path), " must hold up to ", kMostKeys, " keys, one to a line, of at least ",
        kLeastKeyBytes, " characters; make one with `openssl rand -hex 32`"));
  }
  return keys;
}

std::string AccessPolicy::TokenFor(absl::string_view job) const {
  return Sign(token_keys.front(), job);
}

std::string AccessPolicy::ViewerToken() const { return SignViewer(token_keys.front()); }

absl::Status AccessPolicy::CheckRank(const v1::Hello& hello) const {
  if (token_keys.empty()) {
    if (!hello.exposed() || insecure) return absl::OkStatus();
    return absl::PermissionDeniedError(
        "the sidecar listens beyond loopback, and the lighthouse checks no tokens. Start the "
        "lighthouse with --token-key-file, or the sidecar with --tls-client-ca or --insecure");
  }
  constexpr absl::string_view kRemedy =
      "; set token or token_file to what `lightship token` gives for ";
  const std::string job = "job " + base::Quoted(hello.job());
  if (hello.token().empty()) {
    return absl::UnauthenticatedError(
        absl::StrCat("the lighthouse asks for a token", kRemedy, job));
  }
  const std::optional<std::string> claimed = JobOf(hello.token(), token_keys);
  if (!claimed) {
    return absl::UnauthenticatedError(
        absl::StrCat("the token was not made with this lighthouse's key", kRemedy, job));
  }
  if (*claimed == hello.job()) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("the token is for job ", base::Quoted(*claimed), kRemedy, job));
}

absl::Status AccessPolicy::CheckOperator(absl::string_view token) const {
  if (operator_token.empty()) {
    if (open_to_operators) return absl::OkStatus();
    return absl::PermissionDeniedError(
        "this lighthouse has no operator token; start it with --operator-token-file");
  }
  if (SameSecret(token, operator_token)) return absl::OkStatus();
  return absl::UnauthenticatedError(absl::StrCat(
      token.empty() ? "this needs the operator token" : "that is not the operator token",
      "; give --token-file the lighthouse's --operator-token-file"));
}

absl::StatusOr<monitor::Scope> AccessPolicy::CheckReader(absl::string_view token) const {
  const auto signs_it = [&](const std::string& key) { return SameSecret(SignViewer(key), token); };
  if (token_keys.empty() || (!operator_token.empty() && SameSecret(token, operator_token)) ||
      std::ranges::any_of(token_keys, signs_it)) {
    return monitor::Scope{};
  }
  if (std::optional<std::string> job = JobOf(token, token_keys)) return monitor::Scope{job};
  return absl::UnauthenticatedError(absl::StrCat(
      token.empty() ? "the lighthouse asks for a token" : "that token is not this lighthouse's",
      "; give a job's, the operator's, or the one from `lightship token --viewer`"));
}

}  // namespace lightship::server
