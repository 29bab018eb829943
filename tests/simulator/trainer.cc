#include "tests/simulator/trainer.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/messages.h"

namespace lightship::sim {
namespace {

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
    rank_.SetUntil(until() == kEndless ? std::nullopt : std::optional(until()));
    if (model_.step >= until()) break;
    co_await StartRound();
    if (alive() && !rank_.contributing() && round_ == 0) co_await Heal();
    if (alive() && !rank_.quorum().plan().heal_only()) co_await Compute();
    if (alive()) co_await Decide();
    if (!alive()) co_return;
    if (committed_ && !rank_.quorum().plan().heal_only()) co_await AfterCommit();
  }
  rank_.Finish();
  Flush();
  while (!rank_.stopped()) co_await news_;
  rank_.error().ok() ? Exit(Fate::kFinished) : Fail(rank_.error());
}

Task Trainer::StartRound() {
  rank_.Begin();
  Flush();
  absl::StatusOr<Start> start = rank_.PollBegin();
  for (; start.ok() && *start == Start::kPending; start = rank_.PollBegin()) co_await news_;
  if (!start.ok()) co_return Fail(start.status());
  if (rank_.left_unheard()) world_.Reach(Path::kLeftUnheard);
  if (*start == Start::kDrained) co_return Exit(Fate::kDrained);
  if (*start == Start::kFinished) co_return Exit(Fate::kFinished);
  if (*start == Start::kFinishedElsewhere) co_return Exit(Fate::kFinishedElsewhere);

  if (committed_ && *start == Start::kSameEpoch) checker_.OnWentOn(attempt(), true);
  committed_ = false;
  ++round_;
  if (*start == Start::kNewEpoch) EnterEpoch();
  Flush();
  reduced_.reset();
  checker_.OnRound(attempt(), rank_.batches());
  checker_.OnState(*this, lane(), rank_.position(), model_);
}

void Trainer::EnterEpoch() {
  const v1::Quorum& quorum = rank_.quorum();
  const uint32_t index = quorum.member().index();
  const uint32_t lanes = quorum.member().ranks_size();
  world_.Trace(name(), " enters epoch ", quorum.plan().epoch());
  if (quorum.secret().empty()) world_.Reach(Path::kEpochRunLate);
  round_ = 0;
  LeaveGroups(&lane_cancelled_);
  LeaveGroups(&replica_cancelled_);
  lane_cancelled_ = replica_cancelled_ = absl::OkStatus();
  slots_ = {Join(Use::kLane, lane(), quorum.plan().members(), index),
            Join(Use::kReplica, index, lanes, lane()),
            Join(Use::kGradients, lane(), quorum.plan().members(), index)};
  for (const v1::Peer& joiner : quorum.joiners()) {
    const GroupSlot& slot =
        slots_.emplace_back(Join(Use::kHeal, joiner.index() * lanes + lane(), 2, 0));
    const auto offer = NewCall("a heal");
    offer->model = model_;
    slot.group->Issue(slot.member, offer);
  }
  for (const v1::Endpoint& sibling : quorum.member().ranks()) {
    among_strangers_ |= launch_.find(sibling.incarnation()).generation() != generation();
  }
}

Task Trainer::Heal() {
  const v1::Member& member = rank_.quorum().member();
  world_.on_moment(Moment::kHeal, *this);
  slots_.push_back(Join(Use::kHeal, member.index() * member.ranks_size() + lane(), 2, 1));
  const auto fetch = NewCall("a heal");
  co_await Await(slots_.back(), fetch);
  co_await Transfer(spec_.heal, &protocol::Rank::SetHealBytes, *fetch);
  if (Has(Flaw::kDiesInHeals)) co_return Kill(/*silently=*/world_.random.Percent(30));
  if (fetch->result->ok()) {
    if (!rank_.position().damaged()) ++heals_;
    model_ = *fetch->model;
    rank_.Healed();
    checker_.OnHealed(attempt());
    checker_.OnState(*this, lane(), rank_.position(), model_);
  } else {
    rank_.Refuse(v1::Cause::KIND_LINK, "the heal failed", rank_.quorum().donor().replica());
  }
  Flush();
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

Task Trainer::Decide() {
  const bool step = !rank_.quorum().plan().heal_only();
  if (rank_.audit_due()) {
    std::vector<v1::StateHash> hashes(1);
    hashes[0].set_name("weights");
    hashes[0].set_hash(model_.chain ^ model_.flips);
    rank_.SetStateHashes(std::move(hashes));
  }
  checker_.OnVoting(attempt(), model_);
  world_.on_moment(Moment::kVote, *this);
  rank_.Vote({});
  Flush();
  if (quirks_.doze > 0s) co_await Sleep(std::exchange(quirks_.doze, 0s));
  std::optional<absl::StatusOr<bool>> verdict = rank_.PollVerdict();
  for (; !verdict; verdict = rank_.PollVerdict()) co_await news_;
  if (!verdict->ok()) co_return Fail(verdict->status());
  committed_ = **verdict;
  world_.Trace(name(), committed_ ? " commits" : " is refused", " in epoch ",
               rank_.quorum().plan().epoch(), " round ", round_);
  // The verdict on a heal reaches no trainer, so a rank that cannot learn it goes on without error.
  const bool unknown_heal = !step && unknown_epoch() == rank_.quorum().plan().epoch();
  checker_.OnVerdict(attempt(), committed_, forgotten() || rank_.left_unheard() || unknown_heal);
  if (committed_ && step) Apply();
}

void Trainer::Apply() {
  if (!reduced_) {
    checker_.OnNothingToApply(attempt(), skipped_);
    return Kill();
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
  if (rank_.contributing()) contributed_at_ = world_.now();
  if (Has(Flaw::kBadMemory)) FlipBit();
}

Task Trainer::AfterCommit() {
  if (spec_.sharding == JobSpec::Sharding::kManaged) {
    co_await Collective(protocol::Group::kReplica, NewCall("allgather of updates"));
  }
  if (spec_.logs_between_steps) {
    co_await Collective(protocol::Group::kLane, NewCall("allreduce of the loss"));
  }
  if (rank_.quorum().member().index() == 0 && model_.step % spec_.checkpoint_every == 0 &&
      model_.step < spec_.steps && !rank_.position().damaged()) {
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
  co_await Sleep(std::exchange(quirks_.hang, 0s));
  rank_.SetExcused(false);
}

Task Trainer::Collective(protocol::Group group, std::shared_ptr<Call> call) {
  const uint32_t number = rank_.Issue(group, call->description);
  absl::StrAppend(&call->description, " (", round_, ".", number, ")");
  co_await Await(slots_[static_cast<int>(group)], call);
  co_await Transfer(call->transfer, &protocol::Rank::SetCollectiveBytes, *call);
  const bool spoils =
      group != protocol::Group::kGradients || absl::IsFailedPrecondition(*call->result);
  if (!call->result->ok() && spoils && rank_.phase() == protocol::Rank::Phase::kInRound) {
    checker_.OnSpoiled(attempt());
  }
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

Trainer::GroupSlot Trainer::Join(Use use, uint64_t place, size_t size, uint32_t member) {
  const v1::Quorum& quorum = rank_.quorum();
  // An epoch that is run late has no secret, and reaches nobody.
  const std::string& secret = quorum.secret().empty() ? name() : quorum.secret();
  return {&data_.Find({use, quorum.plan().epoch(), place, secret}, size), member,
          use == Use::kReplica ? &replica_cancelled_ : &lane_cancelled_};
}

void Trainer::LeaveGroups(const absl::Status* cancelled_by) {
  for (const GroupSlot& slot : slots_) {
    if (slot.cancelled == cancelled_by) slot.group->Leave(slot.member, replica());
  }
}

void Trainer::FlipBit() {
  model_.flips ^= uint64_t{1} << world_.random.Below(64);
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
    const Trainer& partner = launch_.find(test.partners(index).endpoint().incarnation());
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
