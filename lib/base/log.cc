#include "lib/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <thread>
#include <utility>

#include "lib/base/log_queue.h"
#include "lib/base/mutex.h"
#include "lib/base/text.h"

namespace lightship::base {
namespace {

using Sink = std::function<void(LogLevel, absl::string_view)>;

struct Logger {
  Logger() {
    output.set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ lightship: %v");
    output.set_level(spdlog::level::debug);
    const char* wanted = std::getenv("LIGHTSHIP_LOG_LEVEL");
    if (wanted == nullptr || *wanted == '\0') return;
    if (const auto parsed = ParseLogLevel(wanted); parsed.ok()) {
      level = *parsed;
    } else {
      output.warn("LIGHTSHIP_LOG_LEVEL: {}", std::string(parsed.status().message()));
    }
  }

  spdlog::logger output{"lightship", std::make_shared<spdlog::sinks::stderr_color_sink_mt>()};
  std::atomic<LogLevel> level = LogLevel::kInfo;
  Mutex mutex;
  std::shared_ptr<const Sink> sink ABSL_GUARDED_BY(mutex);
  std::atomic<bool> in_background = false;
  LogQueue queue;
};

// Never destroyed, since background threads may log while the process exits.
Logger& TheLogger() {
  static auto* const logger = new Logger;
  return *logger;
}

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  switch (level) {
    case LogLevel::kDebug:
      return spdlog::level::debug;
    case LogLevel::kInfo:
      return spdlog::level::info;
    case LogLevel::kWarning:
      return spdlog::level::warn;
    default:
      return spdlog::level::err;
  }
}

}  // namespace

absl::StatusOr<LogLevel> ParseLogLevel(absl::string_view text) {
  const std::string word = Keyword(text);
  if (word == "debug") return LogLevel::kDebug;
  if (word == "info") return LogLevel::kInfo;
  if (word == "warning" || word == "warn") return LogLevel::kWarning;
  if (word == "error") return LogLevel::kError;
  if (word == "off") return LogLevel::kOff;
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(text), " is not a log level; use debug, info, warning, error or off"));
}

void SetLogLevel(LogLevel level) { TheLogger().level = level; }

void SetLogSink(Sink sink) {
  Logger& logger = TheLogger();
  const MutexLock lock(logger.mutex);
  logger.sink = sink ? std::make_shared<const Sink>(std::move(sink)) : nullptr;
}

void LogInBackground() {
  Logger& logger = TheLogger();
  if (logger.in_background.exchange(true)) return;
  std::thread([&logger] {
    while (true) {
      const LogQueue::Line line = logger.queue.Take();
      logger.output.log(line.time, {}, ToSpdlog(line.level), line.text);
    }
  }).detach();
  (void)std::atexit([] { TheLogger().queue.Flush(std::chrono::seconds(1)); });
}

void LogLine(LogLevel level, absl::string_view line) {
  Logger& logger = TheLogger();
  if (level < logger.level) return;
  std::shared_ptr<const Sink> sink;
  {
    const MutexLock lock(logger.mutex);
    sink = logger.sink;
  }
  if (sink) {
    (*sink)(level, Printable(line));
  } else if (logger.in_background) {
    const bool first = logger.queue.Add({std::chrono::system_clock::now(), level, Printable(line)});
    // A library may log an error and then abort, so wait briefly for it to be written.
    if (first && level == LogLevel::kError) logger.queue.Flush(std::chrono::milliseconds(10));
  } else {
    logger.output.log(ToSpdlog(level), "{}", Printable(line));
  }
}

}  // namespace lightship::base
