#include "server/store/uri.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/text.h"

namespace lightship::server {
namespace {

using Halves = std::pair<absl::string_view, absl::string_view>;

absl::Status UnknownSetting(absl::string_view name, const Location::Settings& known) {
  std::vector<std::string> names;
  for (const auto& [each, value] : known) names.push_back(each);
  return absl::InvalidArgumentError(absl::StrCat("the store has no setting ", base::Quoted(name),
                                                 "; it has ", base::ListOf(names)));
}

}  // namespace

absl::StatusOr<Location> ParseLocation(absl::string_view text, Location::Settings defaults) {
  const Halves halves = absl::StrSplit(text, absl::MaxSplits('?', 1));
  Location location = {.place = base::Trimmed(halves.first), .settings = std::move(defaults)};
  for (const absl::string_view item : absl::StrSplit(halves.second, '&', absl::SkipWhitespace())) {
    const Halves given = absl::StrSplit(item, absl::MaxSplits('=', 1));
    const auto setting = location.settings.find(base::Keyword(given.first));
    if (setting == location.settings.end()) return UnknownSetting(given.first, location.settings);
    setting->second = base::Trimmed(given.second);
    if (setting->second.empty()) {
      return absl::InvalidArgumentError(absl::StrCat("the store's setting ", setting->first,
                                                     " is empty; give a value or leave it out"));
    }
  }
  return location;
}

}  // namespace lightship::server
