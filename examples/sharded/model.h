#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <span>

// A softmax classifier, and made-up data for it. Nothing here knows about Lightship.
namespace model {

inline constexpr int kClasses = 8;
inline constexpr int kFeatures = 64;
inline constexpr int kParameters = kClasses * kFeatures;

struct Sample {
  std::array<float, kFeatures> features{};
  int label = 0;
};

// A sample is noise, with a bump on the features that belong to its label. The same index always
// gives the same sample.
inline Sample MakeSample(int64_t index) {
  std::mt19937_64 random(index);
  std::normal_distribution<float> noise;
  Sample sample{.label = static_cast<int>(random() % kClasses)};
  for (int i = 0; i < kFeatures; ++i) {
    sample.features[i] = noise(random) + (i % kClasses == sample.label ? 1.0F : 0.0F);
  }
  return sample;
}

// Adds the gradient of the sample's cross-entropy to `gradient`, and returns that loss.
inline float Backward(const Sample& sample, std::span<const float> weights,
                      std::span<float> gradient) {
  std::array<float, kClasses> scores{};
  for (int i = 0; i < kParameters; ++i) {
    scores[i / kFeatures] += weights[i] * sample.features[i % kFeatures];
  }
  const float highest = std::ranges::max(scores);
  float total = 0;
  for (float& score : scores) {
    score = std::exp(score - highest);
    total += score;
  }
  for (int i = 0; i < kParameters; ++i) {
    const float target = i / kFeatures == sample.label ? 1 : 0;
    gradient[i] += (scores[i / kFeatures] / total - target) * sample.features[i % kFeatures];
  }
  return -std::log(scores[sample.label] / total);
}

}  // namespace model
