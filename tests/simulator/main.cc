// lightship_simulate SEED replays one seed with a trace. lightship_simulate FIRST LAST sweeps.

#include <array>
#include <iostream>
#include <map>
#include <string>

#include "absl/strings/numbers.h"
#include "tests/simulator/simulation.h"

namespace lightship::sim {
namespace {

constexpr int kSeedsShownPerPromise = 5;

bool Replay(uint64_t seed) {
  const Outcome outcome = Simulate(seed, &std::cout);
  for (const Violation& violation : outcome.violations) {
    std::cout << "broken: " << violation.promise << ": " << violation.detail << '\n';
  }
  return outcome.violations.empty();
}

bool Sweep(uint64_t first, uint64_t last) {
  std::array<uint64_t, kPathNames.size()> reached{};
  std::map<std::string, int> broken;
  uint64_t failures = 0;
  for (uint64_t seed = first; seed <= last; ++seed) {
    const Outcome outcome = Simulate(seed);
    for (size_t path = 0; path < reached.size(); ++path) reached[path] += outcome.reached[path];
    failures += outcome.violations.empty() ? 0 : 1;
    for (const auto& [promise, detail] : outcome.violations) {
      if (++broken[promise] > kSeedsShownPerPromise) continue;
      // Flushed, in case a later seed trips an invariant.
      std::cout << "seed " << seed << ": " << promise << ": " << detail << '\n' << std::flush;
    }
  }
  for (size_t path = 0; path < reached.size(); ++path) {
    std::cout << reached[path] << " reached: " << kPathNames[path] << '\n';
  }
  for (const auto& [promise, seeds] : broken) std::cout << seeds << " broke: " << promise << '\n';
  std::cout << failures << " of " << last - first + 1 << " seeds failed\n";
  return failures == 0;
}

}  // namespace
}  // namespace lightship::sim

int main(int argc, char** argv) {
  uint64_t first = 0;
  uint64_t last = 0;
  if (argc < 2 || argc > 3 || !absl::SimpleAtoi(argv[1], &first) ||
      !absl::SimpleAtoi(argv[argc - 1], &last) || last < first) {
    std::cerr << "usage: lightship_simulate SEED        replay one seed, with a trace\n"
                 "       lightship_simulate FIRST LAST  run a range of seeds\n";
    return 2;
  }
  return (argc == 2 ? lightship::sim::Replay(first) : lightship::sim::Sweep(first, last)) ? 0 : 1;
}
