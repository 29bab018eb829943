#include "tests/support/trainer.h"

#include <sys/socket.h>

#include <csignal>
#include <future>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "tests/support/lines.h"
#include "tests/support/training_loop.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

class TrainerThread final : public Trainer {
 public:
  TrainerThread(Options options, Reporter report) {
    options.drain_on_sigterm = false;
    std::tie(ours_, theirs_) = SocketPair();
    exit_ = std::async(std::launch::async, [this, options, report = std::move(report)] {
      return Train([&] { return Connect(options); }, theirs_.get(), report);
    });
  }

  ~TrainerThread() override { Kill(); }

  void Send(const std::string& command) override { SendLine(ours_, command); }

  void Kill() override {
    const base::MutexLock lock(mutex_);
    killed_ = true;
    if (const std::shared_ptr<Manager> manager = manager_.lock()) manager->Close();
    if (ours_.valid()) shutdown(ours_.get(), SHUT_WR);  // Ends a pause.
  }

  bool running() override { return exit_.wait_for(Duration::zero()) != std::future_status::ready; }

  int Wait() override {
    Await("a trainer's thread to end", [this] { return !running(); });
    ours_ = net::Descriptor();
    theirs_ = net::Descriptor();
    return exit_.get();
  }

  ChildProcess& process() override { throw std::logic_error("this trainer is a thread"); }

 private:
  absl::StatusOr<std::shared_ptr<Manager>> Connect(const Options& options) {
    ASSIGN_OR_RETURN(std::shared_ptr<Manager> manager, Manager::Connect(options));
    const base::MutexLock lock(mutex_);
    if (killed_) manager->Close();
    manager_ = manager;
    return manager;
  }

  net::Descriptor ours_;
  net::Descriptor theirs_;
  base::Mutex mutex_;
  bool killed_ ABSL_GUARDED_BY(mutex_) = false;
  std::weak_ptr<Manager> manager_ ABSL_GUARDED_BY(mutex_);
  std::shared_future<int> exit_;  // Last, so that the thread is joined first.
};

class TrainerProcess final : public Trainer {
 public:
  explicit TrainerProcess(ChildProcess::Spec spec) : process_(std::move(spec)) {}

  void Send(const std::string& command) override { process_.Send(command); }
  void Kill() override { process_.Signal(SIGKILL); }
  bool running() override { return process_.running(); }
  int Wait() override { return process_.Wait(); }
  ChildProcess& process() override { return process_; }

 private:
  ChildProcess process_;
};

std::string Text(const std::string& value) { return value; }
std::string Text(int value) { return std::to_string(value); }
std::string Text(bool value) { return value ? "true" : "false"; }
std::string Text(absl::Duration value) { return absl::FormatDuration(value); }
std::string Text(HealMode value) {
  if (value == HealMode::kRolling) return "rolling";
  return value == HealMode::kBlocking ? "blocking" : "overlapped";
}

Environment EnvironmentFor(const Options& options, Environment environment) {
  const auto set = [&](const char* name, const auto& option) {
    if (option) environment[absl::StrCat("LIGHTSHIP_", name)] = Text(*option);
  };
  set("ADDRESS", options.address);
  set("JOB", options.job);
  set("RUN_ID", options.run_id);
  set("REPLICA", options.replica);
  set("NODE", options.node);
  set("RANK", options.rank);
  set("RANKS_PER_REPLICA", options.ranks_per_replica);
  set("MIN_REPLICAS", options.min_replicas);
  set("MAX_REPLICAS", options.max_replicas);
  set("BATCHES_PER_REPLICA", options.batches_per_replica);
  set("GLOBAL_BATCHES", options.global_batches);
  set("HEAL", options.heal);
  set("ADVERTISE", options.advertise);
  set("DATA_PORT", options.data_port);
  set("TOKEN", options.token);
  set("TOKEN_FILE", options.token_file);
  set("TLS_CA", options.tls_ca);
  set("TLS_CERT", options.tls_cert);
  set("TLS_KEY", options.tls_key);
  set("HEARTBEAT_TIMEOUT", options.heartbeat_timeout);
  set("STRAGGLER_TIMEOUT", options.straggler_timeout);
  set("RESTART_GRACE", options.restart_grace);
  set("LIGHTHOUSE_TIMEOUT", options.lighthouse_timeout);
  set("MAX_RETRIES", options.max_retries);
  set("AUDIT_EVERY", options.audit_every);
  set("DRAIN_ON_SIGTERM", options.drain_on_sigterm);
  return environment;
}

}  // namespace

std::unique_ptr<Trainer> StartTrainerThread(Options options, Reporter report) {
  return std::make_unique<TrainerThread>(std::move(options), std::move(report));
}

std::unique_ptr<Trainer> StartTrainerProcess(const Options& options, Reporter report,
                                             Environment environment,
                                             std::vector<std::string> launcher) {
  launcher.emplace_back(LIGHTSHIP_TEST_TRAINER);
  return std::make_unique<TrainerProcess>(ChildProcess::Spec{
      .command = std::move(launcher),
      .environment = EnvironmentFor(options, std::move(environment)),
      .label = absl::StrCat(options.replica.value_or("trainer"), "/", options.rank.value_or(0)),
      .consume =
          [report = std::move(report)](const std::string& line) {
            const std::optional<Event> event = Event::Parse(line);
            if (event) report(*event);
            return event.has_value();
          },
  });
}

}  // namespace lightship::test
