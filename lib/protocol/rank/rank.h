#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/group.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/rank/leader_link.h"
#include "lib/protocol/rank/rank_audit.h"
#include "lib/protocol/rank/rank_effects.h"
#include "lib/protocol/rank/rank_epoch.h"
#include "lightship/v1/record.pb.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// The kind of refusal that a collective's error amounts to.
v1::Cause::Kind RefusalFor(const absl::Status& failure);

// A rank's side of the protocol. It has no socket, thread or clock: the driver feeds it inputs,
// one at a time, and carries out the effects after each. The trainer goes round this loop:
//
//   Begin, PollBegin until it is not kPending
//   on kNewEpoch: rebuild the groups; if the rank's part is kHealer, fetch the state, call Healed
//   if must_serve(), offer the state until the verdict; if the part is kRolling, fetch until then
//   Issue and Complete collectives, or Refuse
//   with none running: Vote, PollVerdict until it answers
//
// A round of a heal-only epoch goes the same way, but is no step.
class Rank {
 public:
  enum class Phase : uint8_t {
    kBetween,    // Between rounds.
    kJoining,    // Begin has been called, and PollBegin has not yet started a round.
    kInRound,    // The trainer is computing or healing.
    kParked,     // Vote has been called, and PollVerdict has not yet answered.
    kFinishing,  // Finish has been called.
  };
  enum class Start : uint8_t {
    kPending,
    kNewEpoch,
    kSameEpoch,
    kDrained,
    kFinished,  // Another replica has finished the job, and this rank has its last state.
    kFinishedElsewhere,
  };

  // `identity` must be valid. Its term, leader, epoch and birth are filled in here, and so are the
  // capabilities that every rank has. The caller lists only the extra ones that its options need.
  Rank(v1::Hello identity, Duration lighthouse_timeout, Time now);

  // Inputs from the stream.

  // A stream is being opened, to a lighthouse that may or may not be there.
  void OnStreamOpened(Time now);
  // The stream broke. Not to be called for one that the rank itself hung up.
  void OnStreamClosed(const std::string& why, Time now);
  // The lighthouse has closed the rank's channel, but not the stream.
  void OnHungUp();
  void OnMessage(const v1::LighthouseMessage& message, Time now);
  // To be called about every tick_interval(). Longer gaps are pauses.
  void Tick(Time now);
  Duration tick_interval() const { return link_.tick_interval(); }

  // The answer to RankEffects::link_test, which comes only if the caller offers that capability.
  void OnLinksTested(v1::LinkResult result);

  RankEffects TakeEffects();

  // The lighthouse has accepted this rank at least once.
  bool admitted() const { return link_.admitted(); }
  // The rank has been dismissed or has given up, and needs no stream any more.
  bool stopped() const { return dismissal_.has_value(); }
  // The error that stopped it, or OK.
  absl::Status error() const;
  // It has stopped as drained by itself, because no lighthouse answered.
  bool left_unheard() const { return left_unheard_; }
  // It has been drained, was not the primary, and cannot tell whether the primary still lives. Only
  // a drain that comes with a commit shows that it does.
  bool left_primary_in_doubt() const;

  // Inputs from the trainer.

  // Starts from a checkpoint. Ignored once the rank holds live state. Between rounds only.
  void Restore(const v1::SavedProgress& progress);
  v1::SavedProgress Save() const;

  // Says at which step the trainer's loop ends, if it has a last step and has not cut that short.
  void SetUntil(std::optional<uint64_t> until) { until_ = until; }
  std::optional<uint64_t> until() const { return until_; }

  // Asks for the next round. Between rounds only.
  void Begin();
  // After kNewEpoch or kSameEpoch the rank is in the round. After kPending, poll again. After
  // anything else it is between rounds.
  absl::StatusOr<Start> PollBegin();

  // The donor's state has been installed.
  void Healed();
  // For a rolling member: more rounds would gain nothing, so it asks to be healed. That is
  // forgotten if it misses an update.
  void CaughtUp() { caught_up_ = rolled_; }
  // Has the heal that follows a rolling one be blocking. To be called before the first Begin.
  void BlockForLastHeal() { last_heal_blocks_ = true; }
  // For the operator to see, and for the others to see that a heal moves.
  void SetHealProgress(v1::HealProgress progress) { heal_progress_ = std::move(progress); }
  // The bytes received so far, in all heals and in all collectives across replicas.
  void SetHealBytes(uint64_t bytes) { heal_bytes_ = bytes; }
  void SetCollectiveBytes(uint64_t bytes) { collective_bytes_ = bytes; }
  void SetUsesNccl(bool uses) { uses_nccl_ = uses; }
  // The hashes of the replicated state, in a round that is to be audited. `method` must be that of
  // audit_method(), though they need not have been taken beside the compute.
  void SetStateHashes(std::vector<v1::StateHash> hashes, StateHashes::Method method = {}) {
    epoch_.SetStateHashes(StateHashes(std::move(hashes), method, plan().chunks()));
  }
  // Says what decides the samples of this round's batches. A round in which two ranks say different
  // things ends in a mismatch.
  void SetDataOrder(const std::string& text);

  // Has the state of the next commit audited, in the round after it, even if audits are off.
  void RequestAudit() { audit_step_ = attempted_step() + (phase_ == Phase::kBetween ? 0 : 1); }
  // Whether StartAudit may be called: after a commit and before Begin, once for a step, if there is
  // another member to compare with and the lighthouse can do that.
  bool can_start_audit() const;
  // Asks for the state to be compared with that of the other members that ask at this step. If they
  // differ, the next round is audited too, which gets those in the wrong healed.
  void StartAudit(std::vector<v1::StateHash> hashes);
  // The answer for this step, or nothing while it is awaited. With no audit, and after a wait of
  // straggler_timeout, it is one that doubts nobody.
  std::optional<v1::AuditAnswer> PollAudit() const;

  // After a commit or in a round: asks for the first value that any rank at this position
  // proposes for `topic`. A rank whose state is not whole only listens.
  void Propose(uint64_t topic, std::string value);
  // That value, or nothing while it is awaited. It is the rank's own if that is too long, if the
  // lighthouse cannot choose, or after a wait of straggler_timeout.
  std::optional<std::string> PollChoice() const;

  // Returns the collective's number. Allowed in a round, and between rounds of an epoch.
  uint32_t Issue(Group group, std::string description) {
    return epoch_.log(group).Issue(std::move(description));
  }
  // The group's oldest collective has ended. A failure refuses the round, or the coming one.
  void Complete(Group group, const absl::Status& result, const std::string& suspect);
  size_t running(Group group) const { return epoch_.log(group).running(); }
  // Says that the round has no more collectives for this group, so that the lighthouse can tell if
  // a peer waits in one more. Vote closes all the groups.
  void Close(Group group) { epoch_.log(group).Close(); }
  bool closed(Group group) const { return epoch_.log(group).closed(); }

  // Votes no at once, unless the rank has voted. A veto or a mismatch spoils what was computed.
  void Refuse(v1::Cause::Kind kind, const std::string& text, const std::string& suspect = "");

  // The trainer's own work since its last vote, for the coming one to carry. 0 means unknown.
  void SetComputeTime(Duration time) { compute_time_ = time; }
  // Votes yes, unless the round has been refused or aborted, and waits for the verdict.
  void Vote(std::vector<v1::Metric> metrics);
  // Nothing until the verdict is known. Then the rank is between rounds, and must apply the update
  // if and only if this is true. An error means that the verdict cannot be learned. A rank that has
  // left_unheard() gets false, whatever the others get.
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
  // The state is that of a step of the job, and no audit has cast doubt on it.
  bool holds_committed_state() const;
  // The quorum of the epoch last entered. Empty before the first.
  const v1::Quorum& quorum() const { return epoch_.quorum(); }
  // The round of its epoch that the rank is in, or will start next.
  uint64_t round() const { return epoch_.round(); }
  // The rank can no longer vote yes in this round.
  bool round_is_lost() const { return epoch_.voted() || epoch_.lane_cancelled(); }
  // The step that the round attempts, or that the coming round will.
  uint64_t attempted_step() const;
  // This replica's part in the epoch. Before the first it is kHealer.
  Part part() const { return quorum().has_plan() ? PartOf(plan(), index()) : Part::kHealer; }
  bool contributing() const { return part() == Part::kContributor; }
  // Other members may fetch this rank's state in this round.
  bool must_serve() const;
  // It has entered this round as a rolling member with state that may be of any step.
  bool starts_rolling() const { return starts_rolling_; }
  bool audit_due() const;
  // What this round's hashes may leave out, and whether they may be taken beside the compute.
  StateHashes::Method audit_method() const;
  // The last commit ended the epoch so that some replica could drain.
  bool member_drains() const { return epoch_.ending() && !epoch_.ending()->drained().empty(); }
  // The replica's batches in this round.
  std::vector<uint64_t> batches() const;
  // Why the last round was refused or aborted. Empty after a commit.
  const std::string& refusal() const { return refusal_; }
  // The metrics of the last commit, if they were heard.
  const std::vector<v1::Metric>& metrics() const { return metrics_; }

 private:
  // What the trainer has computed for a step that was not committed, and may use in its retry.
  struct PendingWork {
    std::vector<uint64_t> batches;
    bool spoiled = false;          // It must be thrown away.
    bool own_collectives = false;  // It took lane collectives of the trainer's own.
  };

  void OnQuorum(const v1::Quorum& quorum);
  void OnVerdict(const v1::Verdict& verdict);
  void OnCancel(const v1::Cancel& cancel);
  void OnPulse(const v1::Pulse& pulse);
  void OnLinkTest(const v1::LinkTest& test);
  // Returns the report, for more to be added, or null if there is nobody to send one to.
  v1::Report* SendReport(bool heartbeat);
  void Stop(v1::Dismissal dismissal);

  void EnterEpoch();
  void EnterRound();
  void TakePlanPosition();
  void CancelLaneIfAborted();
  void CancelLane(const absl::Status& why, v1::Cause::Kind cause = v1::Cause::KIND_UNSPECIFIED);
  void CancelReplica(const absl::Status& why);
  bool Conclude(bool commit);
  void ApplyCommit();
  void ApplyRefusal();

  const v1::Plan& plan() const { return epoch_.plan(); }
  uint32_t index() const { return quorum().member().index(); }
  const v1::Settings& settings() const { return link_.identity().settings(); }
  bool audits() const { return settings().audit_every() != 0 || audit_requested(); }
  bool audit_requested() const;
  bool whole_audit_due() const;
  bool up_to_date() const;
  bool asking_to_join() const;
  // Whether this rank's replica is among `replicas`.
  bool listed(const google::protobuf::RepeatedPtrField<std::string>& replicas) const;

  RankEffects effects_;
  LeaderLink link_;
  RankEpoch epoch_;
  // The next epoch's quorum, from its arrival until the trainer enters it.
  v1::Quorum offer_;
  bool offered_ = false;
  std::string waiting_for_;
  std::optional<v1::Dismissal> dismissal_;
  bool left_unheard_ = false;
  uint64_t link_test_ = 0;  // The latest that was asked for. It is over once `links_` names it.
  v1::LinkResult links_;

  // The trainer's own situation, which carries over from one epoch to the next.
  Phase phase_ = Phase::kBetween;
  v1::Position position_;
  v1::Ledger ledger_;
  PendingWork work_;
  bool applying_update_ = false;  // From a commit until the next Begin.
  std::optional<RankAudit> audit_;
  v1::Proposal proposal_;               // The latest. Once it is answered it has the chosen value.
  std::optional<Time> proposed_at_;     // Set until then.
  std::optional<uint64_t> audit_step_;  // From RequestAudit.
  std::optional<uint64_t> audit_again_step_;  // The last whose audit was inconclusive.
  bool audit_before_compute_ = false;  // No audit has borne out the difference that it found.
  bool rolled_ = false;  // It has been a rolling member, and has applied every update since.
  bool starts_rolling_ = false;
  bool caught_up_ = false;
  bool last_heal_blocks_ = false;
  bool drain_ = false;
  bool excused_ = false;
  std::optional<uint64_t> until_;
  uint64_t heal_bytes_ = 0;
  v1::HealProgress heal_progress_;
  uint64_t collective_bytes_ = 0;
  bool uses_nccl_ = false;
  Duration compute_time_{};
  std::string refusal_;
  std::vector<v1::Metric> metrics_;
};

}  // namespace lightship::protocol
