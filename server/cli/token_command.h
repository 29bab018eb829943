#pragma once

#include <string>

#include "absl/status/status.h"

namespace lightship::cli {

struct TokenFlags {
  std::string job;
  std::string token_key_file;
};

// Prints the job's token.
absl::Status RunToken(const TokenFlags& flags);

}  // namespace lightship::cli
