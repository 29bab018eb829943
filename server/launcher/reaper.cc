#include "server/launcher/reaper.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "lib/base/clock.h"

namespace lightship::launcher {
namespace {

constexpr Duration kSweepPatience = std::chrono::seconds(5);

// The id of the process's parent, or 0 if the process has gone.
pid_t ParentOf(const std::filesystem::path& process) {
  std::ifstream status(process / "status");
  for (std::string line; std::getline(status, line);) {
    absl::string_view value = line;
    pid_t parent = 0;
    if (absl::ConsumePrefix(&value, "PPid:") && absl::SimpleAtoi(value, &parent)) return parent;
  }
  return 0;
}

std::set<pid_t> Processes(absl::FunctionRef<bool(const std::filesystem::path&)> wanted) {
  std::set<pid_t> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &pid) && wanted(entry->path())) {
      found.insert(pid);
    }
  }
  return found;
}

std::set<pid_t> Children() {
  siginfo_t ignored;
  if (waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) != 0) return {};
  return Processes([](const auto& process) { return ParentOf(process) == getpid(); });
}

}  // namespace

void KillThoseThatInherited(const std::string& secret) {
  const auto inherited = [&](const std::filesystem::path& process) {
    std::ifstream environment(process / "environ");
    for (std::string variable; std::getline(environment, variable, '\0');) {
      if (absl::StrContains(variable, secret)) return true;
    }
    return false;
  };
  for (const pid_t pid : Processes(inherited)) kill(pid, SIGKILL);
}

Reaper::Reaper() : inherited_children_(Children()) {
  // If SIGCHLD was inherited as ignored, the kernel would discard exit statuses.
  std::signal(SIGCHLD, SIG_DFL);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

Reaper::~Reaper() {
  // Killing a child makes its own children ours, so repeat until none is left.
  for (const Time deadline = Clock::now() + kSweepPatience; Clock::now() < deadline;) {
    bool found = false;
    for (const pid_t child : Children()) {
      found |= !inherited_children_.contains(child) && kill(child, SIGKILL) == 0;
    }
    if (!found) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    while (Next()) {
    }
  }
}

std::optional<Reaper::ChildExit> Reaper::Next() {
  int status = 0;
  const pid_t pid = waitpid(-1, &status, WNOHANG);
  if (pid <= 0) return std::nullopt;
  inherited_children_.erase(pid);
  if (WIFSIGNALED(status)) return ChildExit{pid, {.signal = WTERMSIG(status)}};
  return ChildExit{pid, {.code = WEXITSTATUS(status)}};
}

}  // namespace lightship::launcher
