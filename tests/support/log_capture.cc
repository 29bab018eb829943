#include "tests/support/log_capture.h"

#include <iostream>

#include "absl/strings/match.h"
#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "tests/support/wait.h"

namespace lightship::test {

struct LogCapture::Shared {
  base::Mutex mutex;
  std::vector<std::string> lines ABSL_GUARDED_BY(mutex);
};

LogCapture::LogCapture() : shared_(std::make_shared<Shared>()) {
  base::SetLogSink([shared = shared_](base::LogLevel, absl::string_view line) {
    const base::MutexLock lock(shared->mutex);
    std::cerr << shared->lines.emplace_back(line) << "\n";
  });
}

LogCapture::~LogCapture() { base::SetLogSink({}); }

std::string LogCapture::AwaitLine(const std::string& text) const {
  Await("a log line with: " + text, [&] { return !Lines(text).empty(); });
  return Lines(text).front();
}

std::vector<std::string> LogCapture::Lines(const std::string& text) const {
  const base::MutexLock lock(shared_->mutex);
  std::vector<std::string> found;
  for (const std::string& line : shared_->lines) {
    if (absl::StrContains(line, text)) found.push_back(line);
  }
  return found;
}

}  // namespace lightship::test
