#include "tests/gradients/journal.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <sstream>
#include <utility>

namespace lightship::test {
namespace {

using Kind = Note::Kind;

std::map<int64_t, std::vector<const Note*>> CommitsByStep(const std::vector<Note>& notes) {
  std::map<int64_t, std::vector<const Note*>> commits;
  for (const Note& note : notes) {
    if (note.kind == Kind::kCommitted) commits[note.step].push_back(&note);
  }
  return commits;
}

}  // namespace

std::string Note::ToLine() const {
  std::ostringstream line;
  line.precision(std::numeric_limits<double>::max_digits10);
  line << "note " << static_cast<int>(kind) << ' ' << replica << ' ' << rank << ' ' << step << ' '
       << batches.size() << ' ' << shard.size();
  for (const int64_t batch : batches) line << ' ' << batch;
  for (const double weight : shard) line << ' ' << weight;
  return line.str();
}

std::optional<Note> Note::Parse(const std::string& line) {
  std::istringstream words(line);
  std::string first;
  Note note;
  int kind = 0;
  size_t batches = 0;
  size_t weights = 0;
  words >> first >> kind >> note.replica >> note.rank >> note.step >> batches >> weights;
  if (!words || first != "note") return std::nullopt;
  note.kind = static_cast<Kind>(kind);
  note.batches.resize(batches);
  for (int64_t& batch : note.batches) words >> batch;
  note.shard.resize(weights);
  for (double& weight : note.shard) words >> weight;
  return note;
}

void Journal::Add(Note note) {
  const base::MutexLock lock(mutex_);
  notes_.push_back(std::move(note));
}

void Journal::RollBack(int64_t step) {
  const base::MutexLock lock(mutex_);
  std::erase_if(notes_, [&](const Note& note) { return note.step >= step; });
}

int Journal::Count(Kind kind) const {
  const base::MutexLock lock(mutex_);
  return static_cast<int>(std::ranges::count(notes_, kind, &Note::kind));
}

int64_t Journal::steps() const {
  const base::MutexLock lock(mutex_);
  int64_t steps = 0;
  for (const Note& note : notes_) {
    if (note.kind == Kind::kCommitted) steps = std::max(steps, note.step + 1);
  }
  return steps;
}

int64_t Journal::steps(const std::string& replica) const {
  const base::MutexLock lock(mutex_);
  const auto last = std::find_if(notes_.rbegin(), notes_.rend(), [&](const Note& note) {
    return note.kind == Kind::kCommitted && note.rank == 0 && note.replica == replica;
  });
  return last == notes_.rend() ? 0 : last->step + 1;
}

std::vector<int64_t> Journal::batches(int64_t step) const {
  const base::MutexLock lock(mutex_);
  return CommitsByStep(notes_).at(step).front()->batches;
}

int Journal::Wasted(const std::string& replica) const {
  const int64_t outlived = steps(replica);
  const base::MutexLock lock(mutex_);
  const auto commits = CommitsByStep(notes_);
  std::set<std::pair<int, int64_t>> computed;
  int wasted = 0;
  for (const Note& note : notes_) {
    if (note.kind != Kind::kComputed || note.replica != replica) continue;
    const bool again = !computed.emplace(note.rank, note.batches[0]).second;
    const bool left_out =
        note.step < outlived &&
        !std::ranges::binary_search(commits.at(note.step).front()->batches, note.batches[0]);
    if (again || left_out) ++wasted;
  }
  return wasted;
}

double Journal::Check() const {
  const base::MutexLock lock(mutex_);
  std::vector<double> weights = model_.InitialWeights(0);
  std::set<int64_t> used;
  int64_t next_step = 0;
  double worst = 0;
  for (const auto& [step, notes] : CommitsByStep(notes_)) {
    SCOPED_TRACE("step " + std::to_string(step));
    EXPECT_EQ(step, next_step++);
    const std::vector<int64_t>& batches = notes.front()->batches;
    if (global_batches_ > 0) {
      EXPECT_EQ(batches, GlobalBatches(step, global_batches_));
    }
    for (const int64_t batch : batches) EXPECT_TRUE(used.insert(batch).second) << batch << " again";
    Model::Descend(MeanGradient(model_, weights, batches), weights);
    std::map<int, std::vector<double>> lanes;
    for (const Note* note : notes) {
      EXPECT_EQ(note->batches, batches) << note->replica;
      EXPECT_EQ(note->shard, lanes.emplace(note->rank, note->shard).first->second) << note->replica;
      worst = std::max(worst, RelativeError(note->shard, model_.Shard(weights, note->rank)));
    }
    EXPECT_LT(worst, kTolerance);
    if (::testing::Test::HasFailure()) return worst;
  }
  EXPECT_TRUE(!used.empty() && std::cmp_equal(*used.rbegin() + 1, used.size()))
      << "a batch was passed over";
  return worst;
}

std::vector<double> MeanGradient(const Model& model, const std::vector<double>& weights,
                                 const std::vector<int64_t>& batches) {
  std::vector<double> gradient(weights.size());
  for (const int64_t batch : batches) {
    for (int rank = 0; rank < model.ranks; ++rank) model.Accumulate(weights, batch, rank, gradient);
  }
  for (double& element : gradient) element /= static_cast<double>(batches.size());
  return gradient;
}

std::vector<int64_t> GlobalBatches(int64_t step, int global_batches) {
  std::vector<int64_t> batches(global_batches);
  std::iota(batches.begin(), batches.end(), step * global_batches);
  return batches;
}

double RelativeError(std::span<const double> actual, std::span<const double> expected) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return kInfinity;
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error = std::hypot(error, actual[i] - expected[i]);
    size = std::hypot(size, expected[i]);
  }
  if (error == 0) return 0;
  return std::isnan(error / size) ? kInfinity : error / size;
}

}  // namespace lightship::test
