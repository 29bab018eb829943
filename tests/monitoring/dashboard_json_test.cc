// The JSON behind the dashboard, for values that JSON cannot hold as they are.
#include <gmock/gmock.h>

#include <future>
#include <limits>
#include <nlohmann/json.hpp>

#include "server/dashboard/dashboard.h"
#include "server/dashboard/timeline_json.h"
#include "server/monitor/json.h"

namespace lightship::server {
namespace {

using nlohmann::json;
using Limits = std::numeric_limits<double>;

TEST(DashboardJsonTest, TheTimelineHasNullForFiguresThatAreUnknownOrNotFinite) {
  const Time start = Time() + std::chrono::hours(1);
  monitor::EventHistory events;
  monitor::JobHistory job(events, start);
  job.OnCommit(
      {.metrics = {{"loss", Limits::quiet_NaN()}, {"norm", Limits::infinity()}, {"rate", 0.5}}},
      start);
  job.OnStatus(
      {.replicas = {{.name = "a\"\n", .role = protocol::ReplicaStatus::Role::kContributing}}},
      start);
  const json timeline =
      TimelineJson(job, /*window=*/0, start + std::chrono::microseconds(1'234'400));
  EXPECT_EQ(json::parse(monitor::DumpJson(timeline)), json::parse(R"({
    "window": 60, "width": 0.25, "names": ["loss", "norm", "rate"],
    "buckets": [[1.234, 1, 0, null, null, null, null, 0.5]],
    "rows": [["a\"\n", [[1.234, "contributing"]]]]})"));
}

TEST(DashboardJsonTest, TheViewKeepsProtobufsSpellingOfNumbers) {
  monitor::Monitor monitor;
  monitor.OnTick(Clock::now(), [] {
    return monitor::Snapshot{.term = 1,
                             .jobs = {{.id = {"llm"},
                                       .step = 7,
                                       .metrics = {{"big", Limits::max()},
                                                   {"loss", Limits::quiet_NaN()},
                                                   {"norm", -Limits::infinity()}}}}};
  });
  std::promise<void> caught_up;
  ASSERT_TRUE(monitor.Post([&] { caught_up.set_value(); }));
  caught_up.get_future().wait();

  const Dashboard dashboard = {.monitor = monitor,
                               .authorize = [](const std::string&) { return monitor::Scope{}; }};
  const json view = json::parse(dashboard({.method = "GET", .path = "/api/view"}).value().body);
  EXPECT_EQ(view.at("job").at("step"), "7");
  EXPECT_EQ(view.at("job").at("metrics"),
            json({{"big", Limits::max()}, {"loss", "NaN"}, {"norm", "-Infinity"}}));
  EXPECT_EQ(view.at("timeline").at("buckets"), json::array());
}

TEST(DashboardJsonTest, BytesThatAreNotUtf8AreReplaced) {
  EXPECT_EQ(monitor::DumpJson(json("\xff \u00e9")), "\"\ufffd \u00e9\"");
}

}  // namespace
}  // namespace lightship::server
