#pragma once

#include <Eigen/Core>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

inline constexpr int kPixels = 28 * 28;
inline constexpr int kClasses = 10;

struct Batch {
  Eigen::MatrixXf images;  // One per column.
  std::vector<int> labels;
};

// Labelled images, in the format of the MNIST files.
class Dataset {
 public:
  // `prefix` is a path up to "-images-idx3-ubyte.gz".
  static absl::StatusOr<Dataset> Load(const std::string& prefix);

  // The batch with this global index. Batches run through the images over and over, in a new order
  // each time. It depends on nothing but the index, so any replica can compute any batch.
  Batch Shuffled(int64_t index, int batch_size);

  Batch All() const;

 private:
  Batch Gather(std::span<const int> samples) const;
  std::vector<int> InOrder() const;

  std::string pixels_;
  std::string labels_;
  // The order of the pass that was last asked for.
  int64_t pass_ = -1;
  std::vector<int> order_;
};
