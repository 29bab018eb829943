#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/events.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// Measures one heal of one replica from its ranks' reports: its rolling epochs, its retries and the
// epoch that makes it whole.
class HealMeter {
 public:
  // `received` has, for each rank, the bytes of its earlier heals. A heal that began under another
  // leader is not `timed`.
  HealMeter(const std::vector<uint64_t>& received, bool timed);

  // An epoch starts in which the replica lacks the state, and may fetch it from `donors`. What it
  // fetched in earlier epochs is of use only with `chunks`.
  void OnEpoch(bool rolling, bool chunks, const std::vector<std::string>& donors);
  // Takes a report from that epoch, which was announced at `announced`.
  void OnReport(uint32_t rank, uint64_t received, const v1::HealProgress& progress, bool has_state,
                Time announced, Time now);

  // The epoch is to make the replica whole, and some rank has yet to report with the state.
  bool awaits_state() const { return !rolling_ && lacking_ > 0; }
  bool has_rolled() const { return has_rolled_; }
  uint64_t bytes_before() const { return bytes_before_; }
  // Those of the latest epoch come first.
  const std::vector<std::string>& donors() const { return donors_; }

  // The figures as of the latest report.
  HealStatus Describe() const;

 private:
  struct Lane {
    uint64_t received = 0;
    uint64_t done = 0;
    uint64_t total = 0;
    uint64_t rolled = 0;  // What was done when it last rolled.
    bool has_state = false;
  };

  // The sums over the ranks at one moment.
  struct Reading {
    Time at;
    uint64_t received = 0;
    uint64_t done = 0;
  };

  void MoveWindow(Duration age, Time now);

  std::vector<Lane> lanes_;
  std::vector<std::string> donors_;
  uint64_t bytes_before_ = 0;
  size_t lacking_ = 0;
  bool timed_;
  bool rolling_ = false;
  bool has_rolled_ = false;
  std::optional<Time> began_;
  // Rates are taken from `older_` to `latest_`. Now and then `newer_` takes the place of `older_`.
  Reading older_;
  Reading newer_;
  Reading latest_;
  Time window_moved_;
};

}  // namespace lightship::protocol
