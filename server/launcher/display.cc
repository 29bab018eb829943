#include "server/launcher/display.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lib/base/text.h"

namespace lightship::launcher {
namespace {

constexpr const char* kBold = "1";
constexpr const char* kDim = "2";
constexpr const char* kCyan = "36";
// By ReplicaView::Participation: green, yellow and red.
constexpr std::array kParticipationColours = {"32", "33", "31"};

constexpr const char* kEraseBelow = "\r\x1b[J";
constexpr const char* kWrapOff = "\x1b[?7l";
constexpr const char* kWrapOn = "\x1b[?7h";

// More replicas than this do not fit side by side in 80 columns.
constexpr size_t kMostInColumns = 4;

}  // namespace

Display::Display(DisplayStyle style, Time start)
    : style_(style),
      start_(start),
      next_update_(style.live ? start : start + kPlainPeriod),
      second_began_(start) {}

void Display::Output(const std::string& rank, const std::string& line) {
  Line(kCyan, absl::StrCat("[", rank, "]"), line);
}

void Display::Note(const std::string& text, Time now) {
  if (now - second_began_ >= std::chrono::seconds(1)) ReportSkipped(now);
  last_note_ = base::Printable(text);
  last_note_at_ = now;
  if (++notes_this_second_ <= kNotesPerSecond) Stamped(last_note_, now);
}

void Display::Update(const Progress& progress, Time now) {
  if (now - second_began_ >= std::chrono::seconds(1)) ReportSkipped(now);
  if (now < next_update_) return;
  next_update_ = now + (style_.live ? kLivePeriod : kPlainPeriod);
  if (style_.live) {
    std::vector<std::string> panel = Panel(progress, now);
    panel_changed_ |= panel != panel_;
    panel_ = std::move(panel);
    return;
  }
  std::string roll = ReplicasByActivity(progress);
  for (const std::string& heal : HealLines(progress)) absl::StrAppend(&roll, "; ", heal);
  const std::string state = absl::StrCat(progress.step, roll);
  if (std::exchange(last_plain_state_, state) != state) {
    Stamped(absl::StrCat(ProgressFigures(progress), "; ", roll), now);
  }
}

void Display::Finish(const std::vector<std::string>& summary, Time now) {
  ReportSkipped(now);
  panel_.clear();
  next_update_ = kNever;
  const std::string closing = absl::StrCat("\n", absl::StrJoin(summary, "\n"), "\n");
  text_.screen += closing;
  text_.plain += closing;
}

Display::Text Display::Take() {
  Text text = std::exchange(text_, {});
  if (!style_.live || (!std::exchange(panel_changed_, false) && text.screen.empty())) return text;
  // The cursor rests on a blank line above the panel, so resizing the window cannot lose its place.
  text.screen.insert(0, kEraseBelow);
  if (!panel_.empty()) {
    absl::StrAppend(&text.screen, kWrapOff, "\n", absl::StrJoin(panel_, "\n"), kWrapOn, "\r\x1b[",
                    panel_.size(), "A");
  }
  return text;
}

void Display::Line(const char* colour, const std::string& prefix, const std::string& text) {
  absl::StrAppend(&text_.screen, Paint(colour, prefix), " ", text, "\n");
  absl::StrAppend(&text_.plain, prefix, " ", text, "\n");
}

void Display::Stamped(const std::string& text, Time now) {
  Line(kDim, absl::StrFormat("%6.1fs ", InSeconds(now - start_)), text);
}

void Display::ReportSkipped(Time now) {
  if (const int skipped = notes_this_second_ - kNotesPerSecond; skipped > 0) {
    Stamped(absl::StrCat("(", Count(skipped, "more event"), " not shown)"), now);
  }
  notes_this_second_ = 0;
  second_began_ = now;
}

std::vector<std::string> Display::Panel(const Progress& progress, Time now) const {
  std::string replicas;
  if (progress.replicas.size() > kMostInColumns) {
    replicas = ReplicasByActivity(progress);
  } else {
    for (const ReplicaView& replica : progress.replicas) {
      replicas += Paint(kParticipationColours[static_cast<size_t>(replica.participation)],
                        absl::StrFormat("%s: %-15s", replica.name, replica.activity));
    }
  }
  const std::string latest =
      absl::StrFormat("%.0f s ago: %s", InSeconds(now - last_note_at_), last_note_);
  std::vector<std::string> panel = {Paint(kBold, ProgressFigures(progress)), replicas};
  for (std::string& heal : HealLines(progress)) panel.push_back(std::move(heal));
  panel.push_back(last_note_.empty() ? "" : Paint(kDim, latest));
  return panel;
}

std::string Display::Paint(const char* code, const std::string& text) const {
  return style_.colour ? absl::StrCat("\x1b[", code, "m", text, "\x1b[0m") : text;
}

}  // namespace lightship::launcher
