#include "tests/support/child_process.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <stdexcept>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/lines.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

constexpr size_t kLinesShown = 40;

std::vector<std::string> Variables(const Environment& added) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : added) variables.push_back(absl::StrCat(name, "=", value));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const std::string name = variable.substr(0, variable.find('='));
    if (!name.starts_with("LIGHTSHIP_") && !added.contains(name)) variables.push_back(variable);
  }
  return variables;
}

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

pid_t Spawn(std::vector<std::string> command, const Environment& environment, int socket) {
  RequireCall(command.at(0).c_str(), access(command[0].c_str(), X_OK));
  std::vector<std::string> variables = Variables(environment);
  const std::vector<char*> argv = Pointers(command);
  const std::vector<char*> envp = Pointers(variables);
  const pid_t parent = getpid();
  if (const pid_t child = RequireCall("fork", fork()); child != 0) return child;

  // Other threads may have held locks at the fork, so only system calls follow.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(127);
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(socket, standard);
  execve(argv[0], argv.data(), envp.data());
  _exit(127);
}

}  // namespace

ChildProcess::ChildProcess(Spec spec) : spec_(std::move(spec)) {
  auto [ours, theirs] = SocketPair();
  pid_ = Spawn(spec_.command, spec_.environment, theirs.get());
  socket_ = std::move(ours);
  collector_ = std::thread([this] { Collect(); });
}

ChildProcess::~ChildProcess() {
  Signal(SIGKILL);
  Reap(0);
  // A grandchild may hold the other end. What has been written can still be read.
  if (socket_.valid()) shutdown(socket_.get(), SHUT_RD);
  collector_.join();
  if (!Failing()) return;
  std::cerr << "--- " << (spec_.label.empty() ? spec_.command[0] : spec_.label) << " (pid " << pid_
            << ", exit " << exit_.value_or(0) << ")\n";
  const base::MutexLock lock(mutex_);
  for (size_t i = lines_.size() - std::min(lines_.size(), kLinesShown); i < lines_.size(); ++i) {
    std::cerr << lines_[i] << "\n";
  }
}

void ChildProcess::Signal(int signal) {
  if (!exit_) kill(pid_, signal);
}

void ChildProcess::Send(const std::string& line) { SendLine(socket_, line); }

bool ChildProcess::running() {
  Reap(WNOHANG);
  return !exit_;
}

bool ChildProcess::frozen() const {
  return !exit_ &&
         absl::StrContains(ReadFile(absl::StrCat("/proc/", pid_, "/status")), "(stopped)");
}

int ChildProcess::Wait() {
  Await(absl::StrCat("process ", pid_, " to exit"), [this] { return !running() && collected_; });
  socket_ = net::Descriptor();
  return exit_.value_or(0);
}

std::string ChildProcess::output() const {
  const base::MutexLock lock(mutex_);
  return absl::StrJoin(lines_, "\n");
}

std::string ChildProcess::AwaitLine(const std::string& text) const {
  size_t next = 0;
  std::string found;
  Await("a line with: " + text, [&] {
    const bool complete = collected_;
    const base::MutexLock lock(mutex_);
    while (next < lines_.size()) {
      found = lines_[next++];
      if (absl::StrContains(found, text)) return true;
    }
    if (complete) throw std::runtime_error("the process ended without saying: " + text);
    return false;
  });
  return found;
}

void ChildProcess::Collect() {
  LineReader reader(socket_.get());
  while (std::optional<std::string> line = reader.Next()) {
    if (spec_.consume && spec_.consume(*line)) continue;
    const base::MutexLock lock(mutex_);
    lines_.push_back(*std::move(line));
  }
  collected_ = true;
}

void ChildProcess::Reap(int flags) {
  int status = 0;
  if (exit_ || TEMP_FAILURE_RETRY(waitpid(pid_, &status, flags)) != pid_) return;
  exit_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

}  // namespace lightship::test
