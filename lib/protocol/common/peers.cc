#include "lib/protocol/common/peers.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/string_view.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// In a large group the collectives talk only to ranks a power of two away, which keeps the bytes of
// a quorum from growing with the square of its size.
uint32_t NextHop(uint32_t hop, uint32_t size) { return size <= kFullMeshLimit ? hop + 1 : hop * 2; }

// Reads Peer.addresses, forwards only.
class AddressReader {
 public:
  AddressReader(const std::string& packed, uint32_t first_rank)
      : in_(reinterpret_cast<const uint8_t*>(packed.data()), static_cast<int>(packed.size())),
        next_(first_rank) {}

  // False if the rank's address is not among those that remain.
  bool Read(uint32_t rank, std::string& address) {
    if (rank < next_) return false;
    for (; next_ <= rank; ++next_) {
      uint32_t common = 0;
      uint32_t more = 0;
      if (!in_.ReadVarint32(&common) || !in_.ReadVarint32(&more) || common > size_ ||
          more > last_.size() - common ||
          !in_.ReadRaw(last_.data() + common, static_cast<int>(more))) {
        return false;
      }
      size_ = common + more;
    }
    address.assign(last_.data(), size_);
    return true;
  }

 private:
  google::protobuf::io::CodedInputStream in_;
  uint64_t next_;
  std::array<char, kMaxAddressBytes> last_ = {};
  size_t size_ = 0;
};

bool FindSiblings(const v1::Quorum& quorum, const std::vector<uint32_t>& wanted, v1::Quorum& own) {
  auto next = wanted.begin();
  for (const v1::Peer& range : quorum.siblings()) {
    AddressReader reader(range.addresses(), range.index());
    for (std::string address; next != wanted.end() && reader.Read(*next, address); ++next) {
      v1::Peer& sibling = *own.add_siblings();
      sibling.set_index(*next);
      sibling.set_address(address);
    }
  }
  return next == wanted.end();
}

}  // namespace

std::vector<uint32_t> Neighbours(uint32_t index, uint32_t size) {
  std::vector<uint32_t> neighbours;
  for (uint32_t hop = 1; hop < size; hop = NextHop(hop, size)) {
    neighbours.insert(neighbours.end(), {(index + hop) % size, (index + size - hop) % size});
  }
  std::ranges::sort(neighbours);
  neighbours.erase(std::ranges::unique(neighbours).begin(), neighbours.end());
  return neighbours;
}

std::vector<RankRange> WithNeighbours(RankRange ranks, uint32_t size) {
  if (size <= kFullMeshLimit) return {{0, size}};
  std::vector<RankRange> shifted = {ranks};
  for (const uint32_t first : Neighbours(ranks.first, size)) {
    const uint32_t end = first + ranks.end - ranks.first;
    shifted.push_back({first, std::min(end, size)});
    if (end > size) shifted.push_back({0, end - size});
  }
  std::ranges::sort(shifted, {}, &RankRange::first);
  std::vector<RankRange> joined;
  for (const RankRange range : shifted) {
    if (joined.empty() || joined.back().end < range.first) joined.push_back(range);
    joined.back().end = std::max(joined.back().end, range.end);
  }
  return joined;
}

std::string PackAddresses(const v1::Member& member, RankRange ranks) {
  using Out = google::protobuf::io::CodedOutputStream;
  constexpr size_t kLongestVarints = 10;
  std::string packed;
  size_t size = 0;
  absl::string_view last;
  for (uint32_t rank = ranks.first; rank < ranks.end; ++rank) {
    const absl::string_view address = member.ranks(static_cast<int>(rank)).address();
    const auto differs = std::ranges::mismatch(address, last).in1;
    const size_t room = size + kLongestVarints + address.size();
    if (packed.size() < room) packed.resize(2 * room);
    auto* const start = reinterpret_cast<uint8_t*>(packed.data());
    uint8_t* end = Out::WriteVarint32ToArray(differs - address.begin(), start + size);
    end = Out::WriteVarint32ToArray(address.end() - differs, end);
    size = std::copy(differs, address.end(), end) - start;
    last = address;
  }
  packed.resize(size);
  return packed;
}

std::optional<v1::Quorum> QuorumOfRank(const v1::Quorum& quorum, uint32_t rank, uint32_t ranks) {
  const bool shared = quorum.ranks() != 0;
  if (std::cmp_not_equal(shared ? quorum.ranks() : quorum.member().ranks_size(), ranks)) {
    return std::nullopt;
  }
  std::vector<uint32_t> siblings = Neighbours(rank, ranks);
  siblings.insert(std::ranges::lower_bound(siblings, rank), rank);
  v1::Quorum own;
  *own.mutable_plan() = quorum.plan();
  *own.mutable_member() = quorum.member();
  own.set_secret(quorum.secret());
  own.set_passes_on(quorum.passes_on());
  own.set_ranks(ranks);
  if (shared) {
    if (!FindSiblings(quorum, siblings, own)) return std::nullopt;
  } else {
    for (const uint32_t index : siblings) {
      v1::Peer& sibling = *own.add_siblings();
      sibling.set_index(index);
      sibling.set_address(quorum.member().ranks(static_cast<int>(index)).address());
    }
  }

  bool whole = true;
  const auto take = [&](const v1::Peer& peer, v1::Peer& taken) {
    taken.set_index(peer.index());
    taken.set_replica(peer.replica());
    if (!shared) return taken.set_address(peer.address());
    whole &=
        AddressReader(peer.addresses(), quorum.first_rank()).Read(rank, *taken.mutable_address());
  };
  if (quorum.has_donor()) take(quorum.donor(), *own.mutable_donor());
  for (const v1::Peer& peer : quorum.lane()) take(peer, *own.add_lane());
  for (const v1::Peer& peer : quorum.joiners()) take(peer, *own.add_joiners());
  for (const v1::Peer& peer : quorum.more_donors()) take(peer, *own.add_more_donors());
  return whole ? std::optional(std::move(own)) : std::nullopt;
}

}  // namespace lightship::protocol
