#include "tests/support/job.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using Kind = Event::Kind;

constexpr size_t kEventsShown = 4;  // For each rank.

}  // namespace

Job::Job(Hosting hosting, Options options, Script script)
    : hosting(hosting),
      options(std::move(options)),
      script(std::move(script)),
      model_{this->script.shard_size, this->options.ranks_per_replica.value_or(1)} {}

Job::~Job() {
  if (Failing()) ShowLastEvents();
  for (auto& [seed, incarnation] : incarnations_) {
    for (const auto& rank : incarnation.ranks) rank->Kill();
  }
  try {
    for (auto& [seed, incarnation] : incarnations_) {
      for (const auto& rank : incarnation.ranks) rank->Wait();
    }
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  const base::MutexLock lock(mutex_);
  for (const std::string& fault : CheckHistory(events_, model_, allowances)) ADD_FAILURE() << fault;
}

void Job::Start(const Names& replicas, const std::vector<Cue>& cues) {
  const auto report = [this](const Event& event) {
    const base::MutexLock lock(mutex_);
    events_.push_back(event);
  };
  for (const std::string& replica : replicas) {
    Script own = script;
    own.seed = seeds_[replica] = incarnations_.size() + 1;
    own.cues.insert(own.cues.end(), cues.begin(), cues.end());
    Options identity = options;
    identity.replica = replica;
    identity.ranks_per_replica = model_.ranks;
    for (int rank = 0; rank < model_.ranks; ++rank) {
      identity.rank = rank;
      if (!script.checkpoint.empty()) own.checkpoint = absl::StrCat(script.checkpoint, ".", rank);
      const auto& trainer = incarnations_[own.seed].ranks.emplace_back(
          hosting == kThreads ? StartTrainerThread(identity, report)
                              : StartTrainerProcess(identity, report, environment,
                                                    launcher ? launcher(replica, rank) : Names()));
      trainer->Send(absl::StrJoin(own.ToCommands(), "\n"));
    }
  }
}

void Job::Kill(const std::string& replica) {
  for (const auto& rank : incarnation(replica).ranks) rank->Kill();
  for (const auto& rank : incarnation(replica).ranks) rank->Wait();
}

void Job::Signal(const std::string& replica, int signal) {
  for (const auto& rank : incarnation(replica).ranks) rank->process().Signal(signal);
}

void Job::Give(const std::string& replica, const Cue& cue) { Send(replica, cue.ToCommand()); }

void Job::Resume(const Names& replicas) {
  for (const std::string& replica : replicas) Send(replica, "resume");
}

Trainer& Job::trainer(const std::string& replica, int rank) {
  return *incarnation(replica).ranks.at(rank);
}

Event Job::AwaitCue(const std::string& replica) {
  const size_t wanted = ++incarnation(replica).cues_awaited;
  std::vector<size_t> reached(model_.ranks);
  return Scan(replica + " to reach its cue", {replica}, [&](const Event& event) {
    if (event.kind != Kind::kCued || event.seed != seeds_.at(replica)) return false;
    ++reached.at(event.rank);
    return std::ranges::min(reached) >= wanted;
  });
}

int64_t Job::Hold(const Names& members) {
  // While one rank is paused no step commits, so no other can be past the next one.
  Trainer& first = trainer(members.front());
  const Time since = Clock::now();
  first.Send(Cue{Point::kStarted, Action::kPause}.ToCommand());
  const Event paused = Scan("a rank to pause", members, [&](const Event& event) {
    return event.kind == Kind::kCued && event.time > since && event.seed == seeds_.at(members[0]);
  });
  // The other ranks of its replica get a cue too, to keep their count of cues the same.
  for (int rank = 1; rank < model_.ranks; ++rank) {
    trainer(members.front(), rank).Send(Cue{Point::kStarted, Action::kNothing}.ToCommand());
  }
  ++incarnation(members.front()).cues_awaited;
  for (const std::string& member : members) {
    Give(member, {Point::kStarted, Action::kPause, paused.step + 1});
  }
  first.Send("resume");
  for (const std::string& member : members) AwaitCue(member);
  return paused.step + 1;
}

Event Job::AwaitCommit(const Names& contributors, Time since) {
  std::set<uint64_t> seeds;
  for (const std::string& replica : contributors) seeds.insert(seeds_.at(replica));
  std::set<std::pair<int64_t, int64_t>> fresh;
  std::map<std::pair<int64_t, int64_t>, size_t> commits;
  const std::string what = "a commit by " + absl::StrJoin(contributors, ", ");
  return Scan(what, contributors, [&](const Event& event) {
    if (event.time < since || !event.contributing || !seeds.contains(event.seed)) return false;
    if (std::cmp_not_equal(event.participants, seeds.size())) return false;
    const std::pair attempt(event.epoch, event.step);
    if (event.kind == Kind::kBegan) fresh.insert(attempt);
    return event.kind == Kind::kCommitted && fresh.contains(attempt) &&
           ++commits[attempt] == seeds.size() * model_.ranks;
  });
}

Event Job::AwaitAnyCommit(Time since) {
  std::set<std::pair<int64_t, int64_t>> fresh;
  return Scan("a commit", {}, [&](const Event& event) {
    const std::pair attempt(event.epoch, event.step);
    if (event.time >= since && event.kind == Kind::kBegan) fresh.insert(attempt);
    return event.kind == Kind::kCommitted && fresh.contains(attempt);
  });
}

Event Job::AwaitEvent(const std::string& replica, Kind kind) {
  return Scan("an event of " + replica, {replica}, [&](const Event& event) {
    return event.kind == kind && event.seed == seeds_.at(replica);
  });
}

int Job::Wait(const std::string& replica) {
  const int code = trainer(replica).Wait();
  for (const auto& rank : incarnation(replica).ranks) EXPECT_EQ(rank->Wait(), code) << replica;
  return code;
}

void Job::Finish(const Names& members) {
  // A replica that is not in the quorum yet would end with the outcome finished_elsewhere.
  AwaitCommit(members);
  Send(members.front(), "finish");
  std::map<int, uint64_t> lanes;
  for (const std::string& member : members) {
    EXPECT_EQ(Wait(member), 0) << member;
    for (const Event& left : events(member, Kind::kLeft)) {
      EXPECT_EQ(left.text, "finished") << member;
      EXPECT_EQ(lanes.emplace(left.rank, left.hash).first->second, left.hash) << member;
    }
  }
}

std::vector<Event> Job::events(const std::string& replica, Kind kind) const {
  std::vector<Event> found = events(kind);
  std::erase_if(found, [&](const Event& event) { return event.seed != seeds_.at(replica); });
  return found;
}

std::vector<Event> Job::events(Kind kind) const {
  const base::MutexLock lock(mutex_);
  std::vector<Event> found;
  std::ranges::copy_if(events_, std::back_inserter(found),
                       [&](const Event& event) { return event.kind == kind; });
  return found;
}

std::vector<std::string> Job::CheckUpTo(int64_t step) const {
  std::vector<Event> settled;
  {
    const base::MutexLock lock(mutex_);
    settled = events_;
  }
  std::erase_if(settled, [&](const Event& event) { return event.step > step; });
  return CheckHistory(settled, model_, allowances);
}

void Job::Send(const std::string& replica, const std::string& command) {
  for (const auto& rank : incarnation(replica).ranks) rank->Send(command);
}

Event Job::Scan(const std::string& what, const Names& needed,
                const std::function<bool(const Event&)>& done) {
  size_t next = 0;
  Event found;
  Await(
      what,
      [&] {
        const auto gone = std::ranges::find_if(needed, [this](const std::string& replica) {
          return std::ranges::none_of(incarnation(replica).ranks, &Trainer::running);
        });
        if (gone != needed.end()) {
          for (const auto& rank : incarnation(*gone).ranks) rank->Wait();  // For its last events.
        }
        const base::MutexLock lock(mutex_);
        while (next < events_.size()) {
          if (!done(events_[next++])) continue;
          found = events_[next - 1];
          return true;
        }
        if (gone != needed.end()) throw std::runtime_error(*gone + " exited before " + what);
        return false;
      },
      patience);
  return found;
}

void Job::ShowLastEvents() const {
  const base::MutexLock lock(mutex_);
  std::map<std::pair<uint64_t, int>, std::vector<const Event*>> ranks;
  for (const Event& event : events_) ranks[{event.seed, event.rank}].push_back(&event);
  std::cerr << "--- the last events of each rank\n";
  for (const auto& [rank, all] : ranks) {
    for (size_t i = all.size() - std::min(all.size(), kEventsShown); i < all.size(); ++i) {
      std::cerr << all[i]->ToString() << "\n";
    }
  }
}

}  // namespace lightship::test
