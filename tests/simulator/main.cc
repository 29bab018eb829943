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

void PrintFingerprints(uint64_t first, uint64_t last) {
  for (uint64_t seed = first; seed <= last; ++seed) {
    Fingerprint fingerprint;
    Simulate(seed, nullptr, &fingerprint);
    std::cout << absl::StrCat(seed, " ", absl::Hex(fingerprint.value(), absl::kZeroPad16), "\n");
  }
}

}  // namespace
}  // namespace lightship::sim

int main(int argc, char** argv) {
  const bool fingerprints = argc > 1 && absl::string_view(argv[1]) == "--fingerprints";
  const int seeds = argc - (fingerprints ? 2 : 1);
  uint64_t first = 0;
  uint64_t last = 0;
  if (seeds < 1 || seeds > 2 || !absl::SimpleAtoi(argv[argc - seeds], &first) ||
      !absl::SimpleAtoi(argv[argc - 1], &last) || last < first) {
    std::cerr << "usage: lightship_simulate SEED        replay one seed, with a trace\n"
                 "       lightship_simulate FIRST LAST  run a range of seeds\n"
                 "       lightship_simulate --fingerprints FIRST LAST\n"
                 "                                      print a hash of each seed's run\n";
    return 2;
  }
  if (fingerprints) {
    lightship::sim::PrintFingerprints(first, last);
    return 0;
  }
  return (seeds == 1 ? lightship::sim::Replay(first) : lightship::sim::Sweep(first, last)) ? 0 : 1;
}
