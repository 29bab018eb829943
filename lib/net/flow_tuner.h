#pragma once

#include <cstdint>

#include "lib/base/clock.h"

namespace lightship::net {

// Finds out how many connections it takes to fill a link, from the rates that they reach. It has no
// socket or clock.
//
// It measures the rate of the number that it has, and then tries twice as many. If those are
// clearly faster it keeps them and doubles again. Otherwise it goes back, and waits longer after
// each try that fails. Far more rarely it tries half as many, and keeps those if they are as fast.
//
// A receiver that is held up by something else makes a link look slow, but nothing makes it look
// fast for long. So a try is compared with the best rates that have been seen, and not the last.
class FlowTuner {
 public:
  // What the connections have done since the last sample, while there were flows() of them.
  struct Sample {
    uint64_t bytes = 0;  // That have arrived at the other end.
    Duration busy{};     // The time for which there were bytes to move.
    Duration round_trip{};
    uint64_t queued = 0;  // The bytes that are on their way now.

    // Adds connections that worked side by side with these, and so were busy at the same time.
    void AddBeside(const Sample& other);
  };

  // Starts from a number that an earlier tuner has settled on, or from 1.
  explicit FlowTuner(int flows);

  // The limit on flows(). Until the first call, that is the number that it started from.
  void SetMost(int most);

  void Observe(const Sample& sample);

  // How many to use now, which may be a try.
  int flows() const { return flows_; }
  // The best number that is known.
  int settled() const { return settled_; }

 private:
  // Counts the windows until the next try of one kind.
  struct Wait {
    void Lengthen();

    int length = 0;
    int left = 0;
  };

  void OnUsualRate(double rate);
  void OnTriedRate(double rate);
  void Settle(double rate);
  void TryMore();
  void Use(int flows);

  // After a change, these come first and are not measured: the sample that spans it, the bytes that
  // were on their way by then, and a window in which new connections gather speed.
  enum class Stage : uint8_t { kChanged, kDraining, kWarming, kMeasuring };

  int most_;
  int flows_;
  int settled_;
  // Rates of the settled number, in bytes a second: the last, the best of late, and the best that
  // has lasted for two windows.
  double last_rate_ = 0;
  double recent_rate_ = 0;
  double peak_rate_ = 0;
  Wait until_more_;
  Wait until_fewer_;
  int chances_ = 0;  // The windows that the try has left.
  Stage stage_ = Stage::kChanged;
  uint64_t backlog_ = 0;
  Sample window_;
};

}  // namespace lightship::net
