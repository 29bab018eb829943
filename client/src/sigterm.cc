#include "client/src/sigterm.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "lib/base/mutex.h"

namespace lightship::client {
namespace {

std::atomic<unsigned> signals = 0;
std::atomic<pid_t> watcher = 0;
base::Mutex watches_mutex;
int watches ABSL_GUARDED_BY(watches_mutex) = 0;

void OnSigterm(int signal) {
  if (getpid() == watcher) {
    ++signals;
    return;
  }
  // A forked child, such as a data loader, has nothing to drain.
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// Installs the handler `to`, unless the present one is something other than `from`.
void ReplaceHandler(sighandler_t from, sighandler_t to) {
  struct sigaction action = {};
  sigaction(SIGTERM, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler != from) return;
  action.sa_handler = to;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

SigtermWatch::SigtermWatch() : seen_(signals) {
  const base::MutexLock lock(watches_mutex);
  watcher = getpid();
  if (watches++ == 0) ReplaceHandler(SIG_DFL, OnSigterm);
}

SigtermWatch::~SigtermWatch() {
  const base::MutexLock lock(watches_mutex);
  if (--watches == 0) ReplaceHandler(OnSigterm, SIG_DFL);
}

bool SigtermWatch::signalled() const { return signals != seen_; }

}  // namespace lightship::client
