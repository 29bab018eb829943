#include "server/cli/read_command.h"

#include <unistd.h>

#include <iostream>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/validate.h"
#include "server/cli/operator_client.h"
#include "server/cli/status_text.h"
#include "server/monitor/event_history.h"
#include "server/monitor/json.h"

namespace lightship::cli {
namespace {

constexpr Duration kStatusInterval = std::chrono::seconds(1);
constexpr Duration kEventsInterval = std::chrono::milliseconds(250);
// How long --watch holds an event back for its cost to be known.
constexpr Duration kWaitForCost = std::chrono::seconds(3);
constexpr const char* kClearScreen = "\x1b[H\x1b[2J";

absl::StatusOr<std::string> JobName(const ReadFlags& flags) {
  std::string job = base::Trimmed(flags.job);
  if (!job.empty()) RETURN_IF_ERROR(protocol::ValidateName("--job", job));
  return job;
}

// Calls `show` once, or for ever with --watch.
absl::Status Repeat(const ReadFlags& flags, Duration interval,
                    const std::function<absl::Status(OperatorClient&)>& show) {
  const absl::StatusOr<Duration> timeout = base::ParseDuration(flags.timeout);
  RETURN_IF_ERROR(base::Annotate(timeout.status(), "--timeout"));
  ASSIGN_OR_RETURN(OperatorClient client,
                   OperatorClient::Make(flags.address, flags.tls, flags.token_file, kNever));
  for (;; std::this_thread::sleep_for(interval)) {
    client.set_deadline(Clock::now() + *timeout);
    const absl::Status shown = show(client);
    if (!std::cout.flush()) return absl::UnavailableError("cannot write to standard output");
    if (!flags.watch || (!shown.ok() && !absl::IsUnavailable(shown))) return shown;
    if (!shown.ok()) std::cerr << base::Printable(shown.message()) << "; still trying\n";
  }
}

// Prints each event once, in order.
class EventPrinter {
 public:
  EventPrinter(const ReadFlags& flags, const std::string& job) : flags_(flags) {
    request_.set_job(job);
    request_.set_limit(flags.limit);
  }

  absl::Status PrintNew(OperatorClient& client) {
    ASSIGN_OR_RETURN(const v1::ListEventsResponse response, client.Events(request_));
    if (std::exchange(source_, response.source()) != response.source() && request_.after_id() > 0) {
      // Another lighthouse leads now, and numbers its events afresh.
      request_.set_after_id(0);
      first_seen_.clear();
      return PrintNew(client);
    }
    const Time now = Clock::now();
    for (const v1::Event& event : response.events()) first_seen_.try_emplace(event.id(), now);
    for (const v1::Event& event : response.events()) {
      if (flags_.watch && event.pending() && now - first_seen_[event.id()] < kWaitForCost) break;
      std::cout << (flags_.json ? monitor::ToJson(event) : EventLine(event, request_.job().empty()))
                << "\n";
      request_.set_after_id(event.id());
    }
    first_seen_.erase(first_seen_.begin(), first_seen_.upper_bound(request_.after_id()));
    // --limit applies only to past events. Every new event is printed.
    if (request_.after_id() > 0) request_.set_limit(monitor::EventHistory::kMostEvents);
    return absl::OkStatus();
  }

 private:
  const ReadFlags& flags_;
  v1::ListEventsRequest request_;
  uint64_t source_ = 0;
  std::map<uint64_t, Time> first_seen_;
};

}  // namespace

absl::Status RunStatus(const ReadFlags& flags) {
  v1::GetStatusRequest request;
  ASSIGN_OR_RETURN(*request.mutable_job(), JobName(flags));
  const bool redraw = flags.watch && isatty(STDOUT_FILENO) != 0;
  return Repeat(flags, kStatusInterval, [&](OperatorClient& client) {
    ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.Status(request));
    if (status.jobs().empty() && !request.job().empty() && !flags.watch) {
      return absl::NotFoundError(
          absl::StrCat("the lighthouse has no job ", base::Quoted(request.job()),
                       "; leave out --job to list those that have had a rank lately"));
    }
    if (flags.json) {
      std::cout << monitor::ToJson(status) << "\n";
    } else {
      std::cout << (redraw ? kClearScreen : "") << StatusText(status)
                << (flags.watch && !redraw ? "\n" : "");
    }
    return absl::OkStatus();
  });
}

absl::Status RunEvents(const ReadFlags& flags) {
  ASSIGN_OR_RETURN(const std::string job, JobName(flags));
  if (flags.limit < 1) return absl::InvalidArgumentError("--limit must be at least 1");
  EventPrinter printer(flags, job);
  return Repeat(flags, kEventsInterval,
                [&](OperatorClient& client) { return printer.PrintNew(client); });
}

}  // namespace lightship::cli
