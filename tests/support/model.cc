#include "tests/support/model.h"

#include <functional>
#include <string_view>

namespace lightship::test {
namespace {

constexpr double kLearningRate = 0.1;

enum Stream : uint8_t { kWeights, kInputs, kTargets, kProbe };

uint64_t Mix(uint64_t bits) {
  bits = (bits + 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 29)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 32);
}

// In [-1, 1), and a function of its arguments alone.
double Noise(Stream stream, uint64_t row, uint64_t column) {
  return static_cast<double>(Mix(Mix(Mix(stream) + row) + column) >> 11) * 0x1p-52 - 1;
}

}  // namespace

std::vector<double> Model::InitialWeights(uint64_t seed) const {
  std::vector<double> weights(shard_size * ranks);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = Noise(kWeights, seed, i);
  return weights;
}

std::span<const double> Model::Shard(const std::vector<double>& weights, int rank) const {
  return std::span(weights).subspan(shard_size * rank, shard_size);
}

void Model::Accumulate(std::span<const double> weights, int64_t batch, int rank,
                       std::span<double> gradient) const {
  const auto sample = static_cast<uint64_t>(batch * ranks + rank);
  double prediction = 0;
  for (size_t i = 0; i < weights.size(); ++i) prediction += weights[i] * Noise(kInputs, sample, i);
  const double error =
      prediction / static_cast<double>(weights.size()) - Noise(kTargets, sample, 0);
  for (size_t i = 0; i < weights.size(); ++i) gradient[i] += error * Noise(kInputs, sample, i);
}

void Model::Descend(std::span<const double> gradient, std::span<double> weights) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] -= kLearningRate * gradient[i];
}

uint64_t HashOf(std::span<const double> weights) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(weights.data()), weights.size_bytes()});
}

double ProbeOf(std::span<const double> weights) {
  double sum = 0;
  for (size_t i = 0; i < weights.size(); ++i) sum += weights[i] * (2 + Noise(kProbe, 0, i));
  return sum;
}

}  // namespace lightship::test
