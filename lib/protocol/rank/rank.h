#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/awake_clock.h"
#include "lib/protocol/common/group.h"
#include "lib/protocol/rank/collective_log.h"
#include "lightship/v1/record.pb.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// To be carried out in this order.
struct RankEffects {
  std::vector<v1::RankMessage> messages;
  // Close the stream and open another, to `redirect` if that is set.
  bool hang_up = false;
  std::string redirect;
  bool silent = false;  // The reason is that it stopped answering.
  // Unless OK, fail the epoch's lane groups and its heal, or its replica group, with this.
  absl::Status cancel_lane;
  absl::Status cancel_replica;
  // Sentences for the trainer's log.
  std::vector<std::string> notices;
};

// A rank's side of the protocol. It has no socket, thread or clock: the driver feeds it inputs,
// one at a time, and carries out the effects after each. The trainer goes round this loop:
//
//   Begin, PollBegin until it is not kPending
//   on kNewEpoch: rebuild the groups; serve the joiners, or fetch the state and call Healed
//   Issue and Complete collectives, or Refuse
//   with none running: Vote, PollVerdict until it answers
//
// A round of a heal-only epoch goes the same way, but is no step.
class Rank {
 public:
  enum class Phase : uint8_t { kBetween, kJoining, kInRound, kParked, kFinishing };
  enum class Start : uint8_t { kPending, kNewEpoch, kSameEpoch, kDrained, kFinishedElsewhere };

  // `identity` must be valid. Its term, leader, epoch and birth are filled in here.
  Rank(v1::Hello identity, Duration lighthouse_timeout, Time now);

  // The stream.

  // A stream is being opened, to a lighthouse that may or may not be there.
  void OnStreamOpened(Time now);
  // It broke. Not to be called for one that the rank itself hung up.
  void OnStreamClosed(const std::string& why, Time now);
  // The lighthouse has closed the rank's channel, but not the stream.
  void OnHungUp();
  void OnMessage(const v1::LighthouseMessage& message, Time now);
  // To be called about every tick_interval(). Longer gaps are pauses.
  void Tick(Time now);
  Duration tick_interval() const { return heartbeat_interval_ / 2; }

  RankEffects TakeEffects();

  // The lighthouse has accepted this rank at least once.
  bool admitted() const { return identity_.endpoint().birth() != 0; }
  // The rank has been dismissed or has given up, and needs no stream any more.
  bool stopped() const { return dismissal_.has_value(); }
  // The error that stopped it, or OK.
  absl::Status error() const;

  // The trainer.

  // Starts from a checkpoint. Ignored once the rank holds live state. Between rounds only.
  void Restore(const v1::SavedProgress& progress);
  v1::SavedProgress Save() const;

  // Asks for the next round. Between rounds only.
  void Begin();
  // After a start the rank is in the round; after anything else but kPending, between rounds.
  absl::StatusOr<Start> PollBegin();

  // The donor's state has been installed.
  void Healed();
  void SetHealBytes(uint64_t bytes) { heal_bytes_ = bytes; }
  // The hashes of the replicated state, in a round that is to be audited.
  void SetStateHashes(std::vector<v1::StateHash> hashes);

  // Returns the collective's number. Allowed in a round, and between rounds of an epoch.
  uint32_t Issue(Group group, std::string description);
  // The group's oldest collective has ended. A failure refuses the round, or the coming one.
  void Complete(Group group, const absl::Status& result, const std::string& suspect);
  size_t running(Group group) const { return logs_[static_cast<int>(group)].running(); }
  // Says that the round has no more collectives for this group, which exposes a rank that waits
  // in one more. Vote closes them all.
  void Close(Group group) { logs_[static_cast<int>(group)].Close(); }
  bool closed(Group group) const { return logs_[static_cast<int>(group)].closed(); }

  // Votes no at once, unless the rank has voted. A veto or a mismatch spoils what was computed.
  void Refuse(v1::Cause::Kind kind, const std::string& text, const std::string& suspect = "");

  // Votes yes, unless the round has been refused or aborted, and waits for the verdict.
  void Vote(std::vector<v1::Metric> metrics);
  // Nothing until the verdict is known. Then the rank is between rounds, and must apply the update
  // if and only if this is true. An error means that the verdict cannot be learned.
  std::optional<absl::StatusOr<bool>> PollVerdict();

  void RequestDrain() { drain_ = true; }
  bool drain_requested() const { return drain_; }
  void SetExcused(bool excused) { excused_ = excused; }

  // Says that the job is complete, between rounds or in one that the trainer has not taken up.
  // stopped() turns true once that is stored.
  void Finish();

  // Stops for good, with an error that every later poll returns.
  void Fail(const absl::Status& why);

  // Where the rank stands.

  Phase phase() const { return phase_; }
  const v1::Position& position() const { return position_; }
  // The epoch last entered. Empty before the first.
  const v1::Quorum& quorum() const { return quorum_; }
  // The step that the round attempts, or that the coming round will.
  uint64_t attempted_step() const;
  // The epoch has this replica as a holder, and not as one being healed.
  bool contributing() const;
  bool audit_due() const;
  // The replica's batches in this round.
  std::vector<uint64_t> batches() const;
  // Why the last round was refused or aborted. Empty after a commit.
  const std::string& refusal() const { return refusal_; }
  // Those of the last commit, if they were heard.
  const std::vector<v1::Metric>& metrics() const { return metrics_; }

 private:
  enum class Link : uint8_t { kDown, kOpening, kWelcomed };

  void OnWelcome(const v1::Welcome& welcome);
  void OnQuorum(const v1::Quorum& quorum);
  void OnVerdict(const v1::Verdict& verdict);
  void OnCancel(const v1::Cancel& cancel);
  void OnPulse(const v1::Pulse& pulse);
  void Stop(v1::Dismissal dismissal);
  void HangUp(std::string why);
  Duration HeartbeatGap() const;
  void SendReport(bool heartbeat);
  v1::Join MakeJoin() const;

  void EnterEpoch();
  void EnterRound();
  void CancelLaneIfDoomed();
  void CancelLane(const absl::Status& why);
  void CancelReplica(const absl::Status& why);
  bool Conclude(bool commit);
  void ApplyCommit();
  void ApplyRefusal();
  bool up_to_date() const;
  bool voted_yes() const { return vote_.has_value() && vote_->yes(); }
  bool listed(const google::protobuf::RepeatedPtrField<std::string>& replicas) const;

  v1::Hello identity_;
  Duration heartbeat_timeout_;
  Duration lighthouse_timeout_;
  Duration heartbeat_interval_;
  AwakeClock clock_;
  RankEffects effects_;

  Link link_ = Link::kDown;
  Time last_sent_;
  bool heartbeat_unanswered_ = false;
  Time last_heard_;   // On this stream, or when it was opened.
  Time last_served_;  // By a lighthouse that had welcomed this rank.
  Time next_complaint_;
  std::string link_trouble_ = "no answer yet";
  std::string waiting_for_;
  std::optional<v1::Dismissal> dismissal_;

  Phase phase_ = Phase::kBetween;
  v1::Position position_;
  v1::Ledger ledger_;
  bool drain_ = false;
  bool excused_ = false;
  uint64_t heal_bytes_ = 0;

  bool offered_ = false;
  v1::Quorum offer_;  // Swapped with `quorum_`, so that both keep their memory.
  v1::Quorum quorum_;
  uint64_t round_ = 0;
  uint64_t commits_ = 0;
  std::optional<v1::Ending> ending_;
  bool in_epoch_ = false;  // A round of the epoch is still to be run.
  bool just_committed_ = false;
  bool lane_cancelled_ = false;
  bool replica_cancelled_ = false;
  std::array<CollectiveLog, kGroupCount> logs_;

  std::optional<v1::Vote> vote_;
  std::vector<v1::StateHash> hashes_;
  std::vector<uint64_t> held_;
  bool spoiled_ = false;
  bool own_collectives_ = false;
  std::string first_error_;
  std::string refusal_;
  std::vector<v1::Metric> heard_metrics_;
  std::vector<v1::Metric> metrics_;
};

}  // namespace lightship::protocol
