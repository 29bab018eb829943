#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/net/socket.h"

namespace lightship::test {

using Environment = std::map<std::string, std::string>;

// A real process. It is killed on destruction, and when the thread that started it ends, however
// that happens. The end of its output is shown if the test fails.
class ChildProcess {
 public:
  struct Spec {
    std::vector<std::string> command;  // The first word is a path.
    // Added to this process's environment, from which the LIGHTSHIP_ variables are left out.
    Environment environment;
    std::string label;  // Printed above its output. Default: the path.
    // Takes a line of output, on a background thread. If it returns true the line is not kept.
    std::function<bool(const std::string&)> consume;
  };

  explicit ChildProcess(Spec spec);
  ~ChildProcess();

  pid_t pid() const { return pid_; }

  // Does nothing once the process has been reaped, since its id may then be another's.
  void Signal(int signal);

  // Writes to its standard input.
  void Send(const std::string& line);

  bool running();
  bool frozen() const;

  // Waits for the process and all its output. Returns the exit code, or minus the fatal signal.
  int Wait();

  // Standard output and standard error together, so far.
  std::string output() const;

  // Waits for a line that contains `text`, and returns it.
  std::string AwaitLine(const std::string& text) const;

 private:
  void Collect();
  void Reap(int flags);

  const Spec spec_;
  pid_t pid_ = -1;
  std::optional<int> exit_;
  net::Descriptor socket_;
  mutable base::Mutex mutex_;
  std::vector<std::string> lines_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> collected_ = false;
  std::thread collector_;
};

}  // namespace lightship::test
