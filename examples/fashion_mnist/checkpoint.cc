#include "checkpoint.h"

#include "gzip.h"

// The file holds the weights, the velocity and Lightship's progress, in that order.

absl::Status SaveCheckpoint(const std::string& path, const Model& model,
                            const lightship::Manager& manager) {
  if (path.empty() || !manager.is_primary()) return absl::OkStatus();
  std::string contents;
  for (const Eigen::VectorXf* vector : {&model.weights, &model.velocity}) {
    contents.append(reinterpret_cast<const char*>(vector->data()), vector->size() * sizeof(float));
  }
  return WriteGzip(path, contents + manager.SaveProgress());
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
