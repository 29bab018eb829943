#include "server/lighthouse/event_log.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lib/base/log.h"
#include "lib/base/log_queue.h"
#include "lib/protocol/common/event_proto.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/heal_text.h"
#include "server/monitor/json.h"
#include "server/monitor/short_names.h"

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
    case Kind::kSlow:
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

// Says where the record in a store failure is kept. The state machine knows only its key, and an
// operator needs the file or object.
std::string RecordLocation(const protocol::Event& event, const Store& store) {
  if (event.kind != Kind::kStoreFailed) return "";
  const std::string place =
      store.Describe(event.job.job.empty() ? protocol::kLeaderKey : protocol::JobKey(event.job));
  return absl::StrContains(event.text, place) ? "" : absl::StrCat(" (", place, ")");
}

// The event whose line this thread is writing, for the JSON sink.
thread_local const protocol::Event* event_being_logged = nullptr;

std::string JsonLine(LogLevel level, absl::string_view message) {
  constexpr std::array kLevels = {"debug", "info", "warning", "error"};
  nlohmann::ordered_json line;
  const auto add = [&](const char* name, absl::string_view text) {
    if (!text.empty()) line[name] = std::string(text);
  };
  add("time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()));
  add("level", kLevels.at(static_cast<size_t>(level)));
  add("message", message);
  if (const protocol::Event* event = event_being_logged) {
    add("event", monitor::ShortName(protocol::KindOf(event->kind)));
    add("job", event->job.job);
    add("run_id", event->job.run_id);
    add("replica", event->replica);
    if (event->kind == Kind::kAborted) add("cause", monitor::ShortName(event->cause));
    if (!event->job.job.empty()) {
      line["epoch"] = event->epoch;
      line["step"] = event->step;
    }
  }
  return monitor::DumpJson(line) + "\n";
}

}  // namespace

// As in base::LogInBackground, a thread writes the lines, so that a slow reader of standard error
// blocks nobody.
void LogAsJson() {
  static auto* const queue = new base::LogQueue;
  base::SetLogSink([](LogLevel level, absl::string_view message) {
    const bool first = queue->Add({.text = JsonLine(level, message)});
    if (first && level == LogLevel::kError) queue->Flush(std::chrono::milliseconds(10));
  });
  std::thread([] {
    while (true) {
      base::LogQueue::Line line = queue->Take();
      // The queue's own notice of dropped lines is plain text.
      if (!line.text.starts_with('{')) line.text = JsonLine(line.level, line.text);
      std::fwrite(line.text.data(), 1, line.text.size(), stderr);
    }
  }).detach();
  (void)std::atexit([] { queue->Flush(std::chrono::seconds(1)); });
}

void LogEvent(const protocol::Event& event, const Store& store) {
  if (event.text.empty()) return;
  event_being_logged = &event;
  base::Log(LevelOf(event.kind), Subject(event.job), protocol::TextWithFigures(event),
            RecordLocation(event, store));
  event_being_logged = nullptr;
}

}  // namespace lightship::server
