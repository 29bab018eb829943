#pragma once

#include <bitset>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/simulator/fingerprint.h"
#include "tests/simulator/paths.h"
#include "tests/simulator/random.h"
#include "tests/simulator/scheduler.h"

namespace lightship::sim {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// The faults that strike single messages, as percentages.
struct Weather {
  int slow_messages = 0;
  int lost_messages = 0;
  int store_errors = 0;
  int broken_links = 0;
};

// The instants at which a fault does most harm.
enum class Moment : uint8_t { kVote, kCommit, kRecordWrite, kTakeover, kHeal, kPreparedEnding };

// What passes between machines. A cut that stops one kind stops the later kinds too.
enum class Traffic : uint8_t { kControl, kSmallData, kLargeData };

struct Violation {
  std::string promise;
  std::string detail;
};

// What all parts of one simulated run share.
class World : public Scheduler {
 public:
  explicit World(uint64_t seed) : random(seed) {}

  Machines NewMachine();

  // Such traffic does not get from any of `from` to any of `to` for a while.
  void Cut(Machines from, Machines to, Duration length, Traffic traffic = Traffic::kControl);
  // When the way opens again, or now.
  Time OpenAt(Machines from, Machines to, Traffic traffic = Traffic::kControl) const;
  // How long one message takes.
  Duration Latency();

  void Reach(Path path) { reached.set(static_cast<size_t>(path)); }
  // Keeps the first breach of each promise.
  void Violate(const char* promise, const std::string& detail);

  template <typename... Parts>
  void Trace(const Parts&... parts) {
    if (trace != nullptr) WriteTrace(absl::StrCat(parts...));
  }

  Random random;
  Weather weather;
  Duration longest_latency = 2ms;
  // The percentage of groups in which a peer that leaves is noticed, and does not just fall silent.
  int reset_connections = 0;
  std::function<void(Moment, Process&)> on_moment = [](Moment, Process&) {};
  std::ostream* trace = nullptr;
  Fingerprint* fingerprint = nullptr;
  std::bitset<kPathNames.size()> reached;
  std::vector<Violation> violations;

 private:
  struct Partition {
    Machines from = 0;
    Machines to = 0;
    Time until;
    Traffic traffic = Traffic::kControl;
  };

  void WriteTrace(const std::string& line);

  int machines_ = 0;
  std::vector<Partition> partitions_;
};

}  // namespace lightship::sim
