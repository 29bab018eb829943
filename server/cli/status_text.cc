#include "server/cli/status_text.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "lib/base/text.h"
#include "lib/protocol/common/heal_text.h"
#include "server/monitor/short_names.h"

namespace lightship::cli {
namespace {

using Row = std::vector<std::string>;

Duration FromSeconds(double seconds) { return absl::ToChronoNanoseconds(absl::Seconds(seconds)); }
std::string Span(double seconds) { return base::FormatDuration(FromSeconds(seconds)); }
// Rounded down, so that only a job that has lost nothing has a goodput of 100%.
std::string Percent(double share) {
  return absl::StrFormat("%.1f%%", std::floor(1000 * share) / 10);
}
std::string Spoken(auto enumerator) {
  return absl::StrReplaceAll(monitor::ShortName(enumerator), {{"_", " "}});
}

std::string Title(const std::string& job, const std::string& run_id) {
  return run_id.empty() ? job : absl::StrCat(job, " (run ", run_id, ")");
}

// The number of UTF-8 characters in `text`.
size_t Columns(const std::string& text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
}

std::string Table(std::vector<Row> rows) {
  std::vector<size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = base::Printable(row[i]);
      widths[i] = std::max(widths[i], Columns(row[i]));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text.append(row[i]).append(widths[i] + 2 - Columns(row[i]), ' ');
    }
    absl::StripTrailingAsciiWhitespace(&text);
    text += '\n';
  }
  return text;
}

std::string StateOf(const v1::JobStatus& job) {
  const std::string state = Spoken(job.state());
  return job.state() == v1::JobStatus::STATE_STALLED ? state + " for " + Span(job.idle_seconds())
                                                     : state;
}

// A lighthouse that cannot load a job's record knows neither its settings nor its step.
bool HasRecord(const v1::JobStatus& job) { return job.ranks_per_replica() > 0; }

// Names the slow replicas and what they cost. Empty if there is none.
std::string SlowNote(const v1::JobStatus& job) {
  const auto& slow = job.slow_replicas();
  if (slow.empty()) return "";
  return absl::StrFormat("%s %s slow, and the others wait for %.0f%% of each step",
                         base::ListOf({slow.begin(), slow.end()}), slow.size() == 1 ? "is" : "are",
                         100 * job.slow_cost());
}

std::string JobsTable(const v1::GetStatusResponse& status) {
  std::vector<Row> rows = {{"JOB", "STATE", "STEP", "QUORUM", "STEP TIME", "GOODPUT", "CAUSE"}};
  for (const v1::JobStatus& job : status.jobs()) {
    rows.push_back({Title(job.job(), job.run_id()), StateOf(job),
                    HasRecord(job) ? absl::StrCat(job.step()) : "-", absl::StrCat(job.quorum()),
                    job.step_seconds() > 0 ? Span(job.step_seconds()) : "-",
                    job.commits() > 0 ? Percent(job.goodput()) : "-",
                    job.cause().empty() ? SlowNote(job) : job.cause()});
  }
  return Table(std::move(rows));
}

std::string RoleText(const v1::ReplicaStatus& replica) {
  return absl::StrCat(Spoken(replica.role()), replica.hot() ? ", hot" : "",
                      replica.rolling() ? ", rolling" : "", replica.draining() ? ", draining" : "",
                      replica.cordoned() ? ", cordoned" : "");
}

std::string HealText(const v1::ReplicaStatus& replica) {
  if (!replica.has_heal()) return "-";
  const v1::HealStatus& heal = replica.heal();
  protocol::HealStatus figures{.bytes = heal.bytes(),
                               .done = heal.done_bytes(),
                               .total = heal.total_bytes(),
                               .bytes_per_second = heal.bytes_per_second()};
  if (heal.has_seconds_left()) figures.left = FromSeconds(heal.seconds_left());
  return protocol::DescribeHealSoFar(figures);
}

std::string ReplicasTable(const v1::JobStatus& job) {
  std::vector<Row> rows = {{"REPLICA", "NODE", "ROLE", "RANKS", "STEP", "HEARTBEAT", "VOTES LATE",
                            "BATCHES", "BATCH TIME"}};
  const bool heals = std::ranges::any_of(job.replicas(), &v1::ReplicaStatus::has_heal);
  if (heals) rows.back().emplace_back("HEAL");
  for (const v1::ReplicaStatus& replica : job.replicas()) {
    const bool votes = replica.role() == v1::ReplicaStatus::ROLE_CONTRIBUTING;
    std::string pace = replica.batch_seconds() > 0 ? Span(replica.batch_seconds()) : "-";
    if (replica.slowdown() > 0) absl::StrAppendFormat(&pace, " (slow: %.1fx)", replica.slowdown());
    rows.push_back({replica.name(), replica.node().empty() ? "-" : replica.node(),
                    RoleText(replica),
                    absl::StrCat(replica.ranks_alive(), "/", job.ranks_per_replica()),
                    replica.ranks_alive() > 0 ? absl::StrCat(replica.step()) : "-",
                    Span(replica.heartbeat_seconds()) + " ago",
                    votes ? absl::StrFormat("%.1f ms", replica.lateness_seconds() * 1000) : "-",
                    replica.batches() > 0 ? absl::StrCat(replica.batches()) : "-", pace});
    if (heals) rows.back().push_back(HealText(replica));
  }
  return Table(std::move(rows));
}

std::string JobDetails(const v1::JobStatus& job) {
  std::vector<std::string> lines = {
      absl::StrCat("job ", Title(job.job(), job.run_id()), ": ", StateOf(job),
                   HasRecord(job) ? absl::StrCat(", at step ", job.step()) : "")};
  if (!job.cause().empty()) lines.push_back("cause: " + job.cause());
  if (!job.slow_replicas().empty()) lines.push_back(SlowNote(job));
  if (HasRecord(job)) {
    lines.push_back(absl::StrCat("epoch ", job.epoch(), ", quorum of ", job.quorum(), " (at least ",
                                 job.min_replicas(), ")"));
  }
  if (const uint32_t spares = job.hot_spares(); spares > 0) {
    absl::StrAppend(&lines.back(), ", ", spares, spares == 1 ? " hot spare" : " hot spares");
  }
  if (job.rolling() > 0) absl::StrAppend(&lines.back(), ", ", job.rolling(), " rolling in");
  if (job.step_seconds() > 0)
    absl::StrAppend(&lines.back(), ", ", Span(job.step_seconds()), " a step");
  if (job.commits() > 0) {
    lines.push_back(absl::StrCat("commits ", job.commits(), ", aborts ", job.aborts(),
                                 ", time lost ", Span(job.lost_seconds()), ", goodput ",
                                 Percent(job.goodput())));
  }
  std::string metrics;
  for (const auto& [name, value] :
       std::map<std::string, double>(job.metrics().begin(), job.metrics().end())) {
    absl::StrAppend(&metrics, metrics.empty() ? "" : ", ", name, " ", value);
  }
  if (!metrics.empty()) lines.push_back(metrics);
  std::string text;
  for (const std::string& line : lines) absl::StrAppend(&text, base::Printable(line), "\n");
  return HasRecord(job) ? absl::StrCat(text, "\n", ReplicasTable(job)) : text;
}

}  // namespace

std::string StatusText(const v1::GetStatusResponse& status) {
  std::string text;
  if (!status.store_error().empty()) {
    text = absl::StrCat("the store is failing: ", base::Printable(status.store_error()), "\n\n");
  }
  if (!status.cordoned_nodes().empty()) {
    absl::StrAppend(&text, "cordoned nodes: ",
                    base::Printable(absl::StrJoin(status.cordoned_nodes(), ", ")), "\n\n");
  }
  if (status.jobs().empty()) return text + "no jobs\n";
  const auto brief = [](const v1::JobStatus& job) { return job.replicas().empty(); };
  if (std::ranges::all_of(status.jobs(), brief)) return text + JobsTable(status);
  for (const v1::JobStatus& job : status.jobs()) {
    absl::StrAppend(&text, &job == &status.jobs(0) ? "" : "\n", JobDetails(job));
  }
  return text;
}

std::string EventLine(const v1::Event& event, bool with_job) {
  absl::Time time;
  const std::string when =
      absl::ParseTime(absl::RFC3339_full, event.time(), &time, nullptr)
          ? absl::FormatTime("%Y-%m-%d %H:%M:%E3S", time, absl::LocalTimeZone())
          : event.time();
  std::string line = absl::StrFormat("%s  %-10s  ", when, Spoken(event.kind()));
  if (with_job && !event.job().empty())
    absl::StrAppend(&line, Title(event.job(), event.run_id()), ": ");
  line += event.text();
  if (event.has_heal()) {
    const v1::Heal& heal = event.heal();
    const auto is_donor = [&](const std::string& name) { return name == heal.donor(); };
    if (std::ranges::all_of(heal.donors(), is_donor))
      absl::StrAppend(&line, " at ", heal.address());
    const std::string figures =
        protocol::DescribeTransfer({.bytes = heal.bytes(),
                                    .total = heal.total_bytes(),
                                    .elapsed = FromSeconds(heal.seconds())});
    if (!figures.empty()) absl::StrAppend(&line, ": ", figures);
  }
  if (event.has_cost_seconds()) {
    absl::StrAppend(&line, " [cost ", Span(event.cost_seconds()), event.pending() ? " so far" : "",
                    "]");
  }
  return base::Printable(line);
}

}  // namespace lightship::cli
