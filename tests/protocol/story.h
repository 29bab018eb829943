#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/simulator/cluster.h"
#include "tests/support/status_matchers.h"

namespace lightship::sim {

// A simulated cluster with one job, in which nothing goes wrong but what the test does. The
// simulator's checkers watch every story.
class Story : public testing::Test {
 protected:
  using Fate = Trainer::Fate;
  using Names = std::vector<std::string>;

  Story();
  void TearDown() override;

  JobSpec& spec() { return job_.spec(); }
  v1::Settings& settings() { return spec().settings; }

  // Starts a lighthouse too, if there has never been one.
  void Start(const Names& replicas);
  // Starts them, and runs until they have all contributed to a commit. Clears the transcript.
  void Train(const Names& replicas);

  void Run(Duration length) { world_.RunFor(length); }
  // These return how long it took, and fail the test after some minutes.
  Duration RunUntil(const std::function<bool()>& done, const std::string& what,
                    Duration poll = 5ms);
  Duration RunUntilSaid(const std::string& text);
  Duration RunUntilCommitBy(const Names& replicas);
  Duration RunUntilExit(const Names& replicas);

  // What lighthouses have said since the last call, one line for each event but commits.
  std::string Transcript() { return std::exchange(transcript_, {}); }

  // The latest process.
  Trainer& trainer(const std::string& replica, uint32_t rank = 0);
  uint64_t step(const std::string& replica) { return trainer(replica).model().step; }
  const v1::Plan& plan(const std::string& replica) {
    return trainer(replica).rank().quorum().plan();
  }
  protocol::Part part(const std::string& replica) { return trainer(replica).rank().part(); }
  void Kill(const std::string& replica);
  void Spoil(const std::string& replica, Flaw flaw) { job_.replicas().at(replica).flaw = flaw; }
  Machines machine(const std::string& replica) { return trainer(replica).machine(); }

  LighthouseHost& lighthouse(size_t seat = 0) { return *cluster_.lighthouses().at(seat); }
  protocol::ReplicaStatus::Role role(const std::string& replica);
  std::string job_key();
  void TakeStoreDown(Duration length);

  Cluster cluster_{1};
  World& world_ = cluster_.world();
  Job& job_ = cluster_.AddJob({.settings = DefaultSettings()});

 private:
  std::string transcript_;
};

}  // namespace lightship::sim
