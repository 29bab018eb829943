#include "server/store/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/net/socket.h"

namespace lightship::server {

absl::Status FileError(int error, absl::string_view verb, const std::string& path) {
  const std::string what =
      absl::StrCat("cannot ", verb, " ", path, ": ", std::generic_category().message(error));
  switch (error) {
    case ENOENT:
      return absl::NotFoundError(what);
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return absl::ResourceExhaustedError(
          absl::StrCat(what, "; make room on that disk, or keep the store on another"));
    case EACCES:
    case EPERM:
    case EROFS:
    case ENOTDIR:
      return absl::PermissionDeniedError(
          absl::StrCat(what, "; the store needs a directory that this user can read and write"));
    default:
      return absl::UnavailableError(what);
  }
}

absl::Status MakeDirectories(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  if (parent != path && access(parent.c_str(), F_OK) != 0 && errno == ENOENT) {
    RETURN_IF_ERROR(MakeDirectories(parent));
  }
  if (mkdir(path.c_str(), 0700) == 0) return SyncDirectory(parent);
  return errno == EEXIST ? absl::OkStatus() : FileError(errno, "create", path);
}

absl::Status SyncDirectory(const std::string& path) {
  const net::Descriptor directory(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory.valid() || fsync(directory.get()) != 0) return FileError(errno, "flush", path);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT) return FileError(error.value(), "list", path);
  return names;
}

absl::Status WriteNewFile(const std::string& path, absl::string_view contents) {
  const net::Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid()) return FileError(errno, "create", path);
  while (!contents.empty()) {
    const ssize_t written = write(file.get(), contents.data(), contents.size());
    if (written < 0 && errno != EINTR) return FileError(errno, "write", path);
    if (written > 0) contents.remove_prefix(static_cast<size_t>(written));
  }
  return fsync(file.get()) == 0 ? absl::OkStatus() : FileError(errno, "flush", path);
}

absl::StatusOr<std::optional<std::string>> ReadFile(const std::string& path, size_t limit) {
  // Without O_NONBLOCK, a pipe in the file's place would hold this up for ever.
  const net::Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!file.valid() && errno == ENOENT) return std::optional<std::string>();
  struct stat about = {};
  if (!file.valid() || fstat(file.get(), &about) != 0) return FileError(errno, "read", path);
  if (!S_ISREG(about.st_mode)) return absl::DataLossError(absl::StrCat(path, " is not a file"));

  std::string contents(std::min(limit, static_cast<size_t>(about.st_size)), '\0');
  size_t filled = 0;
  while (filled < contents.size()) {
    const ssize_t got = read(file.get(), contents.data() + filled, contents.size() - filled);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) return FileError(errno, "read", path);
    if (got > 0) filled += static_cast<size_t>(got);
  }
  contents.resize(filled);
  return std::optional(std::move(contents));
}

absl::StatusOr<std::string> ReadCredential(const std::string& path) {
  constexpr size_t kLimit = size_t{4} << 20;
  if (auto file = ReadFile(path, kLimit); file.ok() && *file) return **std::move(file);
  return absl::PermissionDeniedError(
      absl::StrCat("cannot read ", path, "; it must be a file that this user can read"));
}

}  // namespace lightship::server
