#include "server/launcher/output.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/net/socket.h"

namespace lightship::launcher {

Output::Output(DisplayStyle style, LogFile log)
    : display_(style, Clock::now()), log_(std::move(log)) {}

void Output::Note(const std::string& text, Time at) {
  if (!full()) display_.Note(text, at);
}

absl::Status Output::Write() {
  const Display::Text text = display_.Take();
  if (const absl::Status logged = log_.Append(text.plain); !logged.ok()) {
    Note(absl::StrCat(logged.message(), "; going on without it"));
  }
  return console_.Write(text.screen);
}

void Output::Flush(Signals& signals, bool stopped) {
  const Time deadline = stopped ? Clock::now() + std::chrono::seconds(1) : kNever;
  while (Write().ok() && !console_.empty() && Clock::now() < deadline && !signals.NextStop()) {
    std::array interests = {pollfd{.fd = signals.fd(), .events = POLLIN}, Interest()};
    poll(interests.data(), interests.size(), net::PollTimeout(deadline));
  }
}

}  // namespace lightship::launcher
