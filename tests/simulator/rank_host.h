#pragma once

#include <string>
#include <vector>

#include "lib/protocol/rank/rank.h"
#include "tests/simulator/checker.h"
#include "tests/simulator/uplink.h"

namespace lightship::sim {

// Where a rank runs, and the addresses of the sidecar and lighthouses that it is given.
struct Placement {
  Machines machine = 0;
  std::vector<std::string> addresses;
};

// The background thread of a trainer process: it keeps the production state machine connected and
// ticking, whatever the training thread is doing.
class RankHost : public Process, private Uplink::Listener {
 public:
  RankHost(World& world, Network& network, const v1::Hello& identity, Duration lighthouse_timeout,
           const Placement& placement);

  const protocol::Rank& rank() const { return rank_; }
  // 0 until the rank has been welcomed.
  uint64_t birth() const { return birth_; }
  // A lighthouse has told it that its epoch was wiped from the store.
  bool forgotten() const { return forgotten_; }

  // The last epoch whose ending a lighthouse could not tell it, or 0.
  uint64_t unknown_epoch() const { return unknown_epoch_; }

  void BreakStream(bool rank_gone) { uplink_.Break(rank_gone); }

 protected:
  void Connect() { uplink_.Open(); }
  void Tick();
  // Carries out the rank's effects. Must follow every input.
  void Flush();
  void Disconnect(bool silently);

  virtual void OnSent(const v1::Report& report, uint64_t term) = 0;
  virtual void OnCancelLane(const absl::Status& why) = 0;
  virtual void OnCancelReplica(const absl::Status& why) = 0;
  virtual void OnLinkTest(const v1::LinkTest& test) = 0;
  // Something may have changed for the training thread.
  virtual void OnNews() = 0;

  World& world_;
  protocol::Rank rank_;

 private:
  void OnOpening() override;
  void OnDelivery(const v1::Delivery& delivery) override;
  void OnClosed() override;

  Network& network_;
  Uplink uplink_;
  bool released_;  // It stands for a trainer of the first release, whose reports say less.
  uint64_t stream_term_ = 0;
  uint64_t birth_ = 0;
  bool forgotten_ = false;
  uint64_t unknown_epoch_ = 0;
};

}  // namespace lightship::sim
