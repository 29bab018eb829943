#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lightship/process_group.h"

namespace lightship::client {

// Compares this rank's list of gradients with the primary's. Buckets of equal size would otherwise
// add up whatever they hold.
class LayoutCheck {
 public:
  // Starts to broadcast the primary's layout. Finish must be called before the next Start. Unless
  // `layout` is `binding`, this rank only takes part, and finds no difference.
  void Start(ProcessGroup& lane, std::string layout, bool binding);

  // Waits for the broadcast, if one was started. FailedPrecondition names the first difference. A
  // broadcast that failed has aborted the step, and counts as no difference.
  absl::Status Finish();

 private:
  std::string layout_;
  bool binding_ = true;
  std::vector<uint8_t> primary_;
  Work broadcast_;
};

}  // namespace lightship::client
