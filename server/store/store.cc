#include "server/store/store.h"

#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/text.h"
#include "server/store/file_store.h"
#include "server/store/memory_store.h"

namespace lightship::server {
namespace {

// Takes file://DIR too, and expands the ~ that a shell leaves alone after "file:".
std::string DirectoryOf(absl::string_view location) {
  if (absl::StartsWith(location, "//")) location.remove_prefix(2);
  const char* home = std::getenv("HOME");
  if (home != nullptr && (location == "~" || absl::StartsWith(location, "~/"))) {
    return absl::StrCat(home, location.substr(1));
  }
  return std::string(location);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Store>> OpenStore(absl::string_view uri) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(uri, absl::MaxSplits(':', 1));
  const std::string scheme = base::Keyword(parts.first);
  const std::string location = DirectoryOf(base::Trimmed(parts.second));
  if (scheme == "memory" && location.empty()) return NewMemoryStore();
  if (scheme == "file" && !location.empty()) return OpenFileStore(location);
  return absl::InvalidArgumentError(absl::StrCat(
      base::Quoted(uri), " is not a store; use file:DIRECTORY, or memory: to keep nothing"));
}

}  // namespace lightship::server
