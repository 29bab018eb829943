#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace lightship::launcher {

// Cuts a process's output into lines that are safe to show: colours are dropped, tabs become
// spaces, and other control characters are spelled out. A carriage return ends a line too.
class LineSplitter {
 public:
  // A longer line comes out in pieces, each of whole characters.
  static constexpr size_t kLongestLine = 8192;

  // The lines that these bytes complete.
  std::vector<std::string> Feed(absl::string_view bytes);
  // The last line, if it had no end.
  std::vector<std::string> Finish();

 private:
  std::string TakeLine();

  std::string line_;
  bool after_return_ = false;
};

}  // namespace lightship::launcher
