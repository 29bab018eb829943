#include "tests/support/training_loop.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <limits>
#include <span>
#include <thread>
#include <utility>

#include "lib/base/status_macros.h"
#include "tests/support/lines.h"
#include "tests/support/model.h"
#include "tests/support/script.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

using Kind = Event::Kind;

constexpr std::array kOutcomeNames = {"finished", "finished_elsewhere", "drained"};

class Loop {
 public:
  Loop(Manager& manager, Script script, LineReader commands,
       std::function<void(const Event&)> report)
      : manager_(manager),
        script_(std::move(script)),
        commands_(std::move(commands)),
        report_(std::move(report)),
        model_{script_.shard_size, manager.ranks_per_replica()},
        counters_(script_.counters) {
    const std::vector<double> all = model_.InitialWeights(script_.seed);
    const std::span<const double> shard = model_.Shard(all, manager.rank());
    shard_.assign(shard.begin(), shard.end());
  }

  int Run() {
    const absl::StatusOr<Outcome> outcome = TrainToTheEnd();
    manager_.Close();
    if (!outcome.ok()) {
      Report(Kind::kFailed, outcome.status().ToString());
      return kExitFailed;
    }
    Report(Kind::kLeft, kOutcomeNames.at(static_cast<size_t>(*outcome)));
    return *outcome == Outcome::kDrained ? kExitDrained : 0;
  }

 private:
  absl::StatusOr<Outcome> TrainToTheEnd() {
    const size_t half = counters_.size() / 2;
    manager_.RegisterState("early counters", Tensor(std::span(counters_).first(half)));
    manager_.RegisterState("weights", Tensor(shard_));
    manager_.RegisterState("late counters", Tensor(std::span(counters_).subspan(half)));
    if (std::filesystem::exists(script_.checkpoint)) RETURN_IF_ERROR(Load());
    NoteState();
    Report(Kind::kConnected);
    while (true) {
      Reach(Point::kBeforeStart);
      ASSIGN_OR_RETURN(const bool more, manager_.StartStep(script_.steps));
      NoteState();
      if (!more) return manager_.outcome().value();
      RETURN_IF_ERROR(Step());
    }
  }

  absl::Status Step() {
    Report(Kind::kBegan);
    Reach(Point::kStarted);
    // The last element counts the requests to finish, so that all ranks stop after the same step.
    std::vector<double> gradient = ReplicaGradient();
    gradient.push_back(finish_ ? 1 : 0);
    manager_.replica_group().Allreduce(Tensor(&gradient.back(), 1)).Wait().IgnoreError();
    if (!state_.contributing) std::ranges::fill(gradient, std::numeric_limits<double>::quiet_NaN());

    const Work work = manager_.Allreduce(Tensor(gradient), ReduceOp::kAverage);
    Reach(Point::kInAllreduce);
    const absl::Status reduced = work.Wait();
    Report(Kind::kReduced, reduced.ok() ? "" : reduced.ToString());
    Reach(Point::kBeforeVote);

    const absl::StatusOr<bool> commit = manager_.ShouldCommit();
    if (absl::IsUnknown(commit.status())) return absl::OkStatus();
    RETURN_IF_ERROR(commit.status());
    if (*commit) {
      Apply(gradient);
    } else {
      Report(Kind::kAborted, manager_.last_error());
    }
    return absl::OkStatus();
  }

  // This rank's shard of the sum over the replica. A failed collective refuses the step.
  std::vector<double> ReplicaGradient() {
    std::vector<double> weights(shard_.size() * model_.ranks);
    manager_.replica_group().Allgather(Tensor(weights), Tensor(shard_)).Wait().IgnoreError();
    std::vector<double> whole(weights.size());
    for (const int64_t batch : state_.batches)
      model_.Accumulate(weights, batch, state_.rank, whole);
    std::this_thread::sleep_for(script_.step_time);
    std::vector<double> part(shard_.size());
    manager_.replica_group().ReduceScatter(Tensor(part), Tensor(whole)).Wait().IgnoreError();
    return part;
  }

  void Apply(const std::vector<double>& gradient) {
    Model::Descend(gradient, shard_);
    for (int64_t& counter : counters_) ++counter;
    if (gradient.back() > 0) script_.steps = manager_.step();
    NoteWeights();
    Report(Kind::kCommitted);
  }

  void Reach(Point point) {
    while (const auto command = commands_.Poll()) Obey(*command);
    while (!script_.cues.empty() && script_.cues.front().point == point &&
           script_.cues.front().step <= manager_.step()) {
      const Cue cue = script_.cues.front();
      script_.cues.pop_front();
      if (cue.action == Action::kSave) Save();
      Report(Kind::kCued, cue.ToCommand());
      Act(cue.action);
    }
  }

  void Act(Action action) {
    if (action == Action::kPause) Pause();
    if (action == Action::kVeto) manager_.ReportError("the script says no");
    if (action == Action::kDrain) manager_.RequestDrain();
    if (action == Action::kExtendDeadline) manager_.ExtendDeadline(absl::Hours(1));
    if (action == Action::kKill) (void)raise(SIGKILL);
    if (action == Action::kFreeze) (void)raise(SIGSTOP);
  }

  void Pause() {
    while (resumes_ == 0) Obey(commands_.Next().value_or("resume"));
    --resumes_;
  }

  void Obey(const std::string& command) {
    if (command == "resume") {
      ++resumes_;
    } else if (command == "finish") {
      finish_ = true;
    } else {
      script_.Apply(command);
    }
  }

  void Save() const {
    const std::string weights(reinterpret_cast<const char*>(shard_.data()), shard_bytes());
    WriteFile(script_.checkpoint, weights + manager_.SaveProgress());
  }

  absl::Status Load() {
    const std::string bytes = ReadFile(script_.checkpoint);
    RETURN_IF_ERROR(manager_.RestoreProgress(bytes.substr(shard_bytes())));
    std::memcpy(shard_.data(), bytes.data(), shard_bytes());
    std::ranges::fill(counters_, manager_.step());
    return absl::OkStatus();
  }

  size_t shard_bytes() const { return shard_.size() * sizeof(double); }

  void NoteState() {
    state_ = {.replica = manager_.replica(),
              .rank = manager_.rank(),
              .seed = script_.seed,
              .epoch = manager_.epoch(),
              .step = manager_.step(),
              .participants = manager_.num_participants(),
              .contributing = manager_.contributing(),
              .primary = manager_.is_primary(),
              .partial = !manager_.contributing() && !manager_.committed_step(),
              .batches = manager_.batches()};
    NoteWeights();
  }

  void NoteWeights() {
    state_.hash = HashOf(shard_);
    state_.probe = ProbeOf(shard_);
    const auto [low, high] = std::ranges::minmax(counters_);
    state_.counter = low == high ? low : -1;
  }

  void Report(Kind kind, std::string text = "") {
    state_.kind = kind;
    state_.time = Clock::now();
    state_.text = std::move(text);
    report_(state_);
  }

  Manager& manager_;
  Script script_;
  LineReader commands_;
  std::function<void(const Event&)> report_;
  Model model_;
  std::vector<double> shard_;
  std::vector<int64_t> counters_;
  Event state_;
  int resumes_ = 0;
  bool finish_ = false;
};

}  // namespace

int Train(const std::function<absl::StatusOr<std::shared_ptr<Manager>>()>& connect, int commands,
          const std::function<void(const Event&)>& report) {
  LineReader reader(commands);
  Script script;
  for (auto line = reader.Next(); line && *line != "start"; line = reader.Next()) {
    script.Apply(*line);
  }
  const absl::StatusOr<std::shared_ptr<Manager>> manager = connect();
  if (!manager.ok()) {
    report({.kind = Kind::kFailed, .seed = script.seed, .text = manager.status().ToString()});
    return kExitFailed;
  }
  return Loop(**manager, std::move(script), std::move(reader), report).Run();
}

}  // namespace lightship::test
