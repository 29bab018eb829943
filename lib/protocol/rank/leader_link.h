#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/awake_clock.h"
#include "lib/protocol/rank/rank_effects.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// A rank's session with the leading lighthouse: the handshake, the term, heartbeats, and how long
// to wait for an answer. It knows nothing of epochs or votes. What it wants done, it adds to
// `effects`.
class LeaderLink {
 public:
  LeaderLink(v1::Hello identity, Duration lighthouse_timeout, Time now);

  // Call this before each input that has a time.
  void Advance(Time now) { clock_.Advance(now); }

  // Sends the Hello.
  void OnStreamOpened(RankEffects& effects);
  void OnStreamClosed(const std::string& why);
  // Ends the stream, and asks the driver for another.
  void HangUp(const std::string& why, RankEffects& effects);

  // Takes any message on an open stream. True if it comes from a leader that has welcomed this
  // rank, so that the rank may act on it. An error is final.
  absl::StatusOr<bool> OnMessage(const v1::LighthouseMessage& message, RankEffects& effects);

  // Hangs up on a silent lighthouse, and complains when there is none. Returns whether a heartbeat
  // is due. `members` is the size of the rank's last quorum.
  bool Tick(uint32_t members, RankEffects& effects);

  // Queues a report, for the caller to fill in. The link must be welcomed().
  v1::Report& NewReport(bool heartbeat, RankEffects& effects);

  // Makes later Hellos give this epoch, so that the next lighthouse numbers its own above it.
  void NoteEpoch(uint64_t epoch) { identity_.set_epoch(epoch); }
  // Makes later Hellos say that the job has come this far, for a lighthouse whose store was wiped.
  void NoteJobStep(uint64_t step) { identity_.set_job_step(step); }

  const v1::Hello& identity() const { return identity_; }
  bool open() const { return state_ != State::kDown; }
  bool welcomed() const { return state_ == State::kWelcomed; }
  // Some lighthouse has welcomed this rank, now or before.
  bool admitted() const { return identity_.endpoint().birth() != 0; }
  // Whether the last lighthouse that welcomed this rank has a capability.
  bool leader_offers(const char* capability) const {
    return std::ranges::count(leader_capabilities_.offers(), capability) > 0;
  }
  // The time, less the pauses of this process.
  Time now() const { return clock_.now(); }
  Duration tick_interval() const { return heartbeat_interval_ / 2; }

  // No leader has served this rank for heartbeat_timeout, nor for `at_least`.
  bool unserved(Duration at_least) const {
    return clock_.now() - last_served_ >= std::max(heartbeat_timeout_, at_least);
  }
  // An error once no leader has served this rank for lighthouse_timeout.
  absl::Status CheckTimeout() const;

 private:
  enum class State : uint8_t { kDown, kOpening, kWelcomed };

  absl::Status OnWelcome(const v1::Welcome& welcome, RankEffects& effects);
  Duration HeartbeatGap(uint32_t members) const;

  v1::Hello identity_;
  Duration heartbeat_timeout_;
  Duration lighthouse_timeout_;
  Duration heartbeat_interval_;
  AwakeClock clock_;

  State state_ = State::kDown;
  v1::Capabilities leader_capabilities_;
  Time last_sent_;
  bool heartbeat_unanswered_ = false;
  Time last_heard_;   // When this stream last brought a message, or else when it was opened.
  Time last_served_;  // When a message last came from a leader that had welcomed this rank.
  Time next_complaint_;
  std::string trouble_ = "no answer yet";
};

}  // namespace lightship::protocol
