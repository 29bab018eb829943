#include "tests/simulator/trainer.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/messages.h"

namespace lightship::sim {
namespace {

using protocol::Part;
using Start = protocol::Rank::Start;
using Use = DataPlane::Use;

// A transfer shows progress at least this often.
constexpr Duration kChunkTime = 500ms;
// How long the framework's own collective waits for a sibling.
constexpr Duration kFrameworkTimeout = 3s;

bool Spend(int& count) { return count > 0 && count-- > 0; }

}  // namespace

Trainer::Trainer(World& world, Network& network, DataPlane& data, StepChecker& checker,
                 Launch launch)
    : RankHost(world, network, launch.identity, launch.spec.lighthouse_timeout, launch.placement),
      data_(data),
      checker_(checker),
      launch_(std::move(launch)),
      spec_(launch_.spec),
      model_{.chain = world.random.Next()},
      training_(Train()) {
  if (launch_.checkpoint) {
    model_ = launch_.checkpoint->model;
    first_step_ = model_.step;
    rank_.Restore(launch_.checkpoint->progress);
  }
  if (launch_.joining.last_heal_blocks) rank_.BlockForLastHeal();
  if (spec_.sharding == JobSpec::Sharding::kOwn) {
    own_group_ = &data_.Find({.use = Use::kOwn, .place = generation()},
                             launch_.identity.settings().ranks_per_replica());
  }
  world_.Trace(name(), " starts at step ", model_.step);
  world_.After(world_.Latency(), this, [this] {
    Connect();
    Tick();
    training_.Start();
  });
}

Task Trainer::Train() {
  if (quirks_.setup > 0s) co_await Sleep(quirks_.setup);
  for (;;) {
    const bool announced = spec_.announces_end && until() != kEndless;
    rank_.SetUntil(announced ? std::optional(until()) : std::nullopt);
    if (model_.step >= until() && !(announced && model_.partial)) break;
    co_await StartRound();
    if (alive() && rank_.must_serve()) Serve();
    if (alive() && rank_.part() == Part::kHealer && round_ == 0) co_await Heal();
    if (alive() && !rank_.quorum().plan().heal_only()) co_await Compute();
    if (alive()) co_await Decide();
    if (!alive()) co_return;
    if (committed_ && !rank_.quorum().plan().heal_only()) co_await AfterCommit();
  }
  if (model_.partial) world_.Reach(Path::kRollingFinishesEarly);
  rank_.Finish();
  Flush();
  while (!rank_.stopped()) co_await news_;
  if (!rank_.error().ok()) co_return Fail(rank_.error());
  Exit(model_.partial ? Fate::kFinishedElsewhere : Fate::kFinished);
}

Task Trainer::StartRound() {
  const bool damaged = rank_.position().damaged();
  rank_.Begin();
  Flush();
  absl::StatusOr<Start> start = rank_.PollBegin();
  for (; start.ok() && *start == Start::kPending; start = rank_.PollBegin()) co_await news_;
  if (!start.ok()) co_return Fail(start.status());
  if (rank_.left_unheard()) world_.Reach(Path::kLeftUnheard);
  if (*start == Start::kDrained) co_return Exit(Fate::kDrained);
  if (*start == Start::kFinished) {
    checker_.OnUsedAsWhole(*this, model_, "is told that it has finished");
    co_return Exit(Fate::kFinished);
  }
  if (*start == Start::kFinishedElsewhere) co_return Exit(Fate::kFinishedElsewhere);

  if (committed_ && *start == Start::kSameEpoch) checker_.OnWentOn(attempt(), true);
  committed_ = false;
  ++round_;
  if (*start == Start::kNewEpoch) EnterEpoch(damaged);
  Flush();
  reduced_.reset();
  const v1::Plan& plan = rank_.quorum().plan();
  if (rank_.part() <= Part::kSpare && round_ == 0 &&
      (damaged || rank_.position().lineage() != plan.lineage() || model_.step != plan.step())) {
    checker_.OnNamedWithoutState(attempt(), rank_.round_is_lost());
  }
  checker_.OnRound(attempt(), rank_.batches());
  checker_.OnState(*this, lane(), rank_.position(), model_);
}

void Trainer::EnterEpoch(bool damaged) {
  const v1::Quorum& quorum = rank_.quorum();
  world_.Trace(name(), " enters epoch ", quorum.plan().epoch());
  if (quorum.secret().empty()) world_.Reach(Path::kEpochRunLate);
  round_ = 0;
  MakeGroups();
  if ((quorum.plan().chunks() || quorum.plan().stripes()) && !launch_.joining.chunks) {
    world_.Violate(kWellFormed, name() + " is asked to use chunks or stripes, which it lacks");
  }
  if (rank_.part() == Part::kRolling && !quorum.secret().empty()) StartRolling(damaged);
  const auto is_rank = [&](const v1::Peer& peer, const std::string& replica, uint32_t rank) {
    if (quorum.secret().empty() ||
        peer.address().starts_with(absl::StrCat(replica, "/", rank, "#"))) {
      return;
    }
    world_.Violate(kWellFormed, name() + " is given the wrong address " + peer.address());
  };
  for (const v1::Peer& peer : quorum.lane()) is_rank(peer, peer.replica(), lane());
  for (const v1::Peer& sibling : quorum.siblings()) {
    is_rank(sibling, quorum.member().replica(), sibling.index());
    const Trainer* other = launch_.find(sibling.address());
    among_strangers_ |= other != nullptr && other->generation() != generation();
  }
}

// Leaves the groups of the epoch before, but for those that are kept, and joins the new ones.
void Trainer::MakeGroups() {
  const v1::Quorum& quorum = rank_.quorum();
  const uint32_t index = quorum.member().index();
  const bool keeps_lanes = quorum.plan().keeps_lane_groups();
  const bool keeps_replica = quorum.member().keeps_replica_group();
  if ((keeps_lanes || keeps_replica) && !launch_.joining.chunks) {
    world_.Violate(kWellFormed, name() + " is asked to keep a group, which it cannot");
  }
  std::vector<GroupSlot> slots = {Join(Use::kLane, lane(), quorum.plan().members(), index),
                                  Join(Use::kReplica, index, quorum.ranks(), lane()),
                                  Join(Use::kGradients, lane(), quorum.plan().members(), index)};
  for (size_t i = 0; i < slots_.size(); ++i) {
    const bool inside = slots_[i].cancelled == &replica_cancelled_;
    if (slots_[i].used && (inside ? keeps_replica : keeps_lanes)) {
      world_.Reach(inside ? Path::kReplicaGroupKept : Path::kLaneGroupKept);
      slots[i] = slots_[i];
    } else {
      slots_[i].group->Leave(slots_[i].member, replica());
    }
  }
  slots_ = std::move(slots);
  if (offer_ != nullptr) std::exchange(offer_, nullptr)->Close(replica());
  lane_cancelled_ = replica_cancelled_ = absl::OkStatus();
}

void Trainer::Serve() {
  const v1::Quorum& quorum = rank_.quorum();
  checker_.OnUsedAsWhole(*this, model_, "serves its state");
  if (world_.random.Percent(30)) world_.on_moment(Moment::kHeal, *this);
  if (quorum.plan().chunks()) {
    offer_ = &OfferOf(quorum.member().index());
    return offer_->Make(*this, round_, model_);
  }
  for (const v1::Peer& joiner : quorum.joiners()) {
    const GroupSlot& slot =
        slots_.emplace_back(Join(Use::kHeal, joiner.index() * quorum.ranks() + lane(), 2, 0));
    const auto offer = NewCall("a heal");
    offer->model = model_;
    slot.group->Issue(slot.member, offer);
  }
}

Task Trainer::Heal() {
  const v1::Quorum& quorum = rank_.quorum();
  const v1::Member& member = quorum.member();
  world_.on_moment(Moment::kHeal, *this);
  fetch_ = NewCall("a heal");
  if (quorum.plan().chunks()) {
    co_await FetchChunks();
  } else {
    slots_.push_back(Join(Use::kHeal, member.index() * rank_.quorum().ranks() + lane(), 2, 1));
    co_await Await(slots_.back(), fetch_);
  }
  // What has rolled along need not travel again.
  const bool current = rolled_up_to(quorum.plan()) && rounds_to_roll_ == 0;
  co_await Transfer(current ? 1ms : spec_.heal, &protocol::Rank::SetHealBytes, *fetch_);
  if (Has(Flaw::kDiesInHeals)) co_return Kill(/*silently=*/world_.random.Percent(30));
  if (fetch_->result->ok()) {
    if (model_.partial) world_.Reach(current ? Path::kRolledIn : Path::kRollingCutShort);
    if (current && launch_.joining.last_heal_blocks) {
      world_.Reach(Path::kLastHealBlocks);
      if (!quorum.plan().heal_only()) world_.Violate(kWellFormed, name() + " asked to block");
    }
    if (!rank_.position().damaged()) ++heals_;
    model_ = *fetch_->model;
    rank_.Healed();
    checker_.OnHealed(attempt());
    checker_.OnState(*this, lane(), rank_.position(), model_);
  } else {
    rank_.Refuse(v1::Cause::KIND_LINK, "the heal failed", quorum.donor().replica());
  }
  Flush();
}

// A joiner passes the state on as it arrives, and so before its own transfer is over.
Task Trainer::FetchChunks() {
  const v1::Quorum& quorum = rank_.quorum();
  co_await FetchFrom(quorum.donor().index(), fetch_);
  if (fetch_->result->ok() && !quorum.more_donors().empty()) {
    world_.Reach(Path::kSeveralDonors);
    const auto more = NewCall("a heal");
    co_await FetchFrom(quorum.more_donors(world_.random.Below(quorum.more_donors_size())).index(),
                       more);
    fetch_->result = more->result;
  }
  if (!fetch_->result->ok() || quorum.passes_on() == 0) co_return;
  world_.Reach(Path::kPassedOn);
  offer_ = &OfferOf(quorum.member().index());
  offer_->Make(*this, round_, *fetch_->model);
}

Task Trainer::FetchFrom(uint32_t donor, std::shared_ptr<Call> call) {
  if (lane_cancelled_.ok()) OfferOf(donor).Fetch(call);
  while (!call->result && lane_cancelled_.ok()) co_await news_;
  if (!call->result) call->result = lane_cancelled_;
}

bool Trainer::rolled_up_to(const v1::Plan& plan) const {
  return model_.partial && rolled_in_ == plan.lineage() && model_.step == plan.step();
}

// `damaged` says whether the state was so before this epoch.
void Trainer::StartRolling(bool damaged) {
  const v1::Plan& plan = rank_.quorum().plan();
  const bool goes_on = rolled_up_to(plan);
  if (rank_.starts_rolling() == goes_on) {
    world_.Violate(kNoMissedUpdate, name() + " is wrong about whether it has missed an update");
  }
  if (goes_on) return;
  if (model_.partial) world_.Reach(Path::kRollingStartsOver);
  if (!model_.partial && !damaged) ++heals_;
  checker_.OnRolling(attempt());
  ++rolling_starts_;
  model_ = {.step = plan.step(), .chain = world_.random.Next(), .partial = true};
  rolled_in_ = plan.lineage();
  rounds_to_roll_ = launch_.joining.rolling_rounds + (lane() > 0 ? world_.random.Below(3) : 0);
}

// A round counts if its donor, or any other that it may use, could be reached in it.
void Trainer::Roll() {
  const v1::Quorum& quorum = rank_.quorum();
  world_.on_moment(Moment::kHeal, *this);
  if (Has(Flaw::kDiesInHeals) && world_.random.Percent(50)) {
    return Kill(/*silently=*/world_.random.Percent(30));
  }
  const int pick = world_.random.Below(quorum.more_donors_size() + 1);
  const v1::Peer& donor = pick == 0 ? quorum.donor() : quorum.more_donors(pick - 1);
  const Model* offered = OfferOf(donor.index()).Peek(*this, round_);
  if (offered == nullptr) return;
  rank_.SetHealBytes(++bytes_);
  if (rounds_to_roll_ > 0 && --rounds_to_roll_ == 0) rank_.CaughtUp();
}

Task Trainer::Compute() {
  if (spec_.sharding == JobSpec::Sharding::kOwn) co_await MeetSiblings();
  if (!alive()) co_return;
  if (spec_.sharding == JobSpec::Sharding::kManaged) {
    co_await Collective(protocol::Group::kReplica, NewCall("allgather"));
  }
  if (Has(Flaw::kHangs)) quirks_.hang = 3ms * spec_.settings.straggler_timeout_ms();
  if (Has(Flaw::kFreezesInSteps) && world_.random.Percent(50)) world_.Freeze(*this, 10s);
  if (Has(Flaw::kDiesInSteps) && world_.random.Percent(30)) {
    co_return Kill(/*silently=*/world_.random.Percent(30));
  }
  if (!quirks_.hang_between_steps) co_await Hang();
  // Gradients that were kept take no time.
  const bool kept = round_ == 0 && rank_.quorum().member().kept();
  if (quirks_.batch_time && !kept) {
    const Duration time = quirks_.batch_time() * std::ssize(rank_.batches());
    rank_.SetComputeTime(time);
    co_await Sleep(time);
  } else if (!kept) {
    co_await Sleep(world_.random.Between(spec_.compute / (spec_.steady ? 1 : 2), spec_.compute));
  }
  if (Spend(quirks_.vetoes) || Has(Flaw::kVetoes)) {
    rank_.Refuse(v1::Cause::KIND_VETO, "the loss is not finite");
    checker_.OnSpoiled(attempt());
    Flush();
  }
  // The primary never skips: if all did, they would agree, and there would be no update to apply.
  skipped_ = rank_.quorum().member().index() > 0 && Spend(quirks_.skipped_collectives);
  if (skipped_) co_return checker_.OnOddCollective();
  co_await Reduce();
  if (rank_.part() == Part::kRolling && !rank_.quorum().secret().empty()) Roll();
}

// Nothing can cancel this, so siblings must agree on which attempts they run.
Task Trainer::MeetSiblings() {
  const auto call = NewCall("");
  call->description = absl::StrCat("epoch ", rank_.quorum().plan().epoch(), " round ", round_);
  own_group_->Issue(lane(), call);
  while (!call->result) {
    const Time deadline = world_.now() + kFrameworkTimeout;
    world_.At(deadline, this, [this] { news_.Notify(); });
    while (!call->result && world_.now() < deadline) co_await news_;
    if (!call->result && MayBeOutOfStep()) call->result = absl::DeadlineExceededError("timed out");
  }
  if (absl::IsFailedPrecondition(*call->result) && !MayBeOutOfStep()) {
    world_.Violate(kSiblingsInStep, std::string(call->result->message()));
  }
  if (!call->result->ok()) Exit(Fate::kLostSibling);
}

bool Trainer::MayBeOutOfStep() const {
  return among_strangers_ || rank_.stopped() || checker_.wiped();
}

Task Trainer::Reduce() {
  const bool odd = Spend(quirks_.other_shapes) || Has(Flaw::kOtherCollectives);
  if (odd) checker_.OnOddCollective();
  const auto call = NewCall(odd ? "allreduce of 9" : "allreduce of 8");
  call->break_link = Spend(quirks_.broken_links) || Has(Flaw::kBreaksLinks);
  call->transfer = spec_.reduction;
  call->gradient.batches = rank_.batches();
  for (const uint64_t batch : call->gradient.batches)
    call->gradient.sum += Mix(model_.chain, batch);
  co_await Collective(spec_.gradient_group ? protocol::Group::kGradients : protocol::Group::kLane,
                      call);
  if (call->result->ok()) reduced_ = std::move(call->gradient);
}

void Trainer::Hash() {
  const protocol::StateHashes::Method method = rank_.audit_method();
  const bool torn =
      method.beside_compute && spec_.changes_state_in_steps && world_.random.Percent(50);
  const uint64_t hash = Mix(model_.chain ^ model_.visible_flips(method.sample), method.sample);
  std::vector<v1::StateHash> hashes(1);
  hashes[0].set_name("weights");
  hashes[0].set_hash(torn ? world_.random.Next() : hash);
  rank_.SetStateHashes(std::move(hashes), method);
}

Task Trainer::Decide() {
  const bool step = !rank_.quorum().plan().heal_only();
  if (rank_.audit_due()) Hash();
  checker_.OnVoting(attempt(), model_, rank_.audit_due(), rank_.audit_method().sample);
  if (step && Spend(quirks_.audit_requests)) rank_.RequestAudit();
  world_.on_moment(Moment::kVote, *this);
  std::vector<v1::Metric> metrics(1);
  metrics[0].set_name("voters");
  metrics[0].set_op(v1::Metric::OP_SUM);
  metrics[0].set_value(1);
  rank_.Vote(std::move(metrics));
  Flush();
  if (quirks_.doze > 0s) co_await Sleep(std::exchange(quirks_.doze, 0s));
  std::optional<absl::StatusOr<bool>> verdict = rank_.PollVerdict();
  for (; !verdict; verdict = rank_.PollVerdict()) co_await news_;
  if (offer_ != nullptr) offer_->Withdraw();
  if (!verdict->ok()) co_return Fail(verdict->status());
  committed_ = **verdict;
  world_.Trace(name(), committed_ ? " commits" : " is refused", " in epoch ",
               rank_.quorum().plan().epoch(), " round ", round_);
  // The verdict on a heal reaches no trainer, so a rank that cannot learn it goes on without error.
  const bool unknown_heal = !step && unknown_epoch() == rank_.quorum().plan().epoch();
  checker_.OnVerdict(attempt(), committed_, forgotten() || rank_.left_unheard() || unknown_heal);
  if (!committed_ || !step) co_return;
  checker_.OnMetrics(attempt(), rank_.metrics());
  Apply();
}

void Trainer::Apply() {
  if (!reduced_) {
    checker_.OnNothingToApply(attempt(), skipped_);
    return Kill();
  }
  if (model_.partial) {
    ++model_.step;
    return checker_.OnState(*this, lane(), rank_.position(), model_);
  }
  checker_.OnUpdate(attempt(), model_, reduced_->batches);
  ++model_.step;
  model_.chain = Mix(model_.chain, reduced_->sum);
  for (const uint64_t batch : reduced_->batches) {
    if (batch >= model_.used.size()) model_.used.resize(batch + 1);
    model_.used[batch] = true;
  }
  checker_.OnState(*this, lane(), rank_.position(), model_);
  checker_.OnLedger(*this, rank_.Save().ledger(), model_);
  updated_at_ = world_.now();
  if (rank_.contributing()) contributed_at_ = world_.now();
  if (Has(Flaw::kBadMemory)) FlipBit();
}

Task Trainer::AfterCommit() {
  if (spec_.sharding == JobSpec::Sharding::kManaged) {
    const auto call = NewCall("allgather of updates");
    call->break_link = Spend(quirks_.broken_updates);
    co_await Collective(protocol::Group::kReplica, call);
  }
  if (spec_.logs_between_steps) {
    co_await Collective(protocol::Group::kLane, NewCall("allreduce of the loss"));
  }
  if (rank_.quorum().member().index() == 0 && model_.step % spec_.checkpoint_every == 0 &&
      model_.step < spec_.steps && !rank_.position().damaged()) {
    checker_.OnUsedAsWhole(*this, model_, "writes a checkpoint");
    launch_.on_checkpoint(*this);
  }
  if (quirks_.hang_between_steps) co_await Hang();
  if (world_.random.Percent(30)) co_await Sleep(world_.Latency());
}

Task Trainer::Sleep(Duration length) {
  const Time end = world_.now() + length;
  world_.At(end, this, [this] { news_.Notify(); });
  while (world_.now() < end) co_await news_;
}

// Moves the bytes of a call that has found its peers. A cancellation of the lane fails it.
Task Trainer::Transfer(Duration length, void (protocol::Rank::*set_bytes)(uint64_t), Call& call) {
  for (; length > 0s && call.result->ok(); length -= kChunkTime) {
    co_await Sleep(std::min(length, kChunkTime));
    (rank_.*set_bytes)(++bytes_);
    call.result = lane_cancelled_;
  }
}

Task Trainer::Hang() {
  if (quirks_.hang == 0s) co_return;
  world_.Trace(name(), " hangs");
  rank_.SetExcused(quirks_.extends_deadline);
  const Time end = world_.now() + std::exchange(quirks_.hang, 0s);
  while (quirks_.fetches_while_hanging && world_.now() + kChunkTime < end) {
    co_await Sleep(kChunkTime);
    rank_.SetHealBytes(++bytes_);
  }
  co_await Sleep(end - world_.now());
  rank_.SetExcused(false);
}

Task Trainer::Collective(protocol::Group group, std::shared_ptr<Call> call) {
  const uint32_t number = rank_.Issue(group, call->description);
  absl::StrAppend(&call->description, " (", round_, ".", number, ")");
  GroupSlot& slot = slots_[static_cast<int>(group)];
  if (!std::exchange(slot.used, true)) ++groups_used_[static_cast<int>(group)];
  co_await Await(slot, call);
  co_await Transfer(call->transfer, &protocol::Rank::SetCollectiveBytes, *call);
  const bool spoils =
      group != protocol::Group::kGradients || absl::IsFailedPrecondition(*call->result);
  if (!call->result->ok() && spoils && rank_.phase() == protocol::Rank::Phase::kInRound) {
    checker_.OnSpoiled(attempt());
  }
  // The update may be half applied.
  if (!call->result->ok() && group == protocol::Group::kReplica && committed_) rolled_in_ = 0;
  rank_.Complete(group, *call->result, call->suspect);
  // A group that has failed stays broken until the next epoch.
  if (!call->result->ok()) {
    group == protocol::Group::kReplica ? OnCancelReplica(*call->result)
                                       : OnCancelLane(*call->result);
  }
  Flush();
}

Task Trainer::Await(GroupSlot slot, std::shared_ptr<Call> call) {
  if (slot.cancelled->ok()) slot.group->Issue(slot.member, call);
  while (!call->result && slot.cancelled->ok()) co_await news_;
  if (!call->result) call->result = *slot.cancelled;
}

std::shared_ptr<Call> Trainer::NewCall(const char* what) {
  return std::make_shared<Call>(Call{
      .caller = this, .replica = replica(), .description = what, .on_done = [this] { OnNews(); }});
}

DataPlane::Key Trainer::KeyOf(Use use, uint64_t place) const {
  const v1::Quorum& quorum = rank_.quorum();
  // An epoch that is run late has no secret, and reaches nobody.
  return {use, quorum.plan().epoch(), place, quorum.secret().empty() ? name() : quorum.secret()};
}

Offer& Trainer::OfferOf(uint32_t member) {
  return data_.FindOffer(KeyOf(Use::kHeal, member * spec_.settings.ranks_per_replica() + lane()));
}

Trainer::GroupSlot Trainer::Join(Use use, uint64_t place, size_t size, uint32_t member) {
  return {&data_.Find(KeyOf(use, place), size), member,
          use == Use::kReplica ? &replica_cancelled_ : &lane_cancelled_};
}

void Trainer::LeaveGroups(const absl::Status* cancelled_by) {
  for (const GroupSlot& slot : slots_) {
    if (slot.cancelled == cancelled_by) slot.group->Leave(slot.member, replica());
  }
  if (offer_ != nullptr && cancelled_by == &lane_cancelled_) offer_->Close(replica());
}

void Trainer::FlipBit(bool frozen) {
  (frozen ? model_.frozen_flips : model_.flips) ^=
      uint64_t{1} << world_.random.Below(frozen ? Model::kFrozenParts : 64);
  checker_.OnBitFlipped();
}

void Trainer::Fail(const absl::Status& error) {
  error_ = error;
  Exit(Fate::kError);
}

void Trainer::Exit(Fate fate, bool silently) {
  if (!alive()) return;
  fate_ = fate;
  world_.Trace(name(), " exits with fate ", static_cast<int>(fate), " ", error_.message());
  Disconnect(silently);
  if (!silently) {
    LeaveGroups(&lane_cancelled_);
    LeaveGroups(&replica_cancelled_);
  }
  if (own_group_ != nullptr) own_group_->Leave(lane(), replica());
  launch_.on_exit(*this);
}

void Trainer::OnSent(const v1::Report& report, uint64_t term) {
  if (term < highest_term_) {
    world_.Violate(kTermsGrow,
                   absl::StrCat(name(), " reports to term ", term, " after term ", highest_term_));
  }
  highest_term_ = std::max(highest_term_, term);
  if (report.has_vote())
    checker_.OnVote({*this, rank_.quorum(), lane(), report.round()}, report.vote().yes());
  if (report.caught_up() && rounds_to_roll_ > 0) {
    world_.Violate(kJoinStallsNobody, name() + " says too early that it has caught up");
  }
  if (report.has_join() && committed_) checker_.OnWentOn(attempt(), false);
}

void Trainer::OnCancelLane(const absl::Status& why) {
  lane_cancelled_.Update(why);
  LeaveGroups(&lane_cancelled_);
}

void Trainer::OnCancelReplica(const absl::Status& why) {
  replica_cancelled_.Update(why);
  LeaveGroups(&replica_cancelled_);
}

// A partner's answer takes small packets one way and large ones back.
void Trainer::OnLinkTest(const v1::LinkTest& test) {
  const Time deadline = world_.now() + protocol::ConnectTimeout(spec_.settings);
  Time done = world_.now();
  v1::LinkResult result;
  result.set_test(test.id());
  for (int index = 0; index < test.partners_size(); ++index) {
    const Trainer& partner = *launch_.find(test.partners(index).endpoint().address());
    const Machines there = partner.machine() & ~machine();
    const Time answered = !partner.alive() || partner.frozen()
                              ? kNever
                              : std::max(world_.OpenAt(machine(), there, Traffic::kSmallData),
                                         world_.OpenAt(there, machine(), Traffic::kLargeData));
    done = std::max(done, std::min(answered, deadline));
    if (answered <= deadline) continue;
    result.add_failed(index);
    result.set_error("the link carries no data");
    world_.Reach(Path::kLinkTestFailed);
  }
  world_.At(done + world_.Latency(), this, [this, result] {
    rank_.OnLinksTested(result);
    Flush();
  });
}

// The training thread does not always get to run at once.
void Trainer::OnNews() {
  if (!world_.random.Percent(world_.weather.slow_messages)) return news_.Notify();
  world_.After(world_.Latency(), this, [this] { news_.Notify(); });
}

}  // namespace lightship::sim
