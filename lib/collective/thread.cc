#include "lib/collective/thread.h"

#include <pthread.h>

#include <cstdlib>
#include <system_error>

#include "lib/base/clock.h"
#include "lib/base/log.h"

namespace lightship::collective {

std::thread StartThread(const char* name, const std::function<void()>& body) {
  const Time deadline = Clock::now() + std::chrono::seconds(1);
  while (true) {
    try {
      return std::thread([name, body] {
        pthread_setname_np(pthread_self(), name);
        body();
      });
    } catch (const std::system_error& error) {
      if (Clock::now() >= deadline) {
        base::Log(base::LogLevel::kError, "cannot start a thread (", error.what(),
                  "); raise the limit on processes (ulimit -u, or the container's pids limit)");
        std::abort();
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace lightship::collective
