#include "lib/protocol/lighthouse/election.h"

#include <algorithm>

#include "lib/protocol/common/formats.h"

namespace lightship::protocol {

Election::Election(const LighthouseConfig& config, Effects& effects)
    : config_(config), key_(kLeaderKey, effects), id_(config.random()) {}

void Election::Tick(Time now) {
  key_.Tick(now);
  const Duration interval = config_.lease / (term_ != 0 ? 4 : 10);
  if (resigning_ || key_.writing() || now < last_request_ + interval) return;
  last_request_ = now;
  if (term_ != 0) {
    Write(term_);
  } else {
    key_.Read();
  }
}

void Election::OnStoreReply(const StoreReply& reply, Time now) {
  const StoredKey::Outcome outcome = key_.OnReply(reply, now);
  if (outcome == StoredKey::Outcome::kFound) OnFound(*reply, now);
  if (outcome == StoredKey::Outcome::kWritten && !resigning_) {
    term_ = claimed_;
    renewed_at_ = now;
    leader_address_.clear();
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
    Watch(leader, found.version, now);
  } else if (key_.writing()) {
    key_.Retry();
  } else if (!resigning_) {
    Write(highest_ + 1);
  }
}

void Election::Watch(const v1::LeaderRecord& leader, const std::string& version, Time now) {
  const bool successor =
      seen_version_.empty() && !config_.seat.empty() && leader.seat() == config_.seat;
  if (version != seen_version_) {
    seen_version_ = version;
    seen_since_ = now;
  }
  const bool expired = now - seen_since_ >= std::chrono::milliseconds(leader.lease_ms());
  leader_address_ = expired ? "" : leader.address();
  if ((expired || successor) && !resigning_) Write(highest_ + 1);
}

void Election::Exceed(uint64_t term) {
  highest_ = std::max(highest_, term);
  if (term_ != 0 && claimed_ <= term) Write(highest_ + 1);
}

void Election::Resign() {
  if (resigning_) return;
  resigning_ = true;
  if (term_ != 0 || key_.writing()) Write(claimed_);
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
  if (!resigning_) record.set_lease_ms(config_.lease / std::chrono::milliseconds(1));
  record.set_renewals(++renewals_);
  key_.Write(Encode(record));
}

bool Election::store_healthy(Time now) const {
  return key_.status().ok() && (!key_.writing() || now < last_request_ + config_.lease / 2);
}

}  // namespace lightship::protocol
