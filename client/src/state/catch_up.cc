#include "client/src/state/catch_up.h"

#include <algorithm>
#include <utility>

namespace lightship::client {
namespace {

// After so many rounds without a move, the steps are taken to leave the link no time.
constexpr int kMostRoundsInPlace = 50;

}  // namespace

void CatchUp::OnRound(const Transfer::Result& round) {
  sweep_bytes_ += round.differing_bytes;
  most_in_a_round_ = std::max(most_in_a_round_, round.differing_bytes);
  if (round.complete) {
    const bool rest_fits_in_a_step = sweep_bytes_ <= most_in_a_round_;
    const bool gains_little = last_sweep_bytes_ && sweep_bytes_ > *last_sweep_bytes_ / 5 * 4;
    caught_up_ = rest_fits_in_a_step || gains_little;
    last_sweep_bytes_ = std::exchange(sweep_bytes_, 0);
    place_ = {};
    rounds_in_place_ = 0;
    done_bytes_ = round.total_bytes;
  } else if (round.finished_up_to <= place_) {
    caught_up_ = ++rounds_in_place_ >= kMostRoundsInPlace;
  } else {
    place_ = round.finished_up_to;
    rounds_in_place_ = 0;
    // A later sweep expects the rest to be as stale as what it has seen.
    const auto seen = static_cast<double>(round.bytes_before);
    const double stale =
        in_first_sweep() ? 1 : std::min(1.0, static_cast<double>(sweep_bytes_) / seen);
    const auto rest = static_cast<double>(round.total_bytes - round.bytes_before);
    done_bytes_ = round.total_bytes - static_cast<uint64_t>(stale * rest);
  }
}

}  // namespace lightship::client
