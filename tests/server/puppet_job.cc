#include "tests/server/puppet_job.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/merged_report.h"
#include "lib/protocol/common/messages.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

constexpr uint32_t kRanksPerNode = 8;

}  // namespace

PuppetJob::PuppetJob(server::Store& store, uint32_t replicas, uint32_t ranks)
    : store_(store), replicas_(replicas), ranks_(ranks), births_(size_t{replicas} * ranks) {
  FailOver();
  Join();
  // A lineage starts with an epoch that only heals.
  Vote(0);
  Join();
  sends_.clear();
}

void PuppetJob::FailOver(const std::function<void(v1::Hello&)>& fill) {
  lighthouse_.emplace(protocol::LighthouseConfig{.address = "here:1",
                                                 .seat = "here",
                                                 .lease = std::chrono::hours(1),
                                                 .max_record_bytes = store_.max_record_bytes(),
                                                 .random = [this] { return random_(); }},
                      now_);
  Settle();
  v1::Hello common;
  common.set_job("job");
  common.set_relayed(true);
  common.set_term(welcome_.term());
  common.mutable_capabilities()->add_offers(protocol::kCoreCapability);
  common.mutable_capabilities()->add_offers(protocol::kSharedQuorumCapability);
  v1::Settings& settings = *common.mutable_settings();
  settings.set_ranks_per_replica(ranks_);
  settings.set_min_replicas(births_.size() / ranks_ - 1);
  settings.set_batches_per_replica(1);
  settings.set_heartbeat_timeout_ms(60'000);
  settings.set_straggler_timeout_ms(60'000);
  settings.set_max_retries(10);

  std::vector<uint32_t> order(size_t{replicas_} * ranks_);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random_);
  for (const uint32_t index : order) {
    const uint32_t node = index / kRanksPerNode;
    v1::Hello hello = common;
    hello.set_replica(absl::StrCat("pretraining-replica-", index / ranks_));
    hello.set_rank(index % ranks_);
    hello.set_node(absl::StrCat("node-", node));
    hello.mutable_endpoint()->set_incarnation(index + 1);
    hello.mutable_endpoint()->set_birth(births_[index]);
    hello.mutable_endpoint()->set_address(
        absl::StrCat("10.128.", node / 250, ".", node % 250, ":", 40'000 + index % 9973));
    if (fill) fill(hello);
    lighthouse_->OnHello(protocol::SessionId{index + 1}, hello, now_);
    Settle();
  }
}

void PuppetJob::Vote(uint64_t round, const Fill& fill) {
  v1::Report report;
  report.set_round(round);
  report.set_parked(true);
  report.mutable_vote()->set_yes(true);
  report.mutable_position()->set_step(protocol::StepAfter(plan_, round));
  Report(report, fill);
}

void PuppetJob::Join() {
  v1::Report report;
  report.set_ended(verdict_.epoch() == plan_.epoch() && verdict_.has_ending());
  report.mutable_position()->set_step(protocol::StepAfter(plan_, verdict_.commits()));
  report.mutable_join();
  Report(report, nullptr);
  Pass(std::chrono::seconds(1));
}

void PuppetJob::Report(v1::Report common, const Fill& fill) {
  common.set_history(plan_.history());
  common.set_epoch(plan_.epoch());
  common.mutable_position()->set_lineage(plan_.lineage());
  for (uint32_t first = 0; first < replicas_ * ranks_; first += kRanksPerNode) {
    std::map<std::string, std::pair<std::vector<protocol::SessionId>, v1::Report>> alike;
    for (uint32_t index = first; index < first + kRanksPerNode; ++index) {
      v1::Report report = common;
      if (fill) fill(report, index / ranks_, index % ranks_);
      v1::RankFigures own;
      protocol::MoveFiguresOut(report, own);
      auto& [sessions, merged] = alike[report.SerializeAsString()];
      if (sessions.empty()) merged = std::move(report);
      sessions.push_back(protocol::SessionId{index + 1});
      merged.mutable_figures()->MergeFrom(own);
    }
    for (auto& [content, entry] : alike) {
      lighthouse_->OnMergedReport(entry.first, std::move(entry.second), now_);
    }
  }
  Settle();
}

void PuppetJob::KillLastReplica() {
  --replicas_;
  for (uint32_t rank = 0; rank < ranks_; ++rank) {
    lighthouse_->OnClose(protocol::SessionId{replicas_ * ranks_ + rank + 1}, /*rank_gone=*/true,
                         now_);
  }
  Settle();
}

std::string PuppetJob::stored() const {
  return Require(store_.Read(protocol::JobKey({.job = "job"}))).value;
}

void PuppetJob::Settle() {
  for (bool busy = true; std::exchange(busy, false);) {
    protocol::Effects effects = lighthouse_->TakeEffects();
    for (protocol::Send& send : effects.sends) {
      const v1::LighthouseMessage& message = send.message;
      if (message.has_welcome()) {
        welcome_ = message.welcome();
        births_[static_cast<size_t>(send.to[0]) - 1] = welcome_.birth();
        continue;
      }
      if (message.has_quorum()) plan_ = message.quorum().plan();
      if (message.has_verdict()) verdict_ = message.verdict();
      sends_.push_back(std::move(send));
    }
    for (const protocol::StoreRequest& request : effects.store_requests) {
      const protocol::Versioned answer =
          request.value
              ? protocol::Versioned{.version = Require(store_.CompareAndSwap(
                                        request.key, request.expected_version, *request.value))}
              : Require(store_.Read(request.key));
      lighthouse_->OnStoreReply(request.key, answer, now_);
      busy = true;
    }
  }
}

void PuppetJob::Pass(Duration time) {
  for (const Time end = now_ + time; now_ < end; Settle()) {
    lighthouse_->Tick(now_ += protocol::LighthouseConfig().tick);
  }
}

}  // namespace lightship::test
