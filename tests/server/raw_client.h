#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lightship/v1/session.pb.h"

namespace lightship::test {

// One stream to a lighthouse, on a connection of its own, that sends whatever it is given. It pings
// far more often than gRPC's servers put up with by default.
class RawClient {
 public:
  explicit RawClient(const std::string& address);

  // Breaks the stream, as the death of the client's process would.
  ~RawClient();

  // A stream that has ended takes the request and drops it.
  void Send(const v1::SessionRequest& request);
  void Send(const std::vector<v1::RankMessage>& messages);

  // These throw if the stream ends first. Await skips what comes before the wanted message.
  v1::Delivery Next();
  v1::Delivery Await(v1::LighthouseMessage::BodyCase body);

  // Reads to the end of the stream, and gives its status.
  absl::Status Finish();

  // Brings in the ranks on channels 1 to `replicas`, as a job of that size, and waits for a quorum.
  void FormJob(const std::string& job, uint32_t replicas);

  // Every rank of that job votes yes in the next round. Gives the verdict.
  v1::Delivery CommitRound();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// A Hello from the replica "r<channel>". Its timeout is so long that it needs no heartbeats.
v1::RankMessage Hello(uint64_t channel, const std::string& job = "job", uint32_t min_replicas = 1);
v1::RankMessage Heartbeat(uint64_t channel);
v1::RankMessage Hangup(uint64_t channel);

}  // namespace lightship::test
