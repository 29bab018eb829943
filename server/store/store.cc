#include "server/store/store.h"

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/base/text.h"
#include "server/store/etcd_store.h"
#include "server/store/file_store.h"
#include "server/store/kubernetes_store.h"
#include "server/store/memory_store.h"

namespace lightship::server {
namespace {

// Expands the ~ that a shell leaves alone after "file:".
std::string DirectoryOf(absl::string_view location) {
  const char* home = std::getenv("HOME");
  if (home != nullptr && (location == "~" || absl::StartsWith(location, "~/"))) {
    return absl::StrCat(home, location.substr(1));
  }
  return std::string(location);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Store>> OpenStore(absl::string_view uri, Duration timeout) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(uri, absl::MaxSplits(':', 1));
  const std::string scheme = base::Keyword(parts.first);
  const absl::string_view location =
      absl::StripPrefix(absl::StripAsciiWhitespace(parts.second), "//");
  if (scheme == "memory" && location.empty()) return NewMemoryStore();
  if (scheme == "file" && !location.empty()) return OpenFileStore(DirectoryOf(location));
  if (scheme == "etcd") return OpenEtcdStore(location, timeout);
  if (scheme == "kubernetes") return OpenKubernetesStore(location, timeout);
  return absl::InvalidArgumentError(absl::StrCat(base::Quoted(uri),
                                                 " is not a store; use file:DIRECTORY, etcd:HOSTS, "
                                                 "kubernetes:, or memory: to keep nothing"));
}

}  // namespace lightship::server
