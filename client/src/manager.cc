#include "lightship/manager.h"

#include <algorithm>
#include <exception>
#include <thread>
#include <utility>

#include "client/src/shield.h"
#include "client/src/step_loop.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/memory.h"
#include "lib/net/fork.h"
#include "lib/protocol/common/formats.h"

namespace lightship {
namespace {

using client::Shielded;
using protocol::Rank;

// How many threads a rank needs to train. Half of the fixed number are its own, and half gRPC's,
// which also has a pool as large as the machine.
int ThreadsOfARank() {
  return 12 + std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 2, 32);
}

v1::Metric::Op ToWire(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return v1::Metric::OP_SUM;
    case ReduceOp::kAverage:
      return v1::Metric::OP_AVERAGE;
    case ReduceOp::kMax:
      return v1::Metric::OP_MAX;
    case ReduceOp::kMin:
      return v1::Metric::OP_MIN;
  }
  return v1::Metric::OP_UNSPECIFIED;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Manager>> Manager::Connect(const Options& options) {
  return base::CatchAsStatus([&]() -> absl::StatusOr<std::unique_ptr<Manager>> {
    RETURN_IF_ERROR(net::RefuseForkedChild());
    RETURN_IF_ERROR(base::CheckRoomForThreads(ThreadsOfARank()));
    ASSIGN_OR_RETURN(auto loop, client::StepLoop::Connect(options));
    return std::unique_ptr<Manager>(new Manager(std::move(loop)));
  });
}

Manager::Manager(std::shared_ptr<client::StepLoop> loop) : loop_(std::move(loop)) {}

Manager::~Manager() {
  // A program that is dying of an exception may have had more steps to run, so Close must not
  // report the job complete.
  if (std::uncaught_exceptions() > 0 && !net::InForkedChild()) {
    loop_->Fail(absl::CancelledError("an exception has destroyed the Manager"));
  }

  Close();
  // A forked child leaks the loop, because it would wait for ever to join the parent's threads.
  if (net::InForkedChild()) new std::shared_ptr(std::move(loop_));
}

void Manager::RegisterState(std::string name, Tensor tensor, StateOptions options) {
  Shielded(*loop_, [&] {
    // CUDA may block, so the device is checked before Register takes the mutex.
    const absl::Status placed = collective::CheckDevice(tensor);
    loop_->Register([&](client::StateRegistry& registry) {
      if (!placed.ok())
        return base::Annotate(placed, "cannot register state " + base::Quoted(name));
      return registry.Add(std::move(name), tensor, options);
    });
  });
}

void Manager::RegisterState(std::string name, SaveState save, LoadState load,
                            StateOptions options) {
  Shielded(*loop_, [&] {
    loop_->Register([&](client::StateRegistry& registry) {
      return registry.Add(std::move(name), std::move(save), std::move(load), options);
    });
  });
}

std::string Manager::SaveProgress() const {
  return Shielded(*loop_, [&] {
    return protocol::Encode(loop_->Inspect([](const Rank& rank) { return rank.Save(); }));
  });
}

absl::Status Manager::RestoreProgress(const std::string& bytes) {
  return Shielded(*loop_, [&] { return loop_->Restore(bytes); });
}
absl::StatusOr<bool> Manager::StartStep(int64_t until) {
  return Shielded(*loop_, [&] { return loop_->StartStep(until); });
}
absl::StatusOr<bool> Manager::ShouldCommit() {
  return Shielded(*loop_, [&] { return loop_->ShouldCommit(); });
}
void Manager::ReportError(const std::string& reason) {
  Shielded(*loop_, [&] { loop_->ReportError(reason); });
}
std::vector<int64_t> Manager::batches() const {
  return Shielded(*loop_, [&] { return loop_->ReadBatches(); });
}

ProcessGroup& Manager::process_group() { return loop_->group(protocol::Group::kLane); }
ProcessGroup& Manager::replica_group() { return loop_->group(protocol::Group::kReplica); }

Work Manager::Allreduce(Tensor tensor, ReduceOp op) {
  return process_group().Allreduce(tensor, op);
}

Work Manager::Allreduce(Tensor tensor, ReduceOp op, double weight) {
  return process_group().Allreduce(tensor, op, weight);
}

void Manager::Record(const std::string& name, double value, ReduceOp op, double weight) {
  Shielded(*loop_, [&] {
    v1::Metric metric;
    metric.set_name(name);
    metric.set_op(ToWire(op));
    metric.set_value(value);
    metric.set_weight(weight);
    loop_->Record(metric);
  });
}

std::map<std::string, double> Manager::metrics() const {
  return Shielded(*loop_, [&] {
    return loop_->Inspect([](const Rank& rank) {
      std::map<std::string, double> values;
      for (const v1::Metric& metric : rank.metrics()) values[metric.name()] = metric.value();
      return values;
    });
  });
}

void Manager::ExtendDeadline(absl::Duration duration) { loop_->ExtendDeadline(duration); }
void Manager::RequestDrain() { loop_->RequestDrain(); }
bool Manager::drain_requested() const { return loop_->DrainRequested(); }
absl::Status Manager::Finish() {
  return Shielded(*loop_, [&] { return loop_->Finish(); });
}
void Manager::Close() {
  Shielded(*loop_, [&] { loop_->Close(); });
}

int64_t Manager::step() const {
  return loop_->Inspect(
      [](const Rank& rank) { return static_cast<int64_t>(rank.position().step()); });
}

std::optional<int64_t> Manager::committed_step() const { return loop_->committed_step(); }

int64_t Manager::epoch() const {
  return loop_->Inspect(
      [](const Rank& rank) { return static_cast<int64_t>(rank.quorum().plan().epoch()); });
}

int Manager::num_participants() const {
  return loop_->Inspect(
      [](const Rank& rank) { return static_cast<int>(rank.quorum().plan().holders()); });
}

bool Manager::contributing() const {
  return loop_->Inspect([](const Rank& rank) { return rank.contributing(); });
}

bool Manager::is_primary() const {
  return loop_->Inspect(
      [](const Rank& rank) { return rank.contributing() && rank.quorum().member().index() == 0; });
}

int Manager::rank() const { return static_cast<int>(loop_->identity().rank()); }

int Manager::ranks_per_replica() const {
  return static_cast<int>(loop_->identity().settings().ranks_per_replica());
}

const std::string& Manager::replica() const { return loop_->identity().replica(); }
std::string Manager::last_error() const {
  return Shielded(*loop_, [&] { return loop_->last_error(); });
}
std::optional<Outcome> Manager::outcome() const { return loop_->outcome(); }

}  // namespace lightship
