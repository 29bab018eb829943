#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "server/launcher/report.h"

namespace lightship::launcher {

struct DisplayStyle {
  // Keep a panel below the scrolling lines. Otherwise progress is a plain line now and then.
  bool live = false;
  bool colour = false;
};

// Turns what happens into the bytes for standard output. It does no I/O.
class Display {
 public:
  static constexpr Duration kLivePeriod = std::chrono::milliseconds(100);
  static constexpr Duration kPlainPeriod = std::chrono::seconds(2);
  // Notes beyond this many in one second are only counted.
  static constexpr int kNotesPerSecond = 50;

  Display(DisplayStyle style, Time start);

  // A line from a rank, with its control characters already escaped.
  void Output(const std::string& rank, const std::string& line);
  // A line of the launcher's own.
  void Note(const std::string& text, Time now);
  void Update(const Progress& progress, Time now);
  // Removes the panel for good, and adds the closing lines.
  void Finish(const std::vector<std::string>& summary, Time now);

  struct Text {
    std::string screen;
    // The same lines with no colour and no panel.
    std::string plain;
  };
  // Returns the text produced since the last call.
  Text Take();

 private:
  void Line(const char* colour, const std::string& prefix, const std::string& text);
  void Stamped(const std::string& text, Time now);
  void ReportSkipped(Time now);
  std::vector<std::string> Panel(const Progress& progress, Time now) const;
  std::string Paint(const char* code, const std::string& text) const;

  DisplayStyle style_;
  Time start_;
  Text text_;

  Time next_update_;
  std::string last_plain_state_;
  std::vector<std::string> panel_;
  bool panel_changed_ = false;

  std::string last_note_;
  Time last_note_at_;
  Time second_began_;
  int notes_this_second_ = 0;
};

}  // namespace lightship::launcher
