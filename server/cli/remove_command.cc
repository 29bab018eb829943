#include "server/cli/remove_command.h"

#include <iostream>
#include <set>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/validate.h"
#include "server/cli/operator_client.h"

namespace lightship::cli {
namespace {

constexpr Duration kPollInterval = std::chrono::milliseconds(100);

absl::StatusOr<v1::Selector> MakeSelector(const RemoveFlags& flags) {
  v1::Selector selector;
  selector.set_job(base::Trimmed(flags.job));
  selector.set_replica(base::Trimmed(flags.replica));
  selector.set_node(base::Trimmed(flags.node));
  RETURN_IF_ERROR(protocol::Validate(selector));
  return selector;
}

absl::StatusOr<OperatorClient> Connect(const RemoveFlags& flags) {
  const char* usual = flags.wait ? "10min" : "10s";
  const auto timeout = base::ParseDuration(flags.timeout.empty() ? usual : flags.timeout);
  RETURN_IF_ERROR(base::Annotate(timeout.status(), "--timeout"));
  return OperatorClient::Make(flags.address, flags.tls, flags.token_file, Clock::now() + *timeout);
}

std::string NameOf(const v1::Target& target) {
  return absl::StrCat("replica ", base::Quoted(target.replica()), " of job ",
                      base::Quoted(target.job()));
}

// Prints each warning once, though several targets and each poll may bring it. A job that goes on
// training names a later step each time, so a warning is known by its run and not by its text.
class WarningPrinter {
 public:
  void Print(const OperatorClient::Targets& targets) {
    for (const v1::Target& target : targets) {
      if (target.warning().empty() || !warned_.emplace(target.job(), target.run_id()).second)
        continue;
      std::cerr << "warning: job " << base::Quoted(target.job()) << ": "
                << base::Printable(target.warning()) << std::endl;
    }
  }

 private:
  std::set<std::pair<std::string, std::string>> warned_;
};

absl::Status Print(const v1::Selector& selector, const OperatorClient::Targets& targets,
                   const char* action) {
  for (const v1::Target& target : targets) std::cout << action << NameOf(target) << std::endl;
  if (!targets.empty()) return absl::OkStatus();
  if (!selector.replica().empty()) {
    return absl::NotFoundError(
        absl::StrCat("job ", base::Quoted(selector.job()), " has no live replica ",
                     base::Quoted(selector.replica()), "; check both names"));
  }
  std::cout << "no replica has a rank on node " << base::Quoted(selector.node()) << std::endl;
  return absl::OkStatus();
}

}  // namespace

absl::Status RunDrain(const RemoveFlags& flags) {
  ASSIGN_OR_RETURN(const v1::Selector selector, MakeSelector(flags));
  ASSIGN_OR_RETURN(OperatorClient client, Connect(flags));
  ASSIGN_OR_RETURN(OperatorClient::Targets targets, client.Drain(selector));
  RETURN_IF_ERROR(Print(selector, targets, "draining "));
  WarningPrinter warnings;
  warnings.Print(targets);
  if (!flags.wait || targets.empty()) return absl::OkStatus();

  // Poll by draining the same processes again, which also informs a leader that has taken over
  // meanwhile.
  v1::Selector same = selector;
  for (const v1::Target& target : targets)
    same.mutable_incarnations()->MergeFrom(target.incarnations());
  while (!targets.empty()) {
    std::this_thread::sleep_for(kPollInterval);
    if (client.expired()) {
      return absl::DeadlineExceededError(
          absl::StrCat(NameOf(targets[0]),
                       " has not left within --timeout, and is still draining. It leaves "
                       "when its step ends; `lightship evict` drops it at once"));
    }
    ASSIGN_OR_RETURN(targets, client.Drain(same));
    warnings.Print(targets);
  }
  std::cout << "all have left" << std::endl;
  return absl::OkStatus();
}

absl::Status RunEvict(const RemoveFlags& flags) {
  ASSIGN_OR_RETURN(const v1::Selector selector, MakeSelector(flags));
  ASSIGN_OR_RETURN(OperatorClient client, Connect(flags));
  ASSIGN_OR_RETURN(const OperatorClient::Targets targets, client.Evict(selector));
  RETURN_IF_ERROR(Print(selector, targets, "evicted "));
  WarningPrinter().Print(targets);
  return absl::OkStatus();
}

}  // namespace lightship::cli
