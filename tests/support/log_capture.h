#pragma once

#include <memory>
#include <string>
#include <vector>

namespace lightship::test {

// Keeps what this process logs, which still goes to standard error too. One at a time.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();

  // Waits for a line that contains `text`, and returns it.
  std::string AwaitLine(const std::string& text) const;

  // The lines so far that contain `text`.
  std::vector<std::string> Lines(const std::string& text) const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;  // A logging thread may outlive this object.
};

}  // namespace lightship::test
