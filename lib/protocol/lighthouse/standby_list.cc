#include "lib/protocol/lighthouse/standby_list.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

constexpr int kListReadsPerLease = 4;
constexpr int kLeasesBetweenClearings = 10;
constexpr int kLeasesUntilForgotten = 2;

// A list that is damaged counts as empty, and so is replaced.
std::vector<std::string> DecodeStandbys(const std::string& bytes) {
  std::vector<std::string> addresses;
  const v1::LeaderRecord record = DecodeLeaderRecord(bytes).value_or(v1::LeaderRecord());
  for (const std::string& address : record.standbys()) {
    if (address.size() <= kMaxAddressBytes && addresses.size() < kMaxStandbys) {
      addresses.push_back(address);
    }
  }
  return addresses;
}

}  // namespace

StandbyList::StandbyList(std::string own_address, Duration lease)
    : own_address_(std::move(own_address)), lease_(lease) {}

std::optional<StoreRequest> StandbyList::Tick(bool leading, Time now) {
  if (request_ != Request::kNone) return std::nullopt;
  const std::optional<std::vector<std::string>> revised = Revised(leading, now);
  found_.reset();
  if (revised) {
    v1::LeaderRecord record;
    record.mutable_standbys()->Add(revised->begin(), revised->end());
    request_ = Request::kWrite;
    return StoreRequest{.key = kStandbysKey, .value = Encode(record), .expected_version = version_};
  }
  if (now < next_read_) return std::nullopt;
  next_read_ = now + lease_ / kListReadsPerLease;
  request_ = Request::kRead;
  return StoreRequest{.key = kStandbysKey};
}

std::optional<std::vector<std::string>> StandbyList::Revised(bool leading, Time now) {
  if (!found_) return std::nullopt;
  std::vector<std::string> list = *found_;
  if (leading) {
    if (list.empty() || now < next_clearing_) return std::nullopt;
    next_clearing_ = now + kLeasesBetweenClearings * lease_;
    return std::vector<std::string>();
  }
  if (list.size() >= kMaxStandbys || std::ranges::count(list, own_address_) > 0)
    return std::nullopt;
  list.push_back(own_address_);
  return list;
}

void StandbyList::OnStoreReply(const StoreReply& reply, Time now) {
  if (std::exchange(request_, Request::kNone) != Request::kRead || !reply.ok()) return;
  version_ = reply->version;
  found_ = DecodeStandbys(reply->value);
  for (const std::string& address : *found_) {
    if (address != own_address_) last_seen_[address] = now;
  }
  // Only a read can show that an address is gone, so none is forgotten while the store is down.
  while (!last_seen_.empty()) {
    const auto oldest =
        std::ranges::min_element(last_seen_, {}, [](const auto& entry) { return entry.second; });
    const bool gone = now - oldest->second >= kLeasesUntilForgotten * lease_;
    if (!gone && last_seen_.size() <= kMaxStandbys) break;
    last_seen_.erase(oldest);
  }
}

std::vector<std::string> StandbyList::lighthouses() const {
  std::vector<std::string> addresses = {own_address_};
  for (const auto& [address, seen] : last_seen_) addresses.push_back(address);
  return addresses;
}

}  // namespace lightship::protocol
