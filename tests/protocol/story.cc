#include "tests/protocol/story.h"

#include <algorithm>

#include "lib/protocol/common/formats.h"

namespace lightship::sim {

Story::Story() {
  cluster_.on_event = [this](const protocol::Event& event) {
    if (!event.text.empty()) transcript_ += event.text + "\n";
  };
}

void Story::TearDown() {
  for (const auto& [promise, detail] : world_.violations) {
    ADD_FAILURE() << "broke \"" << promise << "\": " << detail;
  }
}

void Story::Start(const Names& replicas) {
  if (cluster_.lighthouses().empty()) {
    cluster_.StartLighthouse();
    RunUntilSaid("leading");
  }
  for (const std::string& name : replicas) {
    job_.Start(name);
    // They arrive in the order given.
    Run(20ms);
  }
}

void Story::Train(const Names& replicas) {
  Start(replicas);
  RunUntilCommitBy(replicas);
  Transcript();
}

Duration Story::RunUntil(const std::function<bool()>& done, const std::string& what,
                         Duration poll) {
  const Time start = world_.now();
  while (!done()) {
    if (world_.now() - start > 5min) {
      ADD_FAILURE() << "waited in vain for " << what << ", while this was said:\n"
                    << transcript_.substr(0, 2000);
      break;
    }
    Run(poll);
  }
  return world_.now() - start;
}

Duration Story::RunUntilSaid(const std::string& text) {
  const size_t from = transcript_.size();
  return RunUntil([&] { return transcript_.find(text, from) != std::string::npos; }, text);
}

Duration Story::RunUntilCommitBy(const Names& replicas) {
  const Time start = world_.now();
  const auto committed = [&](const std::string& name) {
    return std::ranges::all_of(job_.replicas().at(name).ranks,
                               [&](const Trainer* rank) { return rank->contributed_at() > start; });
  };
  return RunUntil([&] { return std::ranges::all_of(replicas, committed); }, "a commit");
}

Duration Story::RunUntilExit(const Names& replicas) {
  const auto running = [&](const std::string& name) {
    return std::ranges::any_of(job_.replicas().at(name).ranks, &Trainer::alive);
  };
  return RunUntil([&] { return std::ranges::none_of(replicas, running); }, "an exit");
}

Trainer& Story::trainer(const std::string& replica, uint32_t rank) {
  return *job_.replicas().at(replica).ranks.at(rank);
}

void Story::Kill(const std::string& replica) {
  for (Trainer* rank : job_.replicas().at(replica).ranks) rank->Kill();
}

protocol::ReplicaStatus::Role Story::role(const std::string& replica) {
  const std::vector<protocol::JobStatus> jobs = lighthouse().core().Status();
  for (const protocol::ReplicaStatus& status : jobs.at(0).replicas) {
    if (status.name == replica) return status.role;
  }
  return protocol::ReplicaStatus::Role::kGone;
}

std::string Story::job_key() { return protocol::JobKey({spec().job, spec().run_id}); }

void Story::TakeStoreDown(Duration length) {
  world_.Cut(~Machines{0}, cluster_.store().machine(), length);
}

}  // namespace lightship::sim
