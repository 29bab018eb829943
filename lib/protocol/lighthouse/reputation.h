#pragma once

#include <string>

#include "absl/status/status.h"
#include "lib/base/clock.h"

namespace lightship::protocol {

// What the failures of one replica name have cost its job, and how long it must stay out for them.
//
// A first failure is free. A replica that fails again before it has contributed to a commit, or
// whose failures have lately cost the others a quarter of a straggler_timeout, is held back for 30
// times what the latest one cost. So however it fails, the others lose about 3% of their time.
class Reputation {
 public:
  enum class Failure : uint8_t {
    kDrop,      // It died, fell silent or kept the others waiting.
    kBlame,     // It caused aborts. Another try would fail too, so even the first one is held.
    kLinkTest,  // Its links failed a test. That stalls nobody, so the holds stay short.
  };

  // Counts a failure that stalled the others for `cost`. Returns the length of its hold, or zero.
  Duration Charge(Failure failure, Duration cost, Duration straggler_timeout, Time now);
  // The replica has stalled the others by joining, or for longer than its last failure was charged
  // with. That counts as part of its next failure.
  void AddCost(Duration cost) { uncounted_ += cost; }
  // The replica has contributed to a commit. That ends a hold, during which min_replicas needed it.
  void OnContributed();

  Time held_until() const { return held_until_; }
  bool held(Time now) const { return now < held_until_; }
  // It has failed, and has not contributed to a commit since.
  bool on_probation() const { return on_probation_; }
  // It has been held back again and again for at least `length`, with no clean spell in between.
  bool has_kept_failing(Duration length, Time now) const;

  // Why it was last held back, as a sentence.
  std::string why_held;
  // It has been held back for running other collectives, and has not contributed since.
  bool was_odd = false;
  // Unless OK, the replica is sent away with this when it next asks to join.
  absl::Status final_error;

 private:
  bool on_probation_ = false;
  int holds_ = 0;  // Since its last clean spell.
  Time first_hold_;
  Duration uncounted_{};
  Time held_until_ = Time::min();
  Time recent_until_ = Time::min();  // After this, a failure counts as a first one again.
  Time paid_off_at_;  // When its failures will have been made up for by time without any.
};

// `first`, doubled that many times, and no more than `most`.
Duration Doubling(Duration first, int doublings, Duration most);

}  // namespace lightship::protocol
