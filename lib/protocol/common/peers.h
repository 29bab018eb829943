#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lightship/v1/session.pb.h"

// Whom a rank exchanges data with, and how a quorum gives their addresses.
namespace lightship::protocol {

// The ranks from `first` up to, and not including, `end`.
struct RankRange {
  uint32_t first = 0;
  uint32_t end = 0;

  bool operator==(const RankRange&) const = default;
};

// Those that number `index` in a group of this size exchanges data with, in ascending order.
std::vector<uint32_t> Neighbours(uint32_t index, uint32_t size);

// The same for all of `ranks`, with `ranks` themselves, as the fewest ranges in ascending order.
std::vector<RankRange> WithNeighbours(RankRange ranks, uint32_t size);

// Builds Peer.addresses for some of the member's ranks.
std::string PackAddresses(const v1::Member& member, RankRange ranks);

// Gives the same as PackAddresses, and faster, where many ranges of one member are wanted.
class PackedAddresses {
 public:
  // `member` must outlive this, unchanged.
  explicit PackedAddresses(const v1::Member& member);

  // `ranks` must not be empty.
  std::string Of(RankRange ranks) const;

 private:
  const v1::Member* member_;
  std::string all_;
  std::vector<uint32_t> ends_;  // Of each rank's part in `all_`.
};

// Takes one rank's part out of a quorum in either form. Each peer in the result has its `address`,
// and `siblings` has the rank's neighbours and the rank itself. Empty if the quorum is not for a
// replica of `ranks`, or lacks an address.
std::optional<v1::Quorum> QuorumOfRank(const v1::Quorum& quorum, uint32_t rank, uint32_t ranks);

}  // namespace lightship::protocol
