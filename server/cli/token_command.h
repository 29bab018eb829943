#pragma once

#include <string>

#include "absl/status/status.h"

namespace lightship::cli {

struct TokenFlags {
  std::string job;
  bool viewer = false;
  std::string token_key_file;
};

// Prints the job's token, or the viewer's.
absl::Status RunToken(const TokenFlags& flags);

}  // namespace lightship::cli
