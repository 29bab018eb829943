#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lightship/v1/session.pb.h"
#include "server/monitor/scope.h"

namespace lightship::server {

// Takes the same time wherever they differ, and whatever their lengths.
bool SameSecret(absl::string_view a, absl::string_view b);

// Who may do what. No error quotes a token or a key.
struct AccessPolicy {
  // Reads one key from each line of the file. The first signs, and all are accepted, so that a key
  // can be replaced while jobs run.
  static absl::StatusOr<std::vector<std::string>> ReadTokenKeys(const std::string& path);

  // The token that opens `job`, in all its runs, and nothing else. There must be a key.
  std::string TokenFor(absl::string_view job) const;
  // The token that shows every job, and opens none.
  std::string ViewerToken() const;

  // Unauthenticated or PermissionDenied, with the remedy.
  absl::Status CheckRank(const v1::Hello& hello) const;
  absl::Status CheckOperator(absl::string_view token) const;
  // Whoever could join a job may read about it.
  absl::StatusOr<monitor::Scope> CheckReader(absl::string_view token) const;

  // With none, ranks need no token.
  std::vector<std::string> token_keys;
  std::string operator_token;
  // With no operator token: whether anyone may drain and evict, or nobody.
  bool open_to_operators = true;
  // Anyone who can reach a sidecar may train, although no token is checked.
  bool insecure = false;
};

}  // namespace lightship::server
