#include "lib/protocol/common/heal_text.h"

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lib/base/text.h"

namespace lightship::protocol {
namespace {

std::string ByteCount(double bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return absl::StrFormat("%.3g %s", bytes, kUnits[unit]);
}

}  // namespace

std::string DescribeHealSoFar(const HealStatus& heal) {
  if (heal.total == 0 && heal.bytes == 0) return "nothing received yet";
  const auto total = static_cast<double>(heal.total);
  // The share is rounded down, so that 100% means all.
  std::string text = heal.total == 0
                         ? ByteCount(static_cast<double>(heal.bytes)) + " received"
                         : absl::StrFormat("%.0f%% of %s",
                                           std::floor(100 * static_cast<double>(heal.done) / total),
                                           ByteCount(total));
  if (heal.bytes_per_second > 0) {
    absl::StrAppend(&text, ", ", ByteCount(heal.bytes_per_second), "/s");
  }
  if (heal.left) {
    const auto left = std::chrono::ceil<std::chrono::seconds>(*heal.left);
    absl::StrAppend(&text, ", ", base::FormatDuration(left), " left");
  }
  return text;
}

std::string DescribeTransfer(const HealStatus& heal) {
  if (heal.total == 0 && heal.bytes == 0) return "";
  const auto bytes = static_cast<double>(heal.bytes);
  std::string text = ByteCount(bytes);
  if (heal.total > 0) {
    // A rolling heal moves some parts more than once.
    absl::StrAppend(&text, heal.bytes > heal.total ? " for a state of " : " of ",
                    ByteCount(static_cast<double>(heal.total)));
  }
  if (heal.elapsed <= Duration()) return text;
  absl::StrAppend(&text, " in ", base::FormatDuration(heal.elapsed));
  if (bytes > 0) absl::StrAppend(&text, ", ", ByteCount(bytes / InSeconds(heal.elapsed)), "/s");
  return text;
}

// Trainers that give no total may report their last bytes after the event.
std::string TextWithFigures(const Event& event) {
  if (event.total_bytes == 0) return event.text;
  return absl::StrCat(
      event.text, ": ",
      DescribeTransfer(
          {.bytes = event.bytes, .total = event.total_bytes, .elapsed = event.elapsed}));
}

}  // namespace lightship::protocol
