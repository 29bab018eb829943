#include "lib/base/log.h"

#include <poll.h>
#include <spdlog/details/os.h>
#include <spdlog/pattern_formatter.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#include "lib/base/log_queue.h"
#include "lib/base/mutex.h"
#include "lib/base/text.h"

namespace lightship::base {
namespace {

using Sink = std::function<void(LogLevel, absl::string_view)>;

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

std::string FormatLine(const LogQueue::Line& line) {
  static const bool colour = isatty(STDERR_FILENO) != 0 && spdlog::details::os::is_color_terminal();
  const char* level = "%l";
  if (colour && line.level == LogLevel::kWarning) level = "\033[1;33m%l\033[m";
  if (colour && line.level == LogLevel::kError) level = "\033[1;31m%l\033[m";
  spdlog::memory_buf_t text;
  spdlog::pattern_formatter(absl::StrCat("%Y-%m-%d %H:%M:%S.%e ", level, " lightship: %v"))
      .format({line.time, {}, "", ToSpdlog(line.level), line.text}, text);
  return {text.data(), text.size()};
}

// This avoids stdio, whose lock on stderr a blocked write would keep from the code that runs at
// exit.
void WriteLine(const LogQueue::Line& line) {
  const std::string text = FormatLine(line);
  for (absl::string_view rest = text; !rest.empty();) {
    const ssize_t written = write(STDERR_FILENO, rest.data(), rest.size());
    if (written > 0) {
      rest.remove_prefix(written);
    } else if (written < 0 && errno == EAGAIN) {
      pollfd writable = {STDERR_FILENO, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (written == 0 || errno != EINTR) {
      return;
    }
  }
}

struct Logger {
  Logger() {
    const char* wanted = std::getenv("LIGHTSHIP_LOG_LEVEL");
    if (wanted == nullptr || *wanted == '\0') return;
    if (const auto parsed = ParseLogLevel(wanted); parsed.ok()) {
      level = *parsed;
    } else {
      WriteLine({std::chrono::system_clock::now(), LogLevel::kWarning,
                 absl::StrCat("LIGHTSHIP_LOG_LEVEL: ", parsed.status().message())});
    }
  }

  std::atomic<LogLevel> level = LogLevel::kInfo;
  Mutex mutex;
  std::shared_ptr<const Sink> sink ABSL_GUARDED_BY(mutex);
  std::atomic<bool> in_background = false;
  std::once_flag writer_started;
  std::atomic<pid_t> writer_process = 0;  // A forked child does not have the thread.
  LogQueue queue;
};

// Never destroyed, since background threads may log while the process exits.
Logger& TheLogger() {
  static auto* const logger = new Logger;
  return *logger;
}

void WriteQueuedLines() {
  pthread_setname_np(pthread_self(), "lightship-log");
  while (true) {
    try {
      WriteLine(TheLogger().queue.Take());
    } catch (const std::bad_alloc&) {
      continue;  // The line is lost.
    }
  }
}

// The thread takes no signals, so it does not matter whether the program has blocked its own yet.
void StartWriter() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread(WriteQueuedLines).detach();
    TheLogger().writer_process = getpid();
    (void)std::atexit(FlushLog);
  } catch (const std::exception&) {
    // Callers then write their own lines.
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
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

void LogInBackground() { TheLogger().in_background = true; }

void FlushLog() {
  Logger& logger = TheLogger();
  if (logger.writer_process != getpid()) return;
  logger.queue.Flush(std::chrono::seconds(logger.in_background ? 1 : 5));
}

void LogLine(LogLevel level, absl::string_view line) {
  Logger& logger = TheLogger();
  if (level < logger.level) return;
  std::shared_ptr<const Sink> sink;
  {
    const MutexLock lock(logger.mutex);
    sink = logger.sink;
  }
  if (sink) return (*sink)(level, Printable(line));
  LogQueue::Line entry = {std::chrono::system_clock::now(), level, Printable(line)};
  std::call_once(logger.writer_started, StartWriter);
  if (logger.writer_process != getpid()) return WriteLine(entry);
  const bool idle = logger.queue.Add(std::move(entry));
  // A server waits for an error too, because a library may log one and then abort.
  if (idle && (!logger.in_background || level == LogLevel::kError)) {
    logger.queue.Flush(std::chrono::milliseconds(10));
  }
}

}  // namespace lightship::base
