#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/base/clock.h"

// Lenient parsing of what people type, and safe formatting of text for logs and errors.
namespace lightship::base {

// `text` without surrounding white space.
std::string Trimmed(absl::string_view text);

// `text` trimmed and in lower case, for comparing with a fixed word.
std::string Keyword(absl::string_view text);

// Valid UTF-8 with control characters and broken bytes written as \xNN, so that it is safe for a
// terminal and for a protobuf string. Longer text is cut to `limit` bytes, ending in "...".
std::string Printable(absl::string_view text, size_t limit = std::string::npos);

// Printable, cut short, and in double quotes: for naming bad input in an error.
std::string Quoted(absl::string_view text);

// "a", "a and b", "a, b and c", or the first few "and 7 more".
std::string ListOf(const std::vector<std::string>& items);

// Takes "2", "1.5 s", "200MS", "10 min", "1h30m" or "7d". A bare number is seconds. Refuses a
// negative duration and one over a year.
absl::StatusOr<Duration> ParseDuration(absl::string_view text);

// "250 ms", "2 s" or "10 min".
std::string FormatDuration(Duration duration);

// `status` with "context: " before its message. Keeps the code and payloads; OK stays OK.
absl::Status Annotate(const absl::Status& status, absl::string_view context);

}  // namespace lightship::base
