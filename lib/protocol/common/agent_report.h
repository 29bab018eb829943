#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lightship::protocol {

// How the error begins that a rank gets when a newer process has its replica's name. Trainers go by
// these words, with a lighthouse of any release.
inline constexpr absl::string_view kReplacedError = "a newer process has taken the replica name ";

// What a trainer tells the `lightship run` that started it, which therefore need not go by its exit
// code. The variable LIGHTSHIP_AGENT has the name of an abstract Unix socket, a slash, and a key.
// Each report is one datagram of text: the key, the kind and the step, with spaces between them.
struct AgentReport {
  static constexpr const char* kVariable = "LIGHTSHIP_AGENT";

  enum class Kind : char {
    kCommitted = 'c',
    kDrained = 'd',
    kAtEnd = 'e',     // Its loop has done its last step. The program may yet go on to more.
    kLate = 'l',      // Its loop has ended without the final state.
    kFinished = 'f',  // It has closed after either of those.
    kReplaced = 'r',
  };

  // A later release may add kinds and words, which an earlier one ignores.
  static std::optional<AgentReport> Parse(absl::string_view text) {
    const std::vector<std::string> words = absl::StrSplit(text, ' ');
    uint64_t step = 0;
    if (words.size() < 3 || words[1].size() != 1 || !absl::SimpleAtoi(words[2], &step)) return {};
    return AgentReport{words[0], static_cast<Kind>(words[1][0]), step};
  }

  std::string ToString() const {
    return absl::StrCat(key, " ", std::string(1, static_cast<char>(kind)), " ", step);
  }

  // A secret that stands for one start of one replica.
  std::string key;
  Kind kind = Kind::kCommitted;
  uint64_t step = 0;
};

}  // namespace lightship::protocol
