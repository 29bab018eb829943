#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lightship/options.h"
#include "tests/support/child_process.h"
#include "tests/support/event.h"

namespace lightship::test {

// One running rank of the test trainer. Destruction kills it.
class Trainer {
 public:
  virtual ~Trainer() = default;

  virtual void Send(const std::string& command) = 0;

  // SIGKILL for a process. On a thread, Close, which looks the same to the rest of the job.
  virtual void Kill() = 0;

  virtual bool running() = 0;

  // Returns the exit code, or minus the fatal signal, once all its events have been reported.
  virtual int Wait() = 0;

  // Throws for a thread.
  virtual ChildProcess& process() = 0;
};

// Each waits for a Script's commands. `report` is called on a background thread.
using Reporter = std::function<void(const Event&)>;
std::unique_ptr<Trainer> StartTrainerThread(Options options, Reporter report);
std::unique_ptr<Trainer> StartTrainerProcess(const Options& options, Reporter report,
                                             Environment environment = {},
                                             std::vector<std::string> launcher = {});

}  // namespace lightship::test
