#pragma once

#include <cstdint>
#include <string>

#include "lib/protocol/lighthouse/config.h"
#include "lib/protocol/lighthouse/stored_key.h"
#include "lightship/v1/record.pb.h"

namespace lightship::protocol {

// Decides which lighthouse leads, and hands out terms. The lease only keeps leaders from getting
// in each other's way. Safety comes from the term in each job's record.
class Election {
 public:
  Election(const LighthouseConfig& config, Effects& effects);

  void Tick(Time now);
  void OnStoreReply(const StoreReply& reply, Time now);

  // Somebody has seen `term`. Moves above it, if this is still the leader.
  void Exceed(uint64_t term);

  // Lets any other lighthouse take over at once, but goes on leading until one does. A standby
  // never takes over after this.
  void GiveWay();
  // It leads, or a write that would make it the leader is on its way.
  bool may_lead() const { return !resigning_ && (term_ != 0 || key_.writing()); }

  void Resign();
  bool resigned() const { return resigning_ && !key_.writing(); }

  // The orders in the leader record. A lighthouse that takes over has those of its predecessor.
  const v1::Orders& orders() const { return orders_; }
  // Only for the leader. They are written at the next tick at which no other write is under way.
  void SetOrders(v1::Orders orders);
  bool orders_stored() const { return orders_state_ == OrdersState::kStored; }

  // The term in which this lighthouse leads, or 0.
  uint64_t term() const { return term_; }
  uint64_t id() const { return id_; }
  // On a standby, the leader's address, or empty if that is not known.
  const std::string& leader_address() const { return leader_address_; }

  // How long ago another leader's record was last seen to change, or 0 if none was seen.
  Duration SinceOtherLeader(Time now) const {
    return seen_version_.empty() ? Duration() : now - seen_since_;
  }

  const absl::Status& store_status() const { return key_.status(); }
  // The lease is being renewed without failure or delay.
  bool store_healthy(Time now) const;
  // It leads, but has not renewed the lease in time, so a standby may have taken over.
  bool lapsed(Time now) const { return term_ != 0 && now - renewed_at_ >= config_.lease; }

 private:
  enum class OrdersState : uint8_t { kStored, kChanged, kBeingWritten };

  void OnFound(const Versioned& found, Time now);
  void Watch(const v1::LeaderRecord& leader, const std::string& version, Time now);
  void Write(uint64_t term);

  const LighthouseConfig& config_;
  StoredKey key_;
  uint64_t id_;
  uint64_t term_ = 0;
  uint64_t claimed_ = 0;  // The term in the last write.
  uint64_t highest_ = 0;  // The highest term seen anywhere.
  uint64_t renewals_ = 0;
  bool giving_way_ = false;
  bool resigning_ = false;
  Time last_request_ = Time::min();
  Time renewed_at_;
  v1::Orders orders_;
  OrdersState orders_state_ = OrdersState::kStored;

  std::string leader_address_;
  std::string seen_version_;
  Time seen_since_;
  // For how much of the time since then the store was failing, and when it last replied.
  Duration store_down_for_{};
  Time last_reply_;
};

}  // namespace lightship::protocol
