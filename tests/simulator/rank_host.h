#pragma once

#include <functional>
#include <string>

#include "lib/protocol/rank/rank.h"
#include "tests/simulator/checker.h"
#include "tests/simulator/network.h"

namespace lightship::sim {

// The background thread of a trainer process: it keeps the production state machine connected and
// ticking, whatever the training thread is doing.
class RankHost : public Client {
 public:
  RankHost(World& world, Network& network, const v1::Hello& identity, Duration lighthouse_timeout,
           Machines machine);

  const protocol::Rank& rank() const { return rank_; }
  // 0 until the rank has been welcomed.
  uint64_t birth() const { return birth_; }
  // A lighthouse has told it that its epoch was wiped from the store.
  bool forgotten() const { return forgotten_; }

  void BreakStream(bool rank_gone);

  void OnMessage(const v1::LighthouseMessage& message) override;
  void OnStreamClosed() override;

 protected:
  void Connect();
  void Tick();
  // Carries out the rank's effects. Must follow every input.
  void Flush();
  void Disconnect(bool silently);

  virtual void OnSent(const v1::Report& report, uint64_t term) = 0;
  virtual void OnCancelLane(const absl::Status& why) = 0;
  virtual void OnCancelReplica(const absl::Status& why) = 0;
  // Something may have changed for the training thread.
  virtual void OnNews() = 0;

  World& world_;
  protocol::Rank rank_;

 private:
  void Reconnect();

  Network& network_;
  Stream* stream_ = nullptr;
  std::string redirect_;
  uint64_t stream_term_ = 0;
  uint64_t birth_ = 0;
  bool forgotten_ = false;
};

}  // namespace lightship::sim
