#include "tests/support/team.h"

#include <gtest/gtest.h>

#include <atomic>
#include <exception>
#include <future>

#include "tests/support/wait.h"

namespace lightship::test {

Options Patient(const std::string& address, Options options) {
  options.address = address;
  options.heartbeat_timeout = options.heartbeat_timeout.value_or(absl::Minutes(2));
  options.straggler_timeout = options.straggler_timeout.value_or(absl::Minutes(5));
  options.restart_grace = options.restart_grace.value_or(absl::Minutes(5));
  options.lighthouse_timeout = options.lighthouse_timeout.value_or(absl::FromChrono(kPatience));
  return options;
}

Team::Team(int replicas, Options options) : ranks_(options.ranks_per_replica.value_or(1)) {
  options.min_replicas = options.min_replicas.value_or(replicas);
  options.ranks_per_replica = ranks_;
  options.drain_on_sigterm = false;
  for (int index = 0; index < replicas * ranks_; ++index) {
    options.replica = std::string(1, static_cast<char>('a' + index / ranks_));
    options.rank = index % ranks_;
    managers_.push_back(Require(Manager::Connect(options)));
  }
}

void Team::Run(const std::function<void(Manager&, int)>& body) {
  std::atomic<size_t> returned = 0;
  std::atomic<bool> broken = false;
  const auto run = [&](Manager* manager, int replica) {
    try {
      body(*manager, replica);
    } catch (const std::exception& error) {
      ADD_FAILURE() << manager->replica() << "/" << manager->rank() << ": " << error.what();
      broken = true;
    }
    if (::testing::Test::HasFatalFailure()) broken = true;
    ++returned;
  };
  const auto close_all = [this] {
    for (const auto& manager : managers_) manager->Close();
  };

  std::vector<std::future<void>> threads;
  threads.reserve(managers_.size());
  for (int index = 0; const auto& manager : managers_) {
    threads.push_back(std::async(std::launch::async, run, manager.get(), index++ / ranks_));
  }
  try {
    Await("every rank to return", [&] { return broken || returned == managers_.size(); });
  } catch (const std::exception&) {
    close_all();
    throw;
  }
  if (broken) close_all();
}

}  // namespace lightship::test
