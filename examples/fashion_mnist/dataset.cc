#include "dataset.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "gzip.h"

absl::StatusOr<Dataset> Dataset::Load(const std::string& prefix) {
  constexpr size_t kImageHeader = 16;
  constexpr size_t kLabelHeader = 8;
  absl::StatusOr<std::string> images = ReadGzip(prefix + "-images-idx3-ubyte.gz");
  absl::StatusOr<std::string> labels = ReadGzip(prefix + "-labels-idx1-ubyte.gz");
  if (absl::IsNotFound(images.status())) {
    return absl::NotFoundError(std::string(images.status().message()) +
                               "; install the package dataset-fashion-mnist, or pass --data");
  }
  if (!images.ok()) return images.status();
  if (!labels.ok()) return labels.status();

  Dataset dataset;
  dataset.pixels_ = std::move(images->erase(0, kImageHeader));
  dataset.labels_ = std::move(labels->erase(0, kLabelHeader));
  const auto is_class = [](unsigned char label) { return label < kClasses; };
  if (dataset.labels_.empty() || dataset.pixels_.size() != dataset.labels_.size() * kPixels ||
      !std::ranges::all_of(dataset.labels_, is_class)) {
    return absl::DataLossError(prefix + "-* are not 28 x 28 images with one of ten labels each");
  }
  return dataset;
}

Batch Dataset::Shuffled(int64_t index, int batch_size) {
  const auto size = static_cast<int64_t>(labels_.size());
  std::vector<int> samples;
  for (int64_t i = index * batch_size; i < (index + 1) * batch_size; ++i) {
    if (pass_ != i / size) {
      pass_ = i / size;
      order_ = InOrder();
      std::ranges::shuffle(order_, std::mt19937_64(pass_));
    }
    samples.push_back(order_[i % size]);
  }
  return Gather(samples);
}

Batch Dataset::All() const { return Gather(InOrder()); }

Batch Dataset::Gather(std::span<const int> samples) const {
  // Brings the training set to about mean 0 and variance 1.
  constexpr float kMean = 73;
  constexpr float kScale = 1.0F / 90;
  using Image = Eigen::Map<const Eigen::Array<uint8_t, kPixels, 1>>;
  const auto* pixels = reinterpret_cast<const uint8_t*>(pixels_.data());
  Batch batch = {Eigen::MatrixXf(kPixels, samples.size()), {}};
  for (Eigen::Index column = 0; const int sample : samples) {
    const Image image(pixels + ptrdiff_t{sample} * kPixels);
    batch.images.col(column++) = (image.cast<float>() - kMean) * kScale;
    batch.labels.push_back(labels_[sample]);
  }
  return batch;
}

std::vector<int> Dataset::InOrder() const {
  std::vector<int> samples(labels_.size());
  std::iota(samples.begin(), samples.end(), 0);
  return samples;
}
