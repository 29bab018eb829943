#include "tests/support/script.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lightship::test {
namespace {

constexpr std::array kPointNames = {"before-start", "started", "in-allreduce", "before-vote"};
constexpr std::array kActionNames = {"nothing",         "pause", "veto", "drain",
                                     "extend-deadline", "save",  "kill", "freeze"};

template <typename Enum>
Enum Named(const auto& names, const std::string& word) {
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) throw std::invalid_argument("unknown word in a cue: " + word);
  return static_cast<Enum>(found - names.begin());
}

Cue ParseCue(const std::string& text) {
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  return {Named<Point>(kPointNames, words.at(0)), Named<Action>(kActionNames, words.at(1)),
          std::stoll(words.at(2))};
}

}  // namespace

std::string Cue::ToCommand() const {
  return absl::StrCat("cue ", kPointNames.at(static_cast<size_t>(point)), " ",
                      kActionNames.at(static_cast<size_t>(action)), " ", step);
}

std::vector<std::string> Script::ToCommands() const {
  std::vector<std::string> commands = {
      absl::StrCat("steps ", steps),       absl::StrCat("shard-size ", shard_size),
      absl::StrCat("counters ", counters), absl::StrCat("step-time-us ", step_time.count()),
      absl::StrCat("seed ", seed),         absl::StrCat("checkpoint ", checkpoint),
  };
  for (const Cue& cue : cues) commands.push_back(cue.ToCommand());
  commands.emplace_back("start");
  return commands;
}

void Script::Apply(const std::string& command) {
  const auto [name, value] =
      std::pair<std::string, std::string>(absl::StrSplit(command, absl::MaxSplits(' ', 1)));
  if (name == "steps") {
    steps = std::stoll(value);
  } else if (name == "shard-size") {
    shard_size = std::stoull(value);
  } else if (name == "counters") {
    counters = std::stoull(value);
  } else if (name == "step-time-us") {
    step_time = std::chrono::microseconds(std::stoll(value));
  } else if (name == "seed") {
    seed = std::stoull(value);
  } else if (name == "checkpoint") {
    checkpoint = value;
  } else if (name == "cue") {
    cues.push_back(ParseCue(value));
  } else {
    throw std::invalid_argument("unknown command: " + command);
  }
}

}  // namespace lightship::test
