#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "lightship/lightship.h"
#include "tests/nccl/gpu.h"
#include "tests/support/child_process.h"

namespace lightship::test {

// One trainer of a test, in a process of its own, as NCCL needs. It throws on an error.
class Rank {
 public:
  Rank(int replica, Options options, std::string folder)
      : replica(replica), options(std::move(options)), folder_(std::move(folder)) {}

  // Connects at the first call, with `options` as they are then.
  Manager& manager();
  ProcessGroup& lane() { return manager().process_group(); }

  void Begin();
  // Commits empty steps until it is in one with this many contributors.
  void Assemble(int replicas);
  bool Commit();
  // The same for a rank that has a GradientSync. It returns between steps, after some of that
  // quorum.
  void Assemble(int replicas, GradientSync& sync);

  // Lets one rank of a test wait for a word from another.
  void Announce(const std::string& text) const;
  void AwaitAnnouncement(const std::string& text) const;
  // Waits until the first `replicas` have all got here. A rank that fails or leaves any sooner can
  // have a collective cancelled on the others that it has itself finished.
  void Meet(const std::string& place, int replicas) const;

  const int replica;  // From 0, and named a, b and so on.
  Options options;

 private:
  std::string folder_;
  std::unique_ptr<Manager> manager_;
};

struct RankSetup {
  int replicas = 2;
  // Unless these say otherwise, min_replicas is all of them.
  Options options;
  // By replica: an exit code other than 0, or minus the fatal signal, and a line of its output.
  std::map<int, std::pair<int, std::string>> endings;
  Environment environment;
};

// Starts a lighthouse, and the current test again for each rank. In those it runs `body`, so a test
// may call this only once.
void RunRanks(const RankSetup& setup, const std::function<void(Rank&)>& body);

enum class Route : uint8_t { kHost, kStaged, kNccl };

// For what must hold wherever the tensors are, and however they travel.
class OnEveryRoute : public testing::TestWithParam<Route> {
 protected:
  bool on_gpu() const { return GetParam() != Route::kHost; }
  bool by_nccl() const { return GetParam() == Route::kNccl; }
  Array Place(Values values) const { return {std::move(values), on_gpu()}; }

  // Also checks that NCCL was used if it should have been, and otherwise not. Replicas that
  // end early must be the last ones.
  void Run(RankSetup setup, const std::function<void(Rank&)>& body) const;
};

std::string NameOfRoute(const testing::TestParamInfo<Route>& route);

#define RUN_ON_EVERY_ROUTE(suite)                                                                \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Route::kHost, Route::kStaged, Route::kNccl), \
                           NameOfRoute)

}  // namespace lightship::test
