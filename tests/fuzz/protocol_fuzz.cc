// A lighthouse, a relay and ranks run a job, and the input steers them. It can also change any
// message or stored record on its way, so each state machine meets lies in all its states.

#include <array>
#include <iostream>
#include <map>
#include <optional>
#include <set>

#include "lib/base/invariant.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/lighthouse/lighthouse.h"
#include "lib/protocol/rank/rank.h"
#include "lib/protocol/relay/relay.h"
#include "tests/fuzz/tamper.h"

namespace lightship::fuzz {
namespace {

using protocol::Group;
using protocol::Rank;
using protocol::SessionId;

constexpr Duration kTick = std::chrono::milliseconds(50);
constexpr int kMostMoves = 120;
// Beyond a few rounds of messages, ranks are only being turned away and coming back.
constexpr int kRoundsOfDelivery = 6;
constexpr int kRanks = 4;

class Run {
 public:
  explicit Run(Choices& choose)
      : choose_(choose), lanes_(1 + choose.Below(2)), variant_(choose.Below(128)) {
    RestartLighthouse();
    relay_.OnStreamOpened("", now_);
    for (int index = 0; index < kRanks; ++index) Start(index);
  }

  void Play() {
    for (int move = 0; move < kMostMoves && !choose_.empty(); ++move) {
      Move(choose_.Below(64), static_cast<int>(choose_.Below(kRanks)));
      for (int round = 0; round < kRoundsOfDelivery && Deliver();) ++round;
    }
    lighthouse_->Status();
  }

 private:
  struct Trainer {
    std::optional<Rank> rank;
    SessionId session = SessionId::kNone;
  };

  static bool Relayed(int index) { return index >= kRanks / 2; }

  void Move(size_t kind, int index) {
    Rank& rank = *trainers_[index].rank;
    const auto group = static_cast<Group>(kind % protocol::kGroupCount);
    v1::Selector selector;
    selector.set_replica(std::string(1, static_cast<char>('a' + index)));
    if (kind < 26) {
      for (int each = 0; each < kRanks; ++each) Advance(each);
    } else if (kind < 30) {
      Advance(index);
    } else if (kind < 38) {
      for (size_t ticks = 1 + choose_.Below(8); ticks > 0; --ticks) Tick();
    } else if (kind < 50) {
      messages_until_tampering_ = 1 + choose_.Below(12);
    } else if (kind < 53) {
      if (rank.phase() == Rank::Phase::kInRound) rank.Issue(group, "allreduce");
    } else if (kind == 53) {
      rank.Refuse(index % 2 == 0 ? v1::Cause::KIND_VETO : v1::Cause::KIND_LINK, "no", "a");
    } else if (kind < 56) {
      Close(index, /*gone=*/kind == 54);
      Start(index);
    } else if (kind < 58) {
      if (kind == 57 && index == 0) store_.clear();
      RestartLighthouse();
    } else if (kind == 58) {
      failing_requests_ = 1 + index;
    } else if (kind == 59) {
      BreakRelaysStream();
    } else if (kind == 60) {
      if (rank.phase() == Rank::Phase::kBetween) rank.Finish();
    } else if (kind == 61) {
      lighthouse_->Drain(selector, now_);
    } else if (kind == 62) {
      lighthouse_->Evict(selector, now_);
    } else {
      rank.RequestDrain();
    }
  }

  void Start(int index) {
    v1::Hello hello;
    hello.set_protocol_version(protocol::kProtocolVersion);
    hello.set_job("job");
    hello.set_replica(std::string(1, static_cast<char>('a' + index / lanes_)));
    hello.set_rank(index % lanes_);
    hello.set_overlapped_heal((variant_ & 1) != 0);
    hello.set_rolling_heal((variant_ & 16) != 0);
    hello.set_hot_spare((variant_ & 32) != 0);
    // In half the runs the last rank is of the first release.
    if ((variant_ & 64) != 0 || index + 1 < kRanks) {
      hello.mutable_capabilities()->add_offers(protocol::kChunksCapability);
      hello.mutable_capabilities()->add_offers(protocol::kQuickChangeCapability);
      hello.mutable_capabilities()->add_offers(protocol::kSharedQuorumCapability);
    }
    hello.mutable_endpoint()->set_incarnation(++last_id_);
    hello.mutable_endpoint()->set_address("host:1");
    v1::Settings& settings = *hello.mutable_settings();
    settings.set_ranks_per_replica(lanes_);
    settings.set_min_replicas((variant_ & 2) != 0 ? 2 : 1);
    settings.set_max_replicas((variant_ & 4) != 0 ? settings.min_replicas() + 1 : 0);
    (variant_ & 8) != 0 ? settings.set_global_batches(5) : settings.set_batches_per_replica(2);
    settings.set_heartbeat_timeout_ms(400);
    settings.set_straggler_timeout_ms(600);
    settings.set_restart_grace_ms(200);
    settings.set_max_retries(5);
    settings.set_audit_every(3);
    trainers_[index].rank.emplace(hello, std::chrono::seconds(10), now_);
    if (index == 1) trainers_[index].rank->BlockForLastHeal();
  }

  // One move of the trainer's loop.
  void Advance(int index) {
    Rank& rank = *trainers_[index].rank;
    if (rank.phase() == Rank::Phase::kJoining) {
      const absl::StatusOr<Rank::Start> start = rank.PollBegin();
      if (start.ok() && *start == Rank::Start::kNewEpoch &&
          rank.part() == protocol::Part::kHealer) {
        rank.Healed();
      }
    }
    if (rank.phase() == Rank::Phase::kInRound) {
      for (const Group group : {Group::kLane, Group::kReplica, Group::kGradients}) {
        while (rank.running(group) > 0) rank.Complete(group, absl::OkStatus(), "");
      }
      rank.batches();
      rank.must_serve();
      if (rank.part() == protocol::Part::kRolling && choose_.Below(2) == 0) rank.CaughtUp();
      if (rank.audit_due()) rank.SetStateHashes({}, rank.audit_method());
      rank.Vote({});
    } else if (rank.phase() == Rank::Phase::kParked) {
      rank.PollVerdict();
    } else if (rank.stopped()) {
      Close(index, /*gone=*/true);
      Start(index);
    }
    if (trainers_[index].rank->phase() == Rank::Phase::kBetween) trainers_[index].rank->Begin();
  }

  void Tick() {
    now_ += kTick;
    lighthouse_->Tick(now_);
    relay_.Tick(now_);
    for (Trainer& trainer : trainers_) trainer.rank->Tick(now_);
    Deliver();
  }

  void RestartLighthouse() {
    for (int index = 0; lighthouse_ && index < kRanks; ++index) Close(index, /*gone=*/false);
    lighthouse_.emplace(protocol::LighthouseConfig{.address = "lighthouse:1",
                                                   .seat = "seat",
                                                   .tick = kTick,
                                                   .lease = 8 * kTick,
                                                   .gather = {},
                                                   .random = [this] { return ++last_id_; }},
                        now_);
    BreakRelaysStream();
  }

  void BreakRelaysStream() {
    for (const auto& [session, channel] : std::exchange(channels_, {})) {
      lighthouse_->OnClose(session, /*rank_gone=*/false, now_);
    }
    sessions_.clear();
    relay_.OnStreamClosed("it broke", now_);
    relay_.OnStreamOpened("", now_);
  }

  void Close(int index, bool gone) {
    const SessionId session = std::exchange(trainers_[index].session, SessionId::kNone);
    Relayed(index) ? relay_.OnClose(session, gone, now_)
                   : lighthouse_->OnClose(session, gone, now_);
    trainers_[index].rank->OnStreamClosed("it closed", now_);
  }

  // True if it did.
  bool MaybeTamper(google::protobuf::Message& message) {
    if (messages_until_tampering_ == 0 || --messages_until_tampering_ > 0) return false;
    for (size_t changes = 1 + choose_.Below(3); changes > 0; --changes) Tamper(message, choose_);
    return true;
  }

  template <typename Server>
  void Tell(Server& server, SessionId session, v1::RankMessage& message) {
    if (message.has_hello()) {
      MaybeTamper(*message.mutable_hello());
      server.OnHello(session, message.hello(), now_);
    } else if (message.has_report()) {
      MaybeTamper(*message.mutable_report());
      server.OnReport(session, std::move(*message.mutable_report()), now_);
    } else {
      server.OnClose(session, /*rank_gone=*/true, now_);
    }
  }

  // False if nothing more can come of it.
  bool Deliver() {
    const uint64_t last_id = last_id_;
    for (int index = 0; index < kRanks; ++index) DeliverFromRank(index);
    protocol::UpstreamEffects up = relay_.TakeUpstream();
    for (v1::RankMessage& message : up.messages) {
      if (message.has_hello()) {
        sessions_[message.channel()] = SessionId{++last_id_};
        channels_[SessionId{last_id_}] = message.channel();
      }
      if (message.more_channels().empty()) {
        Tell(*lighthouse_, sessions_[message.channel()], message);
        continue;
      }
      MaybeTamper(message);
      std::vector<SessionId> merged = {sessions_[message.channel()]};
      for (const uint64_t channel : message.more_channels()) merged.push_back(sessions_[channel]);
      lighthouse_->OnMergedReport(merged, std::move(*message.mutable_report()), now_);
    }
    if (up.hang_up) BreakRelaysStream();
    protocol::Effects effects = lighthouse_->TakeEffects();
    DeliverDown(effects);
    std::set<std::string> keys;
    for (const protocol::StoreRequest& request : effects.store_requests) {
      INVARIANT(keys.insert(request.key).second);
      lighthouse_->OnStoreReply(request.key, Serve(request), now_);
    }
    protocol::Effects relayed = relay_.TakeDownstream();
    DeliverDown(relayed);
    return last_id_ != last_id || !keys.empty() || !effects.sends.empty() ||
           !effects.hangups.empty() || !relayed.sends.empty() || !relayed.hangups.empty();
  }

  void DeliverFromRank(int index) {
    Trainer& trainer = trainers_[index];
    protocol::RankEffects effects = trainer.rank->TakeEffects();
    for (v1::RankMessage& message : effects.messages) {
      if (trainer.session == SessionId::kNone) break;
      Relayed(index) ? Tell(relay_, trainer.session, message)
                     : Tell(*lighthouse_, trainer.session, message);
    }
    if (effects.hang_up) Close(index, /*gone=*/true);
    if (trainer.session != SessionId::kNone) return;
    trainer.session = SessionId{++last_id_};
    trainer.rank->OnStreamOpened(now_);
  }

  void DeliverDown(protocol::Effects& effects) {
    for (protocol::Send& send : effects.sends) {
      // A message that cannot be parsed would end the stream of every rank behind a relay.
      v1::Delivery delivery;
      INVARIANT(delivery.mutable_message()->ParseFromString(send.message.SerializeAsString()));
      MaybeTamper(*delivery.mutable_message());
      for (const SessionId session : send.to) DeliverTo(session, delivery);
    }
    v1::Delivery hangup;
    hangup.mutable_hangup();
    for (const SessionId session : effects.hangups) DeliverTo(session, hangup);
  }

  void DeliverTo(SessionId session, v1::Delivery& delivery) {
    if (const auto channel = channels_.find(session); channel != channels_.end()) {
      delivery.clear_channels();
      delivery.add_channels(channel->second);
      delivery.set_may_merge(delivery.message().has_welcome());
      return relay_.OnDelivery(delivery, now_);
    }
    for (Trainer& trainer : trainers_) {
      if (trainer.session != session) continue;
      delivery.has_hangup() ? trainer.rank->OnHungUp()
                            : trainer.rank->OnMessage(delivery.message(), now_);
    }
  }

  protocol::StoreReply Serve(const protocol::StoreRequest& request) {
    if (failing_requests_ > 0 && failing_requests_-- > 0) return absl::UnavailableError("down");
    protocol::Versioned& stored = store_[request.key];
    const bool of_job = request.key != protocol::kLeaderKey;
    if (!request.value) {
      absl::StatusOr<v1::JobRecord> record = protocol::DecodeJobRecord(stored.value);
      if (record.ok() && MaybeTamper(*record)) {
        stored.value = protocol::Encode(*record);
        record_tampered_with_ = true;
      }
      return stored;
    }
    if (stored.version != request.expected_version) return absl::AbortedError("outdated");
    // Whatever ranks say, the next leader must be able to read what this one writes.
    const absl::Status readable = of_job ? protocol::DecodeJobRecord(*request.value).status()
                                         : protocol::DecodeLeaderRecord(*request.value).status();
    if (!readable.ok() && !record_tampered_with_) std::cerr << readable << "\n";
    INVARIANT(readable.ok() || record_tampered_with_);
    return stored = {*request.value, std::to_string(++last_id_)};
  }

  Choices& choose_;
  const uint32_t lanes_;
  const size_t variant_;
  Time now_;
  uint64_t last_id_ = 0;
  size_t messages_until_tampering_ = 0;
  int failing_requests_ = 0;
  bool record_tampered_with_ = false;
  std::map<std::string, protocol::Versioned> store_;
  std::optional<protocol::Lighthouse> lighthouse_;
  protocol::Relay relay_{"node", now_};
  // The relay's present stream, both ways round.
  std::map<uint64_t, SessionId> sessions_;
  std::map<SessionId, uint64_t> channels_;
  std::array<Trainer, kRanks> trainers_;
};

}  // namespace
}  // namespace lightship::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lightship::fuzz::Choices choose(data, size);
  lightship::fuzz::Run(choose).Play();
  return 0;
}
