#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "tests/support/child_process.h"

namespace lightship::test {

// `lightship run FLAGS -- COMMAND`. The flags have spaces between them.
inline ChildProcess::Spec Launch(const std::string& flags, const std::vector<std::string>& command,
                                 const Environment& environment = {}) {
  std::vector<std::string> words = absl::StrSplit("run " + flags + " --", ' ');
  words.insert(words.begin(), LIGHTSHIP_BINARY);
  words.insert(words.end(), command.begin(), command.end());
  return {.command = words, .environment = environment};
}

}  // namespace lightship::test
