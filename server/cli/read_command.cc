#include "server/cli/read_command.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <iostream>
#include <map>
#include <set>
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
    ASSIGN_OR_RETURN(v1::ListEventsResponse response, client.Events(request_));
    if (std::exchange(source_, response.source()) != response.source() && request_.after_id() > 0) {
      // Another lighthouse leads now, and numbers its events afresh.
      request_.set_after_id(0);
      first_seen_.clear();
      too_old_ = earliest_;
      return PrintNew(client);
    }
    if (!flags_.watch) {
      // A new leader learns of a job's earlier events after some of its own.
      auto& events = *response.mutable_events();
      std::stable_sort(
          events.pointer_begin(), events.pointer_end(),
          [](const v1::Event* a, const v1::Event* b) { return a->time() < b->time(); });
    }
    const Time now = Clock::now();
    for (const v1::Event& event : response.events()) first_seen_.try_emplace(event.id(), now);
    for (const v1::Event& event : response.events()) {
      if (flags_.watch && event.pending() && now - first_seen_[event.id()] < kWaitForCost) break;
      request_.set_after_id(event.id());
      if (!IsNews(event)) continue;
      std::cout << (flags_.json ? monitor::ToJson(event) : EventLine(event, request_.job().empty()))
                << "\n";
    }
    first_seen_.erase(first_seen_.begin(), first_seen_.upper_bound(request_.after_id()));
    // --limit applies only to past events. Every new event is printed.
    if (request_.after_id() > 0) request_.set_limit(monitor::EventHistory::kMostEvents);
    return absl::OkStatus();
  }

 private:
  // False for an event that a new leader has from its predecessor, if it has been printed or was
  // beyond --limit.
  bool IsNews(const v1::Event& event) {
    if (event.key() != 0) {
      if (event.time() < too_old_ || !printed_.insert(event.key()).second) return false;
      printed_in_order_.push_back(event.key());
    }
    if (printed_in_order_.size() > monitor::EventHistory::kMostEvents) {
      printed_.erase(printed_in_order_.front());
      printed_in_order_.pop_front();
    }
    if (earliest_.empty() || event.time() < earliest_) earliest_ = event.time();
    return true;
  }

  const ReadFlags& flags_;
  v1::ListEventsRequest request_;
  uint64_t source_ = 0;
  std::map<uint64_t, Time> first_seen_;
  std::set<uint64_t> printed_;  // By key.
  std::deque<uint64_t> printed_in_order_;
  std::string earliest_;  // The earliest time printed, and what that was at the last failover.
  std::string too_old_;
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
