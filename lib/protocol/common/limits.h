#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

// Every bound on what the protocol accepts. docs/options.md lists those that users can meet.
namespace lightship::protocol {

// Every Hello must carry this, or a lighthouse of the first release refuses it. It never changes:
// what a later release adds is a capability.
inline constexpr uint32_t kProtocolVersion = 1;
inline constexpr int kMaxCapabilities = 64;

inline constexpr uint16_t kDefaultPort = 29510;
inline constexpr uint16_t kDefaultSidecarPort = 29511;

// The size of one gRPC message, in either direction.
inline constexpr int kMaxMessageBytes = 8 << 20;

// How many standbys a leader names to its clients.
inline constexpr size_t kMaxStandbys = 8;

inline constexpr size_t kMaxJobs = 4096;
// A job's token is good for any run_id, so these keep one token from filling the table of jobs or
// the store's queue.
inline constexpr size_t kMaxRunsPerJob = 1024;
inline constexpr size_t kMaxRunsLoadingPerJob = 8;
inline constexpr uint32_t kMaxReplicas = 8192;
inline constexpr uint32_t kMaxRanksPerReplica = 4096;
inline constexpr uint32_t kMaxRanksPerJob = 1 << 18;

// Job, run and replica names, and metric names.
inline constexpr size_t kMaxNameBytes = 100;
inline constexpr size_t kMaxAddressBytes = 300;
inline constexpr size_t kMaxTextBytes = 600;
inline constexpr size_t kMaxProposalBytes = 64 << 10;
inline constexpr int kMaxMetrics = 32;
inline constexpr int kMaxStateHashes = 8192;

// A step's batches are listed in the record, so their number bounds its size.
inline constexpr uint32_t kMaxBatchesPerStep = 1 << 17;

// These leave room to go on counting from any accepted value without overflow.
inline constexpr uint64_t kMaxCount = uint64_t{1} << 44;
inline constexpr uint64_t kMaxBatchIndex = uint64_t{1} << 62;
inline constexpr uint64_t kMaxTerm = uint64_t{1} << 30;

// Endings kept for replicas that were left behind and may still ask.
inline constexpr int kMaxPastEpochs = 64;

// Up to this size a rank is told of its whole lane.
inline constexpr uint32_t kFullMeshLimit = 32;

// In a large job, sparing the lighthouse matters more than a few milliseconds.
constexpr bool IsLargeJob(uint64_t replicas, uint64_t ranks_per_replica) {
  return replicas * ranks_per_replica > 1024;
}

// A joiner fetches from up to this many holders at once.
inline constexpr uint32_t kMaxDonors = 16;

// Connecting may take longer than a short heartbeat_timeout.
inline constexpr std::chrono::steady_clock::duration kLeastTimeToOpen = std::chrono::seconds(2);

// How long a server that is told to stop waits for ranks, which may have been told at the same
// moment, to ask for a drain. It spans several heartbeats.
inline constexpr std::chrono::seconds kTimeToAskForDrain{1};

// A shorter heartbeat_timeout would span too few of the lighthouse's ticks.
inline constexpr std::chrono::milliseconds kMinHeartbeatTimeout{100};
inline constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::hours(24 * 365);

}  // namespace lightship::protocol
