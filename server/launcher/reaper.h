#pragma once

#include <sys/types.h>

#include <optional>
#include <set>
#include <string>

#include "server/launcher/exit.h"

namespace lightship::launcher {

// Makes this process the parent of all its orphaned descendants, and collects their exits.
class Reaper {
 public:
  struct ChildExit {
    pid_t pid = 0;
    Exit exit;
  };

  Reaper();
  Reaper(const Reaper&) = delete;
  Reaper& operator=(const Reaper&) = delete;
  // Kills every descendant that is left, also those that moved to a session of their own.
  ~Reaper();

  // A child that has ended, if there is one. Does not block.
  std::optional<ChildExit> Next();

 private:
  // Children from before the launcher's program began, such as the tee in `> >(tee log)`.
  std::set<pid_t> inherited_children_;
};

// Sends SIGKILL to every process that was started with `secret` in its environment. That finds the
// descendants which have left their process group, as torchrun's workers do.
void KillThoseThatInherited(const std::string& secret);

}  // namespace lightship::launcher
