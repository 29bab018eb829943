#include "server/lighthouse/event_log.h"

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/protocol/formats.h"

namespace lightship::server {
namespace {

using Kind = protocol::Event::Kind;
using base::LogLevel;

LogLevel LevelOf(Kind kind) {
  switch (kind) {
    case Kind::kStoreFailed:
    case Kind::kDiverged:
    case Kind::kRolledBack:
    case Kind::kFailed:
      return LogLevel::kError;
    case Kind::kRefused:
    case Kind::kAborted:
    case Kind::kLost:
    case Kind::kHeldBack:
      return LogLevel::kWarning;
    default:
      return LogLevel::kInfo;
  }
}

std::string Subject(const protocol::JobId& id) {
  if (id.job.empty()) return "";
  if (id.run_id.empty()) return absl::StrCat("job ", id.job, ": ");
  return absl::StrCat("job ", id.job, ", run ", id.run_id, ": ");
}

// The state machine knows a record by its key alone, and an operator needs the file.
std::string Whereabouts(const protocol::Event& event, const Store& store) {
  if (event.kind != Kind::kStoreFailed) return "";
  const std::string place =
      store.Describe(event.job.job.empty() ? protocol::kLeaderKey : protocol::JobKey(event.job));
  return absl::StrContains(event.text, place) ? "" : absl::StrCat(" (", place, ")");
}

}  // namespace

void LogEvent(const protocol::Event& event, const Store& store) {
  if (event.text.empty()) return;
  base::Log(LevelOf(event.kind), Subject(event.job), event.text, Whereabouts(event, store));
}

}  // namespace lightship::server
