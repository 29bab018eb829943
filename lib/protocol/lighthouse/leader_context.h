#pragma once

#include <cstdint>

#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"
#include "lib/protocol/lighthouse/config.h"
#include "lib/protocol/lighthouse/orders.h"

namespace lightship::protocol {

// What all the jobs of one lighthouse share: its term, the time, the operators' orders, and the
// effects that are waiting for the driver.
struct LeaderContext {
  // The birth number that the next new process will get. It starts with the term, so births are
  // ordered across lighthouses.
  uint64_t next_birth() const { return (term << 32) + births + 1; }

  // Equal cancels in a row become one Send.
  void Post(Send send);

  // These do nothing for SessionId::kNone. The last two send one message and then hang up.
  void Hangup(SessionId session);
  void Dismiss(SessionId session, const v1::Dismissal& dismissal);
  void Redirect(SessionId session, v1::Redirect redirect);

  LighthouseConfig config;
  Effects effects;
  Time now;  // By the AwakeClock, so it stands still while the process is frozen.
  uint64_t term = 0;
  uint64_t leader = 0;  // This process's random identifier.
  uint64_t births = 0;  // How many birth numbers this term has given out.
  uint64_t events = 0;  // How many events of jobs have been given a key.
  bool store_healthy = true;
  Orders orders;
};

}  // namespace lightship::protocol
