// The native parts of scripts/benchmark.
//
//   load_benchmark serve-barrier STREAMS
//   load_benchmark barrier ADDRESS ROUNDS STREAMS
//   load_benchmark trainer ADDRESS ROUNDS REPLICAS
//   load_benchmark swarm ADDRESS ROUNDS REPLICAS RANKS_PER_REPLICA RANKS_PER_NODE LOSSES PAUSES
//
// A client prints "timing" once it is warm, and then each round's seconds as a JSON list. A swarm
// adds a list of the seconds that each loss of a replica took, and one of pauses in which its ranks
// compute. Then it fails over to each address that it reads from its input, and prints the seconds.

#include <sys/resource.h>

#include <exception>
#include <functional>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "benchmarks/load/barrier.h"
#include "benchmarks/load/swarm.h"
#include "lib/base/invariant.h"
#include "lightship/lightship.h"

namespace lightship::load {
namespace {

void PrintTimes(size_t count, const std::function<void()>& action) {
  std::vector<double> times(count);
  for (double& seconds : times) {
    const Time start = Clock::now();
    action();
    seconds = InSeconds(Clock::now() - start);
  }
  std::cout << nlohmann::json(times) << '\n' << std::flush;
}

void TimeRounds(size_t rounds, const std::function<void()>& round) {
  for (size_t warming = 0; warming <= rounds / 10; ++warming) round();
  std::cout << "timing\n" << std::flush;
  PrintTimes(rounds, round);
}

void Run(const std::vector<std::string>& words) {
  const std::string& role = words.at(0);
  const auto number = [&](size_t index) { return std::stoul(words.at(index)); };
  if (role == "serve-barrier") ServeBarrier(number(1));
  const net::Address address = net::ParseAddress(words.at(1)).value();
  const size_t rounds = number(2);
  if (role == "barrier") {
    BarrierClients clients(address, number(3));
    TimeRounds(rounds, [&] { clients.RunRound(); });
  } else if (role == "trainer") {
    const auto manager =
        Manager::Connect({.address = words[1], .min_replicas = static_cast<int>(number(3))})
            .value();
    TimeRounds(rounds, [&] {
      INVARIANT(manager->StartStep().value());
      INVARIANT(manager->ShouldCommit().value());
    });
  } else if (role == "swarm") {
    Swarm swarm(address, {number(3), number(4), number(5), number(6)});
    TimeRounds(rounds, [&] { swarm.RunRound(); });
    PrintTimes(number(6), [&] { swarm.LoseReplica(); });
    PrintTimes(number(7), [&] { swarm.Compute(std::chrono::seconds(30)); });
    for (std::string successor; std::getline(std::cin, successor);) {
      PrintTimes(1, [&] { swarm.FailOver(net::ParseAddress(successor).value()); });
    }
  } else {
    throw std::invalid_argument("no role is called " + role);
  }
}

}  // namespace
}  // namespace lightship::load

int main(int argc, char** argv) try {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  // Abseil's deadlock detection would slow the barrier and the simulated ranks. The lighthouse
  // turns it off too.
  if (argc > 1 && std::string(argv[1]) != "trainer") {
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  }
  lightship::load::Run({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "; the usage is at the top of benchmarks/load/main.cc\n";
  return 2;
}
