#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace lightship::test {

// Least squares by plain SGD. The data differs for every batch and rank, so a skipped reduction
// or a wrong divisor changes the weights. Each rank of a replica owns one shard of them.
struct Model {
  size_t shard_size = 8;
  int ranks = 1;

  std::vector<double> InitialWeights(uint64_t seed) const;
  std::span<const double> Shard(const std::vector<double>& weights, int rank) const;

  // Adds the gradient of one rank's slice of a batch.
  void Accumulate(std::span<const double> weights, int64_t batch, int rank,
                  std::span<double> gradient) const;

  static void Descend(std::span<const double> gradient, std::span<double> weights);
};

// A hash, to check that weights are equal bit for bit.
uint64_t HashOf(std::span<const double> weights);

// A projection, to compare weights that were summed in different orders.
double ProbeOf(std::span<const double> weights);

}  // namespace lightship::test
