#include "tests/support/history.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lightship::test {
namespace {

using Kind = Event::Kind;

constexpr size_t kMaxFaults = 10;
constexpr double kTolerance = 1e-9;

struct Attempt {
  std::vector<const Event*> began;
  std::vector<const Event*> committed;
  std::vector<const Event*> aborted;
};

// Whether the rank of `event` has already been refused in this attempt. One that was dropped in a
// failover can hear false for a commit, and then still runs the epoch's last, aborted round. It
// logs that under the same epoch and step, since its state has not moved.
bool HeardFalse(const Attempt& attempt, const Event& event) {
  return std::ranges::any_of(attempt.aborted, [&](const Event* aborted) {
    return aborted->replica == event.replica && aborted->rank == event.rank;
  });
}

// The state of the single process after some chain of commits.
struct Reference {
  std::vector<double> weights;
  int64_t epoch = 0;  // The epoch of the last commit.
  int64_t step = 0;
  int64_t next_batch = 0;
  std::set<int64_t> unused;  // Below next_batch.
};

using Shares = std::map<std::string, std::vector<int64_t>>;

class Checker {
 public:
  Checker(const Model& model, const Allowances& allowances)
      : model_(model), allowances_(allowances) {}

  std::vector<std::string> Check(const std::vector<Event>& events) {
    std::map<std::pair<int64_t, int64_t>, Attempt> attempts;
    for (const Event& event : events) {
      CheckCounters(event);
      if (event.kind == Kind::kConnected && event.step == 0) AddInitialState(event);
      const std::pair key(event.epoch, event.step);
      if (event.kind == Kind::kBegan && !HeardFalse(attempts[key], event)) {
        attempts[key].began.push_back(&event);
      }
      if (event.kind == Kind::kCommitted) attempts[key].committed.push_back(&event);
      if (event.kind == Kind::kAborted) attempts[key].aborted.push_back(&event);
    }
    for (const auto& [key, attempt] : attempts) {
      if (!attempt.committed.empty()) CheckCommit(attempt);
    }
    return std::move(faults_);
  }

 private:
  void CheckCounters(const Event& event) {
    if (event.kind == Kind::kBegan && !event.partial && event.counter != event.step) {
      Fault(event, "its counters are not those of the step");
    }
  }

  void AddInitialState(const Event& event) {
    if (by_hash_.contains(event.hash)) return;
    const Reference& state = states_.emplace_back(Reference{model_.InitialWeights(event.seed)});
    for (int rank = 0; rank < model_.ranks; ++rank) {
      by_hash_[HashOf(model_.Shard(state.weights, rank))] = &state;
    }
  }

  void CheckCommit(const Attempt& attempt) {
    const Event& witness = *attempt.committed.front();
    if (!attempt.aborted.empty() && !allowances_.failover) {
      Fault(*attempt.aborted.front(), "it heard false, and " + witness.replica + " true");
    }
    const Reference* before = StateBefore(attempt);
    if (before == nullptr) return;
    if (head_ != nullptr && before != head_ && ++rollbacks_ > allowances_.rollbacks) {
      Fault(witness, "it does not follow the last commit");
    }
    head_ = &states_.emplace_back(Advance(*before, SharesOf(attempt), witness));
    CheckWeights(attempt, *head_);
  }

  const Reference* StateBefore(const Attempt& attempt) {
    const Reference* before = nullptr;
    for (const Event* event : attempt.began) {
      if (event->partial) continue;
      const auto found = by_hash_.find(event->hash);
      if (found == by_hash_.end()) {
        Fault(*event, "no commit or seed gives its weights");
        continue;
      }
      if (before == nullptr) before = found->second;
      if (found->second != before) Fault(*event, "it began from other weights than its peers");
      if (found->second->step != event->step) Fault(*event, "its weights are another step's");
    }
    return before;
  }

  // The batches of each contributor.
  Shares SharesOf(const Attempt& attempt) {
    Shares shares;
    int primaries = 0;
    for (const Event* event : attempt.began) {
      primaries += event->primary ? 1 : 0;
      if (!event->contributing) {
        if (!event->batches.empty()) Fault(*event, "it has batches while being healed");
      } else if (shares.emplace(event->replica, event->batches).first->second != event->batches) {
        Fault(*event, "the ranks of its replica have other batches");
      }
    }
    if (primaries != model_.ranks) Fault(*attempt.committed.front(), "there is not one primary");
    for (const Event* event : attempt.began) {
      if (std::cmp_not_equal(event->participants, shares.size())) {
        Fault(*event, absl::StrCat(shares.size(), " replicas contributed"));
      }
    }
    return shares;
  }

  Reference Advance(const Reference& before, const Shares& shares, const Event& witness) {
    Reference after = before;
    after.epoch = witness.epoch;
    ++after.step;
    std::vector<double> gradient(before.weights.size());
    for (const auto& [replica, batches] : shares) {
      for (const int64_t batch : batches) {
        while (after.next_batch <= batch) after.unused.insert(after.next_batch++);
        if (after.unused.erase(batch) == 0) Fault(witness, absl::StrCat("batch ", batch, " again"));
        for (int rank = 0; rank < model_.ranks; ++rank) {
          model_.Accumulate(before.weights, batch, rank, gradient);
        }
      }
    }
    // In an epoch's first step, survivors may keep their batches while lower ones wait.
    if (before.epoch == after.epoch && after.next_batch > before.next_batch &&
        !after.unused.empty()) {
      Fault(witness, absl::StrCat("batch ", *after.unused.begin(), " was passed over"));
    }
    for (double& element : gradient) element /= static_cast<double>(shares.size());
    Model::Descend(gradient, after.weights);
    return after;
  }

  void CheckWeights(const Attempt& attempt, const Reference& after) {
    std::map<int, uint64_t> lanes;
    for (const Event* event : attempt.committed) {
      if (event->partial) continue;
      if (lanes.emplace(event->rank, event->hash).first->second != event->hash) {
        Fault(*event, "its weights differ from its lane's");
      }
      const double expected = ProbeOf(model_.Shard(after.weights, event->rank));
      if (!(std::abs(event->probe - expected) < kTolerance)) {
        Fault(*event, absl::StrCat("a single process gets the probe ", expected));
      }
      by_hash_[event->hash] = &after;
    }
  }

  void Fault(const Event& event, const std::string& what) {
    if (faults_.size() < kMaxFaults) faults_.push_back(what + ": " + event.ToString());
  }

  const Model model_;
  const Allowances allowances_;
  std::deque<Reference> states_;
  std::map<uint64_t, const Reference*> by_hash_;  // Keyed by the hash of any shard.
  const Reference* head_ = nullptr;
  int rollbacks_ = 0;
  std::vector<std::string> faults_;
};

}  // namespace

std::vector<std::string> CheckHistory(const std::vector<Event>& events, const Model& model,
                                      const Allowances& allowances) {
  return Checker(model, allowances).Check(events);
}

}  // namespace lightship::test
