#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// What a Rank asks its driver to do, in the order of the fields.
struct RankEffects {
  std::vector<v1::RankMessage> messages;
  // Close the stream and open another, to `redirect` if that is set.
  bool hang_up = false;
  std::string redirect;
  bool silent = false;  // The hang-up is because the lighthouse stopped answering.
  // Unless OK, fail the collectives of the epoch's lane groups, and its heal, with this error.
  absl::Status cancel_lane;
  bool lane_is_well = false;  // That cancellation is for no fault of any rank or link.
  // Unless OK, fail the collectives of the epoch's replica group with this error.
  absl::Status cancel_replica;
  // Test these links, in place of any test that is running, and call Rank::OnLinksTested.
  std::optional<v1::LinkTest> link_test;
  // Sentences for the trainer's log.
  std::vector<std::string> notices;
  std::vector<std::string> warnings;
};

}  // namespace lightship::protocol
