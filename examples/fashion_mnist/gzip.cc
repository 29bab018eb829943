#include "gzip.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

namespace {

using File = std::unique_ptr<gzFile_s, int (*)(gzFile)>;

}  // namespace

absl::StatusOr<std::string> ReadGzip(const std::string& path) {
  const File file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) return absl::ErrnoToStatus(errno, "cannot open " + path);
  std::string contents;
  std::vector<char> chunk(size_t{1} << 20);
  while (const size_t count = gzfread(chunk.data(), 1, chunk.size(), file.get())) {
    contents.append(chunk.data(), count);
  }
  int error = Z_OK;
  const char* message = gzerror(file.get(), &error);
  if (error != Z_OK) return absl::DataLossError(message);
  if (gzdirect(file.get()) != 0) return absl::DataLossError(path + " is not a gzip file");
  return contents;
}

absl::Status WriteGzip(const std::string& path, const std::string& contents) {
  const int fd = creat(path.c_str(), 0666);
  // Weights hardly compress, so level 0: gzip is here for its checksum.
  const File file(gzdopen(fd, "wb0"), gzclose);
  if (file && gzfwrite(contents.data(), contents.size(), 1, file.get()) == 1 &&
      gzflush(file.get(), Z_FINISH) == Z_OK && fsync(fd) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  std::remove(path.c_str());
  return absl::ErrnoToStatus(error, "cannot write " + path);
}
