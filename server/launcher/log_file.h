#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/net/socket.h"

namespace lightship::launcher {

// The file that --log names.
class LogFile {
 public:
  // Replaces the file. An empty path gives one that keeps nothing.
  static absl::StatusOr<LogFile> Create(const std::string& path);

  // Fails at most once. After that, it discards what it is given.
  absl::Status Append(absl::string_view bytes);

 private:
  net::Descriptor file_;
};

}  // namespace lightship::launcher
