#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"
#include "server/launcher/run_stats.h"
#include "server/launcher/supervisor.h"

// Formats the launcher's progress lines, notes and summary.
namespace lightship::launcher {

struct ReplicaView {
  enum class Participation : uint8_t { kIn, kJoining, kOut };

  std::string name;
  const char* activity = "";
  Participation participation = Participation::kOut;
  std::string heal;  // How far its heal has come, or empty.
};

struct Progress {
  uint64_t step = 0;
  double steps_per_second = 0;
  std::optional<double> loss;
  int kills = 0;
  std::vector<ReplicaView> replicas;
};

ReplicaView ViewOf(int replica, Supervisor::Phase phase, const protocol::ReplicaStatus& status);

// "step 120, 98.5 steps/s, loss 0.412, 2 kills"
std::string ProgressFigures(const Progress& progress);

// "training: a and b; restarting: c"
std::string ReplicasByActivity(const Progress& progress);

// A line for each of the first few heals, such as "heal of b: 42% of 1.07 GB, 5 MB/s, 2.1 min
// left".
std::vector<std::string> HealLines(const Progress& progress);

// What to say about an event, unless it is routine.
std::optional<std::string> NoteFor(const protocol::Event& event);

struct Summary {
  bool succeeded = false;
  uint64_t steps = 0;
  Duration elapsed{};
  Duration typical_step{};
  int restarts = 0;
  KillCosts costs;
};

std::vector<std::string> SummaryLines(const Summary& summary);

// "1 kill" or "2 kills".
std::string Count(uint64_t count, const char* noun);

}  // namespace lightship::launcher
