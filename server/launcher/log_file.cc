#include "server/launcher/log_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "lib/base/text.h"

namespace lightship::launcher {

absl::StatusOr<LogFile> LogFile::Create(const std::string& path) {
  LogFile log;
  if (path.empty()) return log;
  const std::string context = "cannot create --log " + base::Quoted(path);
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (fd < 0) return absl::ErrnoToStatus(errno, context);
  log.file_ = net::Descriptor(fd);
  return log;
}

absl::Status LogFile::Append(absl::string_view bytes) {
  while (file_.valid() && !bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(file_.get(), bytes.data(), bytes.size()));
    if (written < 0) {
      const int error = errno;
      file_ = {};
      return absl::ErrnoToStatus(error, "cannot write to the --log file");
    }
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

}  // namespace lightship::launcher
