#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/mutex.h"
#include "tests/support/loopback.h"

namespace lightship::test {

// Forwards connections to a port on 127.0.0.1, and breaks them on request. Thread-safe.
class TcpProxy {
 public:
  enum class Direction : uint8_t { kToTarget, kFromTarget };

  explicit TcpProxy(uint16_t target_port);
  // `pick` gives the port for each new connection, and is called on a background thread.
  explicit TcpProxy(std::function<uint16_t()> pick);
  ~TcpProxy();

  std::string address() const { return listener_.address(); }

  // Each connection, open or yet to come, passes this many more bytes in that direction. Then
  // StallAfter holds back the rest, and CutAfter resets the connection.
  void StallAfter(Direction direction, uint64_t bytes);
  void CutAfter(Direction direction, uint64_t bytes);

  // Limits each connection's speed.
  void Throttle(Direction direction, uint64_t bytes_per_second);

  // Undoes the three above.
  void Restore();

  // Flips a bit in the byte at this offset of the first connection to pass it in that direction.
  void ChangeByteAt(Direction direction, uint64_t offset);
  bool changed_a_byte() const;

  // From now on keeps all that passes, for Carried to search.
  void Record();
  bool Carried(const std::string& bytes) const;

  // Resets the open connections at both ends, and returns their number. New ones are accepted.
  int Reset();

  // Whether a connection is holding back bytes.
  bool stalled() const;

  // The bytes passed by each connection there has been, in order of arrival.
  std::vector<uint64_t> passed(Direction direction) const;

 private:
  static constexpr uint64_t kUnlimited = std::numeric_limits<uint64_t>::max();

  struct Rule {
    uint64_t allowance = kUnlimited;
    bool cut = false;
    uint64_t bytes_per_second = kUnlimited;
    uint64_t change_at = kUnlimited;
  };
  struct Flow;
  struct Connection;

  void Accept();
  void Serve(Connection& connection);
  void Pump(Connection& connection, Direction direction);
  // Blocks while the flow is stalled. Returns how many of the bytes may pass, 0 if none will.
  size_t Admit(Connection& connection, Direction direction, std::span<std::byte> bytes);
  void Allow(Direction direction, uint64_t bytes, bool cut);

  const std::function<uint16_t()> pick_;
  ReservedPort listener_;
  mutable base::Mutex mutex_;
  base::CondVar changed_;
  std::array<Rule, 2> rules_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Connection>> connections_ ABSL_GUARDED_BY(mutex_);
  bool changed_a_byte_ ABSL_GUARDED_BY(mutex_) = false;
  bool recording_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread acceptor_;
};

}  // namespace lightship::test
