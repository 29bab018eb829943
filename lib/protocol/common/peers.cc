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

// Adds one rank to Peer.addresses. If it `follows` the rank before it there, the start that the two
// addresses have in common is left out.
void AppendAddress(const v1::Member& member, uint32_t rank, bool follows, std::string& packed) {
  using Out = google::protobuf::io::CodedOutputStream;
  const auto index = static_cast<int>(rank);
  const absl::string_view address = member.ranks(index).address();
  const absl::string_view last = follows ? member.ranks(index - 1).address() : absl::string_view();
  const auto differs = std::ranges::mismatch(address, last).in1;
  std::array<uint8_t, 10> lengths;  // Room for two varints.
  uint8_t* end = Out::WriteVarint32ToArray(differs - address.begin(), lengths.data());
  end = Out::WriteVarint32ToArray(address.end() - differs, end);
  packed.append(reinterpret_cast<const char*>(lengths.data()), end - lengths.data());
  packed.append(differs, address.end());
}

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
  std::string packed;
  for (uint32_t rank = ranks.first; rank < ranks.end; ++rank) {
    AppendAddress(member, rank, /*follows=*/rank > ranks.first, packed);
  }
  return packed;
}

PackedAddresses::PackedAddresses(const v1::Member& member)
    : member_(&member), ends_(member.ranks_size()) {
  for (uint32_t rank = 0; rank < ends_.size(); ++rank) {
    AppendAddress(member, rank, /*follows=*/rank > 0, all_);
    ends_[rank] = all_.size();
  }
}

std::string PackedAddresses::Of(RankRange ranks) const {
  if (ranks.first == 0) return all_.substr(0, ends_[ranks.end - 1]);
  std::string packed = PackAddresses(*member_, {ranks.first, ranks.first + 1});
  packed.append(all_, ends_[ranks.first], ends_[ranks.end - 1] - ends_[ranks.first]);
  return packed;
}

std::optional<v1::Quorum> QuorumOfRank(const v1::Quorum& quorum, uint32_t rank, uint32_t ranks) {
  const bool shared = quorum.ranks() != 0;
  if (std::cmp_not_equal(shared ? quorum.ranks() : quorum.member().ranks_size(), ranks)) {
    return std::nullopt;
  }
  std::vector<uint32_t> siblings = Neighbours(rank, ranks);
  siblings.insert(std::ranges::lower_bound(siblings, rank), rank);
  v1::Quorum own = quorum;
  own.set_ranks(ranks);
  own.clear_first_rank();
  own.clear_siblings();
  if (!shared) {
    for (const uint32_t index : siblings) {
      v1::Peer& sibling = *own.add_siblings();
      sibling.set_index(index);
      sibling.set_address(quorum.member().ranks(static_cast<int>(index)).address());
    }
    return own;
  }

  bool whole = FindSiblings(quorum, siblings, own);
  const auto unpack = [&](v1::Peer& peer) {
    whole &=
        AddressReader(peer.addresses(), quorum.first_rank()).Read(rank, *peer.mutable_address());
    peer.clear_addresses();
  };
  if (own.has_donor()) unpack(*own.mutable_donor());
  for (auto* peers : {own.mutable_lane(), own.mutable_joiners(), own.mutable_more_donors()}) {
    std::ranges::for_each(*peers, unpack);
  }
  return whole ? std::optional(std::move(own)) : std::nullopt;
}

}  // namespace lightship::protocol
