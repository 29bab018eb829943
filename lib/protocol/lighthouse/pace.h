#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "lib/base/clock.h"

namespace lightship::protocol {

// How fast one replica computes, and whether it counts as slow.
//
// It goes by the replica's *ratio*: its time for a batch over the typical replica's in the same
// step. What slows all the replicas alike therefore changes nothing. The true ratio is given as a
// range, which is as wide as the steps are uneven, so that a caller can act only on what is
// certain.
class Pace {
 public:
  // Nothing is known before this many steps, and a change of pace shows after as many.
  static constexpr size_t kLeastSteps = 8;

  void Add(Duration batch_time, double ratio);

  // Decides anew whether the replica is slow, and returns true if the answer has changed. The ratio
  // is multiplied by `allowance` first.
  bool Judge(double allowance);

  bool known() const { return steps_.size() >= kLeastSteps; }
  bool slow() const { return slow_; }
  // The median of the latest steps, or 0 if there was none.
  Duration batch_time() const;

  // The median ratio, and the range around it. All are 1 until the pace is known.
  double ratio() const { return ratio_; }
  double least_ratio() const { return least_ratio_; }
  double most_ratio() const { return most_ratio_; }

 private:
  struct Step {
    Duration batch_time;
    double ratio;
  };

  bool HasChanged() const;

  std::vector<Step> steps_;  // Since the last change of pace, oldest first.
  double ratio_ = 1;
  double least_ratio_ = 1;
  double most_ratio_ = 1;
  bool slow_ = false;
};

// One contributor's work in a step. It is left out if it has no pace, no batch or no time.
struct Timing {
  Pace* pace = nullptr;
  uint32_t batches = 0;
  Duration time{};
};

// Adds a step to the paces of all its contributors. Returns the positions of those that have become
// slow or have recovered.
std::vector<size_t> CompareStep(const std::vector<Timing>& timings);

// Whether one replica's step is certainly longer than another's would be with one of its batches.
bool CanImprove(const std::vector<const Pace*>& paces, const std::vector<uint32_t>& shares);

// Divides `total` batches, and gives each replica at least one if there are enough. The answer is
// `present`, or else even shares, unless that can be improved. It never can be itself.
std::vector<uint32_t> BestShares(const std::vector<const Pace*>& paces,
                                 std::vector<uint32_t> present, uint32_t total);

}  // namespace lightship::protocol
