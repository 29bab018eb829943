#include "client/python/native/worker.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace lightship::python {
namespace {

std::atomic<pid_t> worker = 0;
std::atomic<pid_t> trainer = 0;

void OnSigterm(int signal, siginfo_t* info, void* /*context*/) {
  if (getpid() != worker) {
    // This is a forked child of the worker. One that has run another program has lost the handler.
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  } else if (info->si_pid == trainer) {
    _exit(0);
  }
}

}  // namespace

// Python's handlers are not told the sender. Blocking or ignoring the signal would pass on to every
// program that the worker starts.
void HeedSigtermOnlyFrom(pid_t sender) {
  worker = getpid();
  trainer = sender;
  struct sigaction action = {};
  action.sa_sigaction = OnSigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace lightship::python
