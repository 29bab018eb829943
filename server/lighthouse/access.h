#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lightship/v1/session.pb.h"
#include "server/monitor/scope.h"

namespace lightship::server {

// Compares two secrets in a time that reveals neither where they differ nor whether their lengths
// do.
bool SameSecret(absl::string_view a, absl::string_view b);

// Decides who may train, read and operate. No error quotes a token or a key.
struct AccessPolicy {
  // Reads one key from each line of the file. The first signs, and all are accepted, so that a key
  // can be replaced while jobs run.
  static absl::StatusOr<std::vector<std::string>> ReadTokenKeys(const std::string& path);

  // Makes the token that admits ranks to every run of `job`, and to no other job. There must be a
  // key.
  std::string TokenFor(absl::string_view job) const;
  // Makes the token that can read about every job and join none.
  std::string ViewerToken() const;

  // A refusal is Unauthenticated or PermissionDenied, and its message gives the remedy.
  absl::Status CheckRank(const v1::Hello& hello) const;
  absl::Status CheckOperator(absl::string_view token) const;
  // Returns the jobs that `token` may read about. Whoever could join a job may read about it.
  absl::StatusOr<monitor::Scope> CheckReader(absl::string_view token) const;

  // If there are no keys, ranks need no token.
  std::vector<std::string> token_keys;
  std::string operator_token;
  // If there is no operator token, this says whether anyone may drain and evict, or nobody.
  bool open_to_operators = true;
  // Admit ranks from a sidecar that listens beyond loopback, even though no token is checked.
  bool insecure = false;
};

}  // namespace lightship::server
