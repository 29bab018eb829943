#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulator/data_plane.h"
#include "tests/simulator/job_spec.h"
#include "tests/simulator/rank_host.h"
#include "tests/simulator/step_checker.h"
#include "tests/simulator/task.h"

namespace lightship::sim {

struct Checkpoint {
  v1::SavedProgress progress;
  Model model;
};

// How a trainer misbehaves in its coming rounds. Each count goes down as it is used.
struct Quirks {
  int vetoes = 0;
  int broken_links = 0;
  int broken_updates = 0;  // The collective inside its replica fails, after a commit.
  int skipped_collectives = 0;
  int other_shapes = 0;
  int audit_requests = 0;
  Duration hang{};  // Once, with its heartbeats going on.
  bool hang_between_steps = false;
  bool extends_deadline = false;       // While it hangs.
  bool fetches_while_hanging = false;  // Its heal goes on in the background.
  Duration setup{};                    // Between connecting and its first step.
  Duration doze{};                     // Once, between its vote and looking for the verdict.
  // If set, it says at each step how long a batch takes, and the vote carries the step's time.
  std::function<Duration()> batch_time;
};

// What is wrong with a replica for good. Every process that runs as its rank 0 has the flaw.
enum class Flaw : uint8_t {
  kNone,
  kOtherCollectives,
  kVetoes,
  kBreaksLinks,  // Its collectives fail, though its links pass their tests.
  kBadMemory,    // A bit flips in every update.
  kHangs,
  kDiesInHeals,
  kDiesInSteps,  // After a few commits, or none.
  kFreezesInSteps,
  kShortLoop,  // All its ranks stop one step after the checkpoint that they start from.
};

// One trainer process, which goes round the loop that rank.h describes.
class Trainer : public RankHost {
 public:
  enum class Fate : uint8_t {
    kRunning,
    kKilled,
    kFinished,
    kFinishedElsewhere,
    kDrained,
    kError,       // From the protocol: see error().
    kLostSibling  // The framework's own collective failed.
  };

  // What the process needs from whoever launched it.
  struct Launch {
    const JobSpec& spec;
    const Flaw& flaw;
    Joining joining;
    v1::Hello identity;
    Placement placement;
    // Shared by the ranks that were launched together.
    uint64_t generation = 0;
    std::optional<Checkpoint> checkpoint;
    std::function<void(Trainer&)> on_checkpoint;
    std::function<void(Trainer&)> on_exit;
    // The process with this incarnation.
    std::function<const Trainer*(const std::string& address)> find;
  };

  Trainer(World& world, Network& network, DataPlane& data, StepChecker& checker, Launch launch);

  void Kill(bool silently = false) { Exit(Fate::kKilled, silently); }
  void RequestDrain() { rank_.RequestDrain(); }
  void FlipBit(bool frozen = false);
  Quirks& quirks() { return quirks_; }

  const std::string& replica() const { return launch_.identity.replica(); }
  uint32_t lane() const { return launch_.identity.rank(); }
  uint64_t generation() const { return launch_.generation; }
  const Model& model() const { return model_; }
  Fate fate() const { return fate_; }
  const absl::Status& error() const { return error_; }
  // When it last contributed to a commit.
  Time contributed_at() const { return contributed_at_; }
  // When it last applied an update to whole state, as a hot spare does too.
  Time updated_at() const { return updated_at_; }
  // How often its state has been overwritten although it was whole.
  int heals() const { return heals_; }
  // How many groups of this kind it has run a collective in. A group that is kept counts once.
  int groups_used(protocol::Group group) const { return groups_used_[static_cast<int>(group)]; }
  // How often it has begun to roll, or begun again.
  int rolling_starts() const { return rolling_starts_; }

 private:
  // This rank's place in a group.
  struct GroupSlot {
    Group* group = nullptr;
    uint32_t member = 0;
    const absl::Status* cancelled = nullptr;
    bool used = false;  // It has run a collective.
  };

  Task Train();
  Task StartRound();
  void EnterEpoch(bool damaged);
  void MakeGroups();
  void Serve();
  Task Heal();
  Task FetchChunks();
  Task FetchFrom(uint32_t donor, std::shared_ptr<Call> call);
  bool rolled_up_to(const v1::Plan& plan) const;
  void StartRolling(bool damaged);
  void Roll();
  Task Compute();
  Task MeetSiblings();
  bool MayBeOutOfStep() const;
  Task Reduce();
  void Hash();
  Task Decide();
  void Apply();
  Task AfterCommit();

  Task Sleep(Duration length);
  Task Transfer(Duration length, void (protocol::Rank::*set_bytes)(uint64_t), Call& call);
  Task Hang();
  bool Has(Flaw flaw) const { return launch_.flaw == flaw && lane() == 0; }
  uint64_t until() const {
    return launch_.flaw == Flaw::kShortLoop ? first_step_ + 1 : spec_.steps;
  }
  Task Collective(protocol::Group group, std::shared_ptr<Call> call);
  Task Await(GroupSlot slot, std::shared_ptr<Call> call);
  std::shared_ptr<Call> NewCall(const char* what);
  DataPlane::Key KeyOf(DataPlane::Use use, uint64_t place) const;
  Offer& OfferOf(uint32_t member);
  GroupSlot Join(DataPlane::Use use, uint64_t place, size_t size, uint32_t member);
  void LeaveGroups(const absl::Status* cancelled_by);
  Attempt attempt() const { return {*this, rank_.quorum(), lane(), round_}; }
  void Fail(const absl::Status& error);
  void Exit(Fate fate, bool silently = false);

  void OnSent(const v1::Report& report, uint64_t term) override;
  void OnCancelLane(const absl::Status& why) override;
  void OnCancelReplica(const absl::Status& why) override;
  void OnLinkTest(const v1::LinkTest& test) override;
  void OnNews() override;

  DataPlane& data_;
  StepChecker& checker_;
  Launch launch_;
  const JobSpec& spec_;
  Quirks quirks_;
  Model model_;
  uint64_t first_step_ = 0;
  Fate fate_ = Fate::kRunning;
  absl::Status error_;
  Time contributed_at_ = Time::min();
  Time updated_at_ = Time::min();
  uint64_t highest_term_ = 0;

  uint64_t round_ = 0;
  bool skipped_ = false;
  bool committed_ = false;
  std::optional<Gradient> reduced_;
  uint64_t bytes_ = 0;
  int heals_ = 0;

  // While the model is partial: the lineage whose every update it has had since it began to roll,
  // or 0, and the rounds of fetching that it still needs.
  uint64_t rolled_in_ = 0;
  int rounds_to_roll_ = 0;
  int rolling_starts_ = 0;

  absl::Status lane_cancelled_;
  absl::Status replica_cancelled_;
  std::vector<GroupSlot> slots_;  // The first are by protocol::Group, and the rest for heals.
  std::shared_ptr<Call> fetch_;   // Of its latest heal, with the state that it may pass on.
  std::array<int, protocol::kGroupCount> groups_used_{};
  Offer* offer_ = nullptr;  // Its own, once it has served chunks in this epoch.
  Group* own_group_ = nullptr;
  bool among_strangers_ = false;  // A quorum has given it siblings from another launch.

  Signal news_;
  Task training_;
};

}  // namespace lightship::sim
