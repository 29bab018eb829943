#include "lib/base/text.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"

namespace lightship::base {
namespace {

// The length of the printable UTF-8 character that starts `text`, or 0.
size_t PrintableLength(absl::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  // Below 0xa0 are the C1 controls, which some terminals obey.
  const char32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= least && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string Trimmed(absl::string_view text) {
  std::string copy(text);
  absl::StripAsciiWhitespace(&copy);
  return copy;
}

std::string Keyword(absl::string_view text) { return absl::AsciiStrToLower(Trimmed(text)); }

std::string Printable(absl::string_view text, size_t limit) {
  if (text.size() <= limit && std::ranges::all_of(text, absl::ascii_isprint)) {
    return std::string(text);
  }
  std::string result;
  size_t cut = 0;  // The longest prefix of whole characters that leaves room for "...".
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length > 0) {
      result.append(text.data(), length);
    } else {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
    if (result.size() > limit) return result.substr(0, cut) + "...";
    if (result.size() + 3 <= limit) cut = result.size();
  }
  return result;
}

std::string Quoted(absl::string_view text) {
  return absl::StrCat("\"", Printable(text, 200), "\"");
}

std::string ListOf(const std::vector<std::string>& items) {
  constexpr size_t kMostNamed = 6;
  const size_t named = std::min(items.size(), kMostNamed);
  std::string list;
  for (size_t i = 0; i < named; ++i) {
    if (i > 0) list += i + 1 == items.size() ? " and " : ", ";
    list += items[i];
  }
  if (named < items.size()) absl::StrAppend(&list, " and ", items.size() - named, " more");
  return list;
}

absl::StatusOr<Duration> ParseDuration(absl::string_view text) {
  std::string compact = absl::StrReplaceAll(Keyword(text), {{"milliseconds", "ms"},
                                                            {"millisecond", "ms"},
                                                            {"msecs", "ms"},
                                                            {"msec", "ms"},
                                                            {"seconds", "s"},
                                                            {"second", "s"},
                                                            {"secs", "s"},
                                                            {"sec", "s"},
                                                            {"minutes", "m"},
                                                            {"minute", "m"},
                                                            {"mins", "m"},
                                                            {"min", "m"},
                                                            {"hours", "h"},
                                                            {"hour", "h"},
                                                            {"days", "d"},
                                                            {"day", "d"}});
  double seconds = 0;
  absl::Duration parsed;
  bool valid = true;
  if (absl::SimpleAtod(compact, &seconds)) {
    parsed = absl::Seconds(seconds);
  } else {
    std::erase(compact, ' ');
    // Abseil's largest unit is the hour.
    const bool days = compact.ends_with('d') && compact.find_first_of("hms") == std::string::npos;
    if (days) compact.back() = 'h';
    valid = absl::ParseDuration(compact, &parsed);
    if (days) parsed *= 24;
  }
  if (!valid || parsed < absl::ZeroDuration() || parsed > absl::Hours(24 * 365)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(text), " is not a duration of up to a year; write it like 500ms, 2s or 10min"));
  }
  return absl::ToChronoNanoseconds(parsed);
}

std::string FormatDuration(Duration duration) {
  const double seconds = InSeconds(duration);
  if (seconds < 0.9995) return absl::StrFormat("%.3g ms", seconds * 1000);
  if (seconds < 120) return absl::StrFormat("%.3g s", seconds);
  return absl::StrFormat("%.6g min", static_cast<double>(std::llround(seconds / 6)) / 10);
}

absl::Status Annotate(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  absl::Status result(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](absl::string_view key, const absl::Cord& value) { result.SetPayload(key, value); });
  return result;
}

}  // namespace lightship::base
