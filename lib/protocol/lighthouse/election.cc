#include "lib/protocol/lighthouse/election.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/formats.h"

namespace lightship::protocol {
namespace {
// However long the lease, a standby soon sees that the leader has given way, and the leader that a
// standby has taken over.
constexpr Duration kLongestGapAsStandby = std::chrono::milliseconds(500);
constexpr Duration kGapWhileGivingWay = std::chrono::milliseconds(100);
}  // namespace

Election::Election(const LighthouseConfig& config, Effects& effects)
    : config_(config), key_(kLeaderKey, effects), id_(config.random()) {}

void Election::Tick(Time now) {
  key_.Tick(now);
  Duration interval = std::min(config_.lease / 10, kLongestGapAsStandby);
  if (term_ != 0)
    interval = giving_way_ ? std::min(interval, kGapWhileGivingWay) : config_.lease / 4;
  const bool new_orders = orders_state_ == OrdersState::kChanged;
  if (resigning_ || key_.writing() || (now < last_request_ + interval && !new_orders)) return;
  last_request_ = now;
  if (term_ != 0 && (!giving_way_ || new_orders)) {
    Write(term_);
  } else {
    key_.Read();
  }
}

void Election::OnStoreReply(const StoreReply& reply, Time now) {
  // The leader may have had no way to renew its lease meanwhile, so that time is not held against
  // it.
  if (!reply.ok()) store_down_for_ += now - last_reply_;
  last_reply_ = now;
  const StoredKey::Outcome outcome = key_.OnReply(reply, now);
  if (outcome == StoredKey::Outcome::kFound) OnFound(*reply, now);
  if (outcome == StoredKey::Outcome::kWritten && !resigning_) {
    term_ = claimed_;
    renewed_at_ = now;
    leader_address_.clear();
    if (orders_state_ == OrdersState::kBeingWritten) orders_state_ = OrdersState::kStored;
  }
}

void Election::OnFound(const Versioned& found, Time now) {
  v1::LeaderRecord leader;
  if (!found.version.empty()) {
    auto decoded = DecodeLeaderRecord(found.value);
    if (!decoded.ok()) return key_.Refuse(decoded.status(), now);
    leader = *std::move(decoded);
  }
  highest_ = std::max(highest_, leader.term());
  // If the stored term is below the one that this lighthouse leads in, the store was wiped and
  // another lighthouse has started counting again. That record may be replaced.
  const bool free = found.version.empty() || leader.leader() == id_ || leader.term() < term_;
  if (!free) {
    term_ = 0;
    key_.Abandon();
    // A leader of the first release writes none, and could not have been asked to lift any.
    if (leader.has_orders()) orders_ = leader.orders();
    orders_state_ = OrdersState::kStored;
    Watch(leader, found.version, now);
  } else if (key_.writing()) {
    key_.Retry();
  } else if (giving_way_) {
    renewed_at_ = now;
  } else {
    Write(highest_ + 1);
  }
}

void Election::Watch(const v1::LeaderRecord& leader, const std::string& version, Time now) {
  const bool successor =
      seen_version_.empty() && !config_.seat.empty() && leader.seat() == config_.seat;
  if (version != seen_version_) {
    seen_version_ = version;
    seen_since_ = now;
    store_down_for_ = {};
  }
  const bool expired =
      now - seen_since_ - store_down_for_ >= std::chrono::milliseconds(leader.lease_ms());
  leader_address_ = expired ? "" : leader.address();
  if ((expired || successor) && !giving_way_) Write(highest_ + 1);
}

void Election::Exceed(uint64_t term) {
  highest_ = std::max(highest_, term);
  if (term_ != 0 && claimed_ <= term) Write(highest_ + 1);
}

void Election::SetOrders(v1::Orders orders) {
  orders_ = std::move(orders);
  orders_state_ = OrdersState::kChanged;
}

void Election::GiveWay() {
  if (std::exchange(giving_way_, true)) return;
  if (term_ != 0 || key_.writing()) Write(claimed_);
}

void Election::Resign() {
  GiveWay();
  resigning_ = true;
  term_ = 0;
}

void Election::Write(uint64_t term) {
  claimed_ = term;
  highest_ = std::max(highest_, term);
  v1::LeaderRecord record;
  record.set_term(term);
  record.set_leader(id_);
  record.set_address(config_.address);
  record.set_seat(config_.seat);
  if (!giving_way_) record.set_lease_ms(config_.lease / std::chrono::milliseconds(1));
  record.set_renewals(++renewals_);
  *record.mutable_orders() = orders_;
  if (orders_state_ == OrdersState::kChanged) orders_state_ = OrdersState::kBeingWritten;
  key_.Write(Encode(record));
}

bool Election::store_healthy(Time now) const {
  return key_.status().ok() && (!key_.writing() || now < last_request_ + config_.lease / 2);
}

}  // namespace lightship::protocol
