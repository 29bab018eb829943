#include "server/cli/remove_command.h"

#include <iostream>
#include <set>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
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

// An empty node is no error, but a name that the ranks do not go by would look just the same.
template <typename Response>
void ReportEmptyNode(const std::string& node, const Response& response) {
  std::cout << "no replica has a rank on node " << base::Quoted(node) << std::endl;
  if (response.other_nodes().empty()) return;
  std::cerr
      << "warning: the ranks are on nodes such as "
      << base::Printable(absl::StrJoin(response.other_nodes(), ", "))
      << ". A rank's node is its LIGHTSHIP_NODE, or else its sidecar's --node or its host name"
      << std::endl;
}

template <typename Response>
absl::Status Print(const v1::Selector& selector, const Response& response, const char* action) {
  for (const v1::Target& target : response.targets()) {
    std::cout << action << NameOf(target) << std::endl;
  }
  if (!response.targets().empty()) return absl::OkStatus();
  if (!selector.replica().empty()) {
    const std::string& node = selector.node();
    return absl::NotFoundError(
        absl::StrCat("job ", base::Quoted(selector.job()), " has no live replica ",
                     base::Quoted(selector.replica()),
                     node.empty() ? "; check both names"
                                  : " on node " + base::Quoted(node) + "; check the names"));
  }
  ReportEmptyNode(selector.node(), response);
  return absl::OkStatus();
}

constexpr const char* kUnstored =
    "the lighthouse has not been able to store this within --timeout. It holds, but a failover "
    "would forget it; see `lightship status` for the store's trouble";

}  // namespace

absl::Status RunDrain(const RemoveFlags& flags) {
  ASSIGN_OR_RETURN(const v1::Selector selector, MakeSelector(flags));
  ASSIGN_OR_RETURN(OperatorClient client, Connect(flags));
  ASSIGN_OR_RETURN(v1::DrainResponse response, client.Drain(selector));
  RETURN_IF_ERROR(Print(selector, response, "draining "));
  WarningPrinter warnings;
  warnings.Print(response.targets());
  if (response.targets().empty()) return absl::OkStatus();

  // Poll by draining the same processes again, which also informs a leader that has taken over
  // before the request was stored.
  v1::Selector same = selector;
  for (const v1::Target& target : response.targets())
    same.mutable_incarnations()->MergeFrom(target.incarnations());
  while (flags.wait ? !response.targets().empty() : response.unstored()) {
    std::this_thread::sleep_for(kPollInterval);
    if (client.expired() && !flags.wait) {
      std::cerr << "warning: " << kUnstored << std::endl;
      return absl::OkStatus();
    }
    if (client.expired()) {
      return absl::DeadlineExceededError(
          absl::StrCat(NameOf(response.targets(0)),
                       " has not left within --timeout, and is still draining. It leaves "
                       "when its step ends; `lightship evict` drops it at once"));
    }
    ASSIGN_OR_RETURN(response, client.Drain(same));
    warnings.Print(response.targets());
  }
  if (flags.wait) std::cout << "all have left" << std::endl;
  return absl::OkStatus();
}

absl::Status RunEvict(const RemoveFlags& flags) {
  ASSIGN_OR_RETURN(const v1::Selector selector, MakeSelector(flags));
  ASSIGN_OR_RETURN(OperatorClient client, Connect(flags));
  ASSIGN_OR_RETURN(const v1::EvictResponse response, client.Evict(selector));
  RETURN_IF_ERROR(Print(selector, response, "evicted "));
  WarningPrinter().Print(response.targets());
  return absl::OkStatus();
}

absl::Status RunCordon(const RemoveFlags& flags, bool cordoned) {
  v1::SetCordonRequest request;
  request.set_node(base::Trimmed(flags.node));
  request.set_cordoned(cordoned);
  RETURN_IF_ERROR(protocol::ValidateNode(request.node()));
  ASSIGN_OR_RETURN(OperatorClient client, Connect(flags));
  ASSIGN_OR_RETURN(v1::SetCordonResponse response, client.SetCordon(request));
  const bool changed = response.changed();
  while (response.unstored()) {
    std::this_thread::sleep_for(kPollInterval);
    if (client.expired()) return absl::DeadlineExceededError(kUnstored);
    ASSIGN_OR_RETURN(response, client.SetCordon(request));
  }
  const char* outcome = cordoned ? (changed ? " is cordoned" : " was cordoned already")
                                 : (changed ? " is uncordoned" : " was not cordoned");
  std::cout << "node " << base::Quoted(request.node()) << outcome << std::endl;
  if (!cordoned) return absl::OkStatus();
  for (const v1::Target& target : response.targets()) {
    std::cout << NameOf(target) << " has a rank there; `lightship drain` makes it leave"
              << std::endl;
  }
  if (response.targets().empty()) ReportEmptyNode(request.node(), response);
  return absl::OkStatus();
}

}  // namespace lightship::cli
