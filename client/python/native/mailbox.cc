// Log lines wait here for a Python thread, because they are written under the library's mutexes.

#include "client/python/native/mailbox.h"

#include <atomic>
#include <string>
#include <vector>

#include "client/python/native/interpreter.h"
#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "lib/base/resources.h"
#include "lib/net/fork.h"
#include "lib/net/socket.h"

namespace lightship::python {
namespace {

using base::LogLevel;

// This limit is reached only if the GIL is held for very long, or a log handler is stuck.
constexpr size_t kMaxLines = 10'000;

struct Line {
  LogLevel level;
  std::string text;
};

struct Mailbox {
  net::Descriptor wake;  // An eventfd, on which the Python thread waits.
  base::Mutex mutex;
  std::vector<Line> lines ABSL_GUARDED_BY(mutex);
  size_t lost ABSL_GUARDED_BY(mutex) = 0;
};

// Never destroyed, since background threads may log while the process exits.
std::atomic<Mailbox*> mailbox = nullptr;

void Post(LogLevel level, absl::string_view text) {
  Mailbox& box = *mailbox;
  const base::MutexLock lock(box.mutex);
  if (box.lines.empty()) net::Signal(box.wake);
  if (box.lines.size() < kMaxLines) {
    box.lines.push_back({level, std::string(text)});
  } else {
    ++box.lost;
  }
}

int Open() {
  Check(net::RefuseForkedChild());
  Check(base::CheckRoomForThreads(1));  // Python can hang in starting one that gets no memory.
  mailbox = new Mailbox{.wake = Checked(net::MakeEvent())};
  base::SetLogLevel(LogLevel::kDebug);  // Python's logger does the filtering.
  base::SetLogSink(Post);
  return mailbox.load()->wake.get();
}

const char* NameOf(LogLevel level) {
  if (level == LogLevel::kDebug) return "debug";
  if (level == LogLevel::kInfo) return "info";
  return level == LogLevel::kWarning ? "warning" : "error";
}

nb::list Read() {
  std::vector<Line> lines;
  if (Mailbox* box = mailbox; box != nullptr) {
    const base::MutexLock lock(box->mutex);
    lines.swap(box->lines);
    if (const size_t lost = std::exchange(box->lost, 0); lost > 0) {
      lines.push_back({LogLevel::kWarning, absl::StrCat(lost, " log lines were lost")});
    }
  }
  nb::list result;
  for (const Line& line : lines) result.append(nb::make_tuple(NameOf(line.level), Text(line.text)));
  return result;
}

}  // namespace

void WakeMailboxReader() { net::Signal(mailbox.load()->wake); }

void BindMailbox(nb::module_& module) {
  module.def("open_mailbox", Open);
  module.def("read_mailbox", Read);
}

}  // namespace lightship::python
