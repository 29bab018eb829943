#include "checkpoint.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "gzip.h"

namespace {

// Renames `draft` to `path`, unless that is of the same step or a later one. Several replicas may
// save at once, and one that was dropped may be far behind. PATH.step has the step, and is the
// lock.
absl::Status Publish(const std::string& draft, const std::string& path, int64_t step) {
  const int lock = open((path + ".step").c_str(), O_RDWR | O_CREAT, 0666);
  flock(lock, LOCK_EX);
  int64_t saved = 0;
  const bool superseded =
      pread(lock, &saved, sizeof saved, 0) > 0 && saved >= step && access(path.c_str(), F_OK) == 0;
  const bool done = superseded || (std::rename(draft.c_str(), path.c_str()) == 0 &&
                                   pwrite(lock, &step, sizeof step, 0) > 0);
  const int error = errno;
  close(lock);
  std::remove(draft.c_str());
  return done ? absl::OkStatus() : absl::ErrnoToStatus(error, "cannot write " + path);
}

}  // namespace

// The file holds the weights, the velocity and Lightship's progress, in that order.

absl::Status SaveCheckpoint(const std::string& path, const Model& model,
                            const lightship::Manager& manager) {
  if (path.empty()) return absl::OkStatus();
  std::string contents;
  for (const Eigen::VectorXf* vector : {&model.weights, &model.velocity}) {
    contents.append(reinterpret_cast<const char*>(vector->data()), vector->size() * sizeof(float));
  }
  const std::string draft = path + "." + std::to_string(std::random_device()());
  const absl::Status written = WriteGzip(draft, contents + manager.SaveProgress());
  return written.ok() ? Publish(draft, path, manager.step()) : written;
}

absl::Status LoadCheckpoint(const std::string& path, Model& model, lightship::Manager& manager) {
  if (path.empty()) return absl::OkStatus();
  const absl::StatusOr<std::string> contents = ReadGzip(path);
  if (absl::IsNotFound(contents.status())) return absl::OkStatus();
  if (!contents.ok()) return contents.status();

  const size_t bytes = model.weights.size() * sizeof(float);
  if (contents->size() <= 2 * bytes) {
    return absl::DataLossError(path + " is not a checkpoint of this model");
  }
  contents->copy(reinterpret_cast<char*>(model.weights.data()), bytes, 0);
  contents->copy(reinterpret_cast<char*>(model.velocity.data()), bytes, bytes);
  return manager.RestoreProgress(contents->substr(2 * bytes));
}
