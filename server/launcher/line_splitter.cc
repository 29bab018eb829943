#include "server/launcher/line_splitter.h"

#include <utility>

#include "absl/strings/match.h"
#include "lib/base/text.h"

namespace lightship::launcher {
namespace {

// The length of the colour code that starts `text`, or 0.
size_t ColourLength(absl::string_view text) {
  if (!absl::StartsWith(text, "\x1b[")) return 0;
  const size_t end = text.find_first_not_of("0123456789;", 2);
  return end != absl::string_view::npos && text[end] == 'm' ? end + 1 : 0;
}

bool ContinuesCharacter(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

}  // namespace

std::vector<std::string> LineSplitter::Feed(absl::string_view bytes) {
  constexpr size_t kLongestCharacter = 4;
  std::vector<std::string> lines;
  for (const char byte : bytes) {
    const bool after_return = std::exchange(after_return_, byte == '\r');
    if (byte == '\n' || byte == '\r') {
      if (!line_.empty() || (byte == '\n' && !after_return)) lines.push_back(TakeLine());
      continue;
    }
    const size_t needed = ContinuesCharacter(byte) ? 1 : kLongestCharacter;
    if (line_.size() + needed > kLongestLine) lines.push_back(TakeLine());
    line_ += byte;
  }
  return lines;
}

std::vector<std::string> LineSplitter::Finish() {
  if (line_.empty()) return {};
  return {TakeLine()};
}

std::string LineSplitter::TakeLine() {
  constexpr size_t kTabStop = 8;
  std::string plain;
  for (absl::string_view rest = line_; !rest.empty();) {
    if (const size_t colour = ColourLength(rest); colour > 0) {
      rest.remove_prefix(colour);
      continue;
    }
    if (rest.front() == '\t') {
      plain.append(kTabStop - plain.size() % kTabStop, ' ');
    } else {
      plain += rest.front();
    }
    rest.remove_prefix(1);
  }
  line_.clear();
  return base::Printable(plain);
}

}  // namespace lightship::launcher
