#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "lib/protocol/lighthouse/lighthouse.h"
#include "server/store/store.h"

namespace lightship::test {

// A lighthouse's state machine on a real store, and one job whose ranks are only the messages that
// their sidecars would send. That is light enough for 131,072 ranks. Each node has 8.
class PuppetJob {
 public:
  using Fill = std::function<void(v1::Report& report, uint32_t replica, uint32_t rank)>;

  // Returns once a quorum of all has formed. `store` must outlive this.
  PuppetJob(server::Store& store, uint32_t replicas, uint32_t ranks);

  // Every live rank reports through its node, which merges what is alike: a yes on `round` of the
  // latest epoch that it has heard of, or a request for the next. They return once the lighthouse
  // has done what follows.
  void Vote(uint64_t round, const Fill& fill = nullptr);
  void Join();
  void KillLastReplica();

  // Starts another lighthouse, at which the ranks arrive in a seeded order, as they did at the
  // first. `fill` may change their Hellos.
  void FailOver(const std::function<void(v1::Hello&)>& fill = nullptr);

  // What the lighthouse has sent since the last call.
  std::vector<protocol::Send> TakeSends() { return std::exchange(sends_, {}); }
  const v1::Plan& plan() const { return plan_; }
  const v1::Verdict& verdict() const { return verdict_; }
  std::string stored() const;

 private:
  void Report(v1::Report common, const Fill& fill);
  void Settle();
  void Pass(Duration time);

  server::Store& store_;
  uint32_t replicas_;
  const uint32_t ranks_;
  std::mt19937_64 random_{1};
  Time now_;
  std::optional<protocol::Lighthouse> lighthouse_;
  std::vector<uint64_t> births_;  // A rank's session is its index here, plus 1.
  v1::Welcome welcome_;
  v1::Plan plan_;
  v1::Verdict verdict_;
  std::vector<protocol::Send> sends_;
};

}  // namespace lightship::test
