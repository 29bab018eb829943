#pragma once

#include <cstdint>
#include <optional>

#include "client/src/state/sweep.h"
#include "client/src/state/transfer.h"

namespace lightship::client {

// Follows a rolling heal from round to round, and says when more rounds would gain nothing. The
// state is swept again and again, since an update spoils what it couples to a part that is missing.
// Nothing rests on its answer but the length of the last heal, which compares everything.
class CatchUp {
 public:
  // Where the next round's sweep starts.
  Sweep::Place place() const { return place_; }
  bool in_first_sweep() const { return !last_sweep_bytes_; }
  bool caught_up() const { return caught_up_; }
  // How much of the state is thought to be current.
  uint64_t done_bytes() const { return done_bytes_; }

  // Takes what a round has achieved. An empty result stands for one in which nothing could be
  // tried.
  void OnRound(const Transfer::Result& round);

 private:
  Sweep::Place place_;
  uint64_t sweep_bytes_ = 0;  // Fetched in this sweep so far.
  std::optional<uint64_t> last_sweep_bytes_;
  uint64_t most_in_a_round_ = 0;
  int rounds_in_place_ = 0;
  uint64_t done_bytes_ = 0;
  bool caught_up_ = false;
};

}  // namespace lightship::client
