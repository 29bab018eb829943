#include "tests/support/event.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lib/base/text.h"

namespace lightship::test {
namespace {

constexpr std::array kKindNames = {"connected", "began", "reduced", "committed",
                                   "aborted",   "cued",  "left",    "failed"};

// The text comes last, because it has spaces.
constexpr absl::string_view kTextField = " text=";

}  // namespace

std::string Event::ToString() const {
  return absl::StrFormat(
      "event=%s replica=%s rank=%d seed=%d epoch=%d step=%d participants=%d contributing=%d "
      "primary=%d partial=%d batches=%s hash=%d probe=%.17g counter=%d time=%d%s%s",
      kKindNames.at(static_cast<size_t>(kind)), replica, rank, seed, epoch, step, participants,
      contributing, primary, partial, absl::StrJoin(batches, ","), hash, probe, counter,
      time.time_since_epoch().count(), kTextField, base::Printable(text));
}

std::optional<Event> Event::Parse(const std::string& line) {
  const size_t text_at = absl::string_view(line).find(kTextField);
  if (!line.starts_with("event=") || text_at == std::string::npos) return std::nullopt;
  std::map<std::string, std::string> fields;
  for (const absl::string_view field :
       absl::StrSplit(absl::string_view(line.data(), text_at), ' ')) {
    fields.insert(absl::StrSplit(field, '='));
  }
  const auto number = [&](const char* name) { return std::stoll(fields.at(name)); };
  Event event = {
      .kind =
          static_cast<Kind>(std::ranges::find(kKindNames, fields["event"]) - kKindNames.begin()),
      .time = Time(Duration(number("time"))),
      .replica = fields.at("replica"),
      .rank = static_cast<int>(number("rank")),
      .seed = std::stoull(fields.at("seed")),
      .epoch = number("epoch"),
      .step = number("step"),
      .participants = static_cast<int>(number("participants")),
      .contributing = number("contributing") != 0,
      .primary = number("primary") != 0,
      .partial = number("partial") != 0,
      .hash = std::stoull(fields.at("hash")),
      .probe = std::stod(fields.at("probe")),
      .counter = number("counter"),
      .text = line.substr(text_at + kTextField.size()),
  };
  for (const auto batch : absl::StrSplit(fields.at("batches"), ',', absl::SkipEmpty())) {
    event.batches.push_back(std::stoll(std::string(batch)));
  }
  return event;
}

}  // namespace lightship::test
