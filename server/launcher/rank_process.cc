#include "server/launcher/rank_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/status_macros.h"

namespace lightship::launcher {
namespace {

constexpr size_t kPipeBytes = size_t{64} << 10;

struct Pipe {
  net::Descriptor reader;
  net::Descriptor writer;
};

absl::StatusOr<Pipe> OpenPipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "no pipe for it");
  return Pipe{net::Descriptor(ends[0]), net::Descriptor(ends[1])};
}

bool IsProgram(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

// execvp would search too, but it hands a file that the kernel refuses to a shell.
absl::StatusOr<std::string> FindProgram(const std::string& name, const Environment& environment) {
  if (absl::StrContains(name, '/')) return name;
  const auto path = environment.find("PATH");
  const std::string folders = path == environment.end() ? "/usr/bin:/bin" : path->second;
  for (const absl::string_view folder : absl::StrSplit(folders, ':')) {
    std::string candidate = absl::StrCat(folder.empty() ? "." : folder, "/", name);
    if (IsProgram(candidate)) return candidate;
  }
  if (IsProgram(name)) return absl::NotFoundError("it is not on PATH; put ./ before it");
  if (absl::StrContains(name, ' ')) {
    return absl::NotFoundError("it is not on PATH; no shell reads the command, so drop the quotes");
  }
  return absl::NotFoundError("it is not on PATH");
}

absl::Status ExecError(int error, const std::string& program) {
  if (error == ENOENT && IsProgram(program)) {
    return absl::NotFoundError("the interpreter that it names is missing; check its #! line");
  }
  const char* remedy = error == ENOEXEC  ? "; a script needs a #! line"
                       : error == EACCES ? "; it must be a file with execute permission"
                                         : "";
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat(std::generic_category().message(error), remedy)};
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Everything that the child needs, prepared before the fork. The child of a process with threads
// may not even allocate memory.
struct ChildSetup {
  const char* program;
  char* const* arguments;
  char* const* variables;
  pid_t launcher;
  int output;
  int lifeline;
  int error;
};

// PR_SET_PDEATHSIG reaches only the rank itself. So its process group also keeps the reading end of
// a pipe that only the launcher can write, set to send SIGKILL to the whole group when the
// launcher's end closes.
bool DieWithLauncher(const ChildSetup& setup) {
  return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == setup.launcher &&
         fcntl(setup.lifeline, F_SETOWN, -getpid()) == 0 &&
         fcntl(setup.lifeline, F_SETSIG, SIGKILL) == 0 &&
         fcntl(setup.lifeline, F_SETFL, O_ASYNC) == 0 && fcntl(setup.lifeline, F_SETFD, 0) == 0;
}

bool Redirect(int output) {
  const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  return nothing >= 0 && dup2(nothing, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 &&
         dup2(output, STDERR_FILENO) >= 0;
}

[[noreturn]] void BecomeRank(const ChildSetup& setup) {
  sigset_t none;
  sigemptyset(&none);
  if (setpgid(0, 0) == 0 && DieWithLauncher(setup) && Redirect(setup.output) &&
      sigprocmask(SIG_SETMASK, &none, nullptr) == 0) {
    execve(setup.program, setup.arguments, setup.variables);
  }
  const int error = errno;
  [[maybe_unused]] const ssize_t written = write(setup.error, &error, sizeof error);
  _exit(1);
}

}  // namespace

absl::StatusOr<RankProcess> RankProcess::Start(const std::vector<std::string>& command,
                                               const Environment& environment) {
  ASSIGN_OR_RETURN(const std::string program, FindProgram(command.front(), environment));
  std::vector<std::string> arguments = command;
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment) variables.push_back(absl::StrCat(name, "=", value));
  const std::vector<char*> argument_pointers = Pointers(arguments);
  const std::vector<char*> variable_pointers = Pointers(variables);
  ASSIGN_OR_RETURN(Pipe output, OpenPipe());
  ASSIGN_OR_RETURN(Pipe lifeline, OpenPipe());
  ASSIGN_OR_RETURN(Pipe error, OpenPipe());
  const ChildSetup setup = {.program = program.c_str(),
                            .arguments = argument_pointers.data(),
                            .variables = variable_pointers.data(),
                            .launcher = getpid(),
                            .output = output.writer.get(),
                            .lifeline = lifeline.reader.get(),
                            .error = error.writer.get()};

  RankProcess process;
  process.pid_ = fork();
  if (process.pid_ < 0) return absl::ErrnoToStatus(errno, "no process for it");
  if (process.pid_ == 0) BecomeRank(setup);

  // The pipe closes with nothing in it if exec succeeds.
  error.writer = {};
  int exec_error = 0;
  if (TEMP_FAILURE_RETRY(read(error.reader.get(), &exec_error, sizeof exec_error)) > 0) {
    return ExecError(exec_error, program);
  }
  fcntl(output.reader.get(), F_SETFL, O_NONBLOCK);
  process.output_ = std::move(output.reader);
  process.lifeline_ = std::move(lifeline.writer);
  return process;
}

void RankProcess::Signal(int signal) {
  // Once a group has ended, its id may be reused by an unrelated process.
  if (!gone_ && kill(-pid_, signal) != 0) gone_ = true;
}

bool RankProcess::Gone() {
  Signal(0);
  return gone_;
}

std::vector<std::string> RankProcess::ReadLines() {
  if (!output_.valid()) return {};
  std::array<char, kPipeBytes> bytes;
  const ssize_t count = read(output_.get(), bytes.data(), bytes.size());
  if (count > 0) return splitter_.Feed({bytes.data(), static_cast<size_t>(count)});
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return {};
  output_ = {};
  return splitter_.Finish();
}

std::vector<std::string> RankProcess::ReadLastLines() {
  std::vector<std::string> lines = ReadLines();
  for (std::string& line : splitter_.Finish()) lines.push_back(std::move(line));
  output_ = {};
  return lines;
}

}  // namespace lightship::launcher
