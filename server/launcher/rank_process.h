#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/net/socket.h"
#include "server/launcher/environment.h"
#include "server/launcher/line_splitter.h"

namespace lightship::launcher {

// A rank's process, and whatever it starts in its process group. The kernel kills the group when
// this object or the launcher goes. Reaping is left to the Reaper.
class RankProcess {
 public:
  // Runs `command` with no shell, no input, and both outputs in one pipe. The calling thread must
  // outlive the process. Fails if the program cannot be run.
  static absl::StatusOr<RankProcess> Start(const std::vector<std::string>& command,
                                           const Environment& environment);

  pid_t pid() const { return pid_; }

  // Sends `signal` to the whole process group.
  void Signal(int signal);
  // Whether the group has ended, and been reaped.
  bool Gone();

  // The descriptor to poll for output. Negative once the output has ended.
  int output_fd() const { return output_.get(); }
  // The lines that have come so far, up to a pipe's worth. Does not block.
  std::vector<std::string> ReadLines();
  // Like ReadLines, but includes any unfinished line, and closes the output.
  std::vector<std::string> ReadLastLines();

 private:
  RankProcess() = default;

  pid_t pid_ = 0;
  bool gone_ = false;
  net::Descriptor output_;
  net::Descriptor lifeline_;
  LineSplitter splitter_;
};

}  // namespace lightship::launcher
