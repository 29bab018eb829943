#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/base/mutex.h"
#include "lightship/options.h"
#include "tests/support/event.h"
#include "tests/support/history.h"
#include "tests/support/script.h"
#include "tests/support/trainer.h"
#include "tests/support/wait.h"

namespace lightship::test {

using Names = std::vector<std::string>;

// Runs replicas of the test trainer, and records their events.
//
//   LocalLighthouse lighthouse;
//   Job job(Job::kProcesses, Patient(lighthouse.address()));
//   job.Start({"a", "b"});
//   job.AwaitCommit({"a", "b"});
//   job.Kill("b");
//   job.AwaitCommit({"a"});
//   job.Finish({"a"});
//
// A name means all the ranks of that replica's latest start. For the test's own thread only.
class Job {
 public:
  enum Hosting : uint8_t { kThreads, kProcesses };

  Job(Hosting hosting, Options options, Script script = {});

  // Kills what is left, and fails the test if CheckHistory finds a fault.
  ~Job();

  // These may be changed between starts.
  Hosting hosting;
  Options options;
  Script script;
  Allowances allowances;
  std::chrono::seconds patience = kPatience;  // For each wait for an event.
  Environment environment;                    // For processes. `options` win over it.
  // For processes: the words that go before a rank's command.
  std::function<Names(const std::string& replica, int rank)> launcher;

  // `cues` follow the script's own. Each start gets a new seed, and so other initial weights.
  void Start(const Names& replicas, const std::vector<Cue>& cues = {});

  // Returns once it is dead.
  void Kill(const std::string& replica);
  void Signal(const std::string& replica, int signal);
  void Send(const std::string& replica, const std::string& command);
  void Give(const std::string& replica, const Cue& cue);
  void Resume(const Names& replicas);
  Trainer& trainer(const std::string& replica, int rank = 0);

  // Waits until all its ranks have reached the next cue that has not been awaited yet.
  Event AwaitCue(const std::string& replica);

  // Pauses all the members of the quorum at Point::kStarted of one step, and returns that step.
  int64_t Hold(const Names& members);

  // Waits for a step that begins after `since` and is committed with just these contributors.
  // Returns the commit of the last rank to report it.
  Event AwaitCommit(const Names& contributors, Time since = Clock::now());

  // The same with any contributors. Returns the commit of the first rank to report it.
  Event AwaitAnyCommit(Time since = Clock::now());

  // Waits for an event of the replica, past or future, and returns the first.
  Event AwaitEvent(const std::string& replica, Event::Kind kind);

  // Waits for its ranks to exit, all with the same code, and returns that.
  int Wait(const std::string& replica);

  // Has the job end after one more step. These replicas must exit with 0 and equal weights.
  void Finish(const Names& members);

  // The events of one kind: those of the replica's latest start, or those of all replicas ever.
  std::vector<Event> events(const std::string& replica, Event::Kind kind) const;
  std::vector<Event> events(Event::Kind kind) const;

  // Runs CheckHistory on the steps up to this one, which every rank that lives must have passed.
  std::vector<std::string> CheckUpTo(int64_t step) const;

 private:
  struct Incarnation {
    std::vector<std::unique_ptr<Trainer>> ranks;
    size_t cues_awaited = 0;
  };

  Incarnation& incarnation(const std::string& replica) {
    return incarnations_.at(seeds_.at(replica));
  }
  // Feeds `done` each event, from the first, until it returns true. Gives up early if one of
  // `needed` has exited.
  Event Scan(const std::string& what, const Names& needed,
             const std::function<bool(const Event&)>& done);
  void ShowLastEvents() const;

  Model model_;
  mutable base::Mutex mutex_;
  std::vector<Event> events_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, uint64_t> seeds_;
  std::map<uint64_t, Incarnation> incarnations_;  // By seed.
};

}  // namespace lightship::test
