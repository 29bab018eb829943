#include "client/src/link_tester.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lib/base/resources.h"
#include "lib/net/connect.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/messages.h"

namespace lightship::client {
namespace {

// A test belongs to no epoch. Its secret is the incarnation of the rank that answers, which others
// can learn only from the lighthouse.
net::ConnectionKey LinkTestKey(const v1::Hello& identity, const v1::Endpoint& answerer) {
  return {.job = identity.job(),
          .secret = absl::StrCat(answerer.incarnation()),
          .purpose = net::Purpose::kLinkTest,
          .self = protocol::RankName(identity.replica(), identity.rank()),
          .connect_timeout = protocol::ConnectTimeout(identity.settings())};
}

// A link that cannot be tested for want of a thread counts as sound.
std::thread StartIfPossible(const std::function<void()>& body) {
  return base::StartThread("lightship-test", body).value_or(std::thread());
}

}  // namespace

void LinkTester::Offer(net::DataPort& port, v1::Hello& identity) {
  port.AnswerLinkTests(LinkTestKey(identity, identity.endpoint()));
  identity.mutable_capabilities()->add_offers(protocol::kLinkTestCapability);
}

void LinkTester::Start(v1::LinkTest test) {
  const base::MutexLock lock(mutex_);
  if (stopped_) return;
  next_ = std::move(test);
  if (running_ != nullptr) running_->Cancel(absl::CancelledError("a later test has begun"));
  if (!thread_.joinable()) thread_ = StartIfPossible([this] { Serve(); });
  changed_.NotifyOne();
}

void LinkTester::Stop() {
  std::thread thread;
  {
    const base::MutexLock lock(mutex_);
    stopped_ = true;
    if (running_ != nullptr) running_->Cancel(absl::CancelledError("the rank has left the job"));
    changed_.NotifyOne();
    thread = std::move(thread_);
  }
  if (thread.joinable()) thread.join();
}

void LinkTester::Serve() {
  const base::MutexLock lock(mutex_);
  while (true) {
    changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return stopped_ || next_.has_value();
    });
    if (stopped_ || !next_) return;
    const v1::LinkTest test = *std::move(next_);
    next_.reset();
    net::Cancellation cancellation;
    running_ = &cancellation;
    {
      const base::MutexUnlock unlock(mutex_);
      v1::LinkResult result = Run(test, cancellation);
      if (!cancellation.cancelled()) done_(std::move(result));
    }
    running_ = nullptr;
  }
}

// The links are tested side by side, so that many broken ones take no longer than one.
v1::LinkResult LinkTester::Run(const v1::LinkTest& test,
                               const net::Cancellation& cancellation) const {
  const auto peer_of = [lane = static_cast<int>(identity_.rank())](const auto& partner) {
    return net::Peer{std::string(absl::StripSuffix(partner.name(), absl::StrCat("/", lane))), lane,
                     partner.endpoint().address()};
  };
  std::vector<absl::Status> outcomes(test.partners_size());
  std::vector<std::thread> threads;
  threads.reserve(outcomes.size());
  for (const v1::LinkTest::Partner& partner : test.partners()) {
    threads.push_back(StartIfPossible([&, &outcome = outcomes[threads.size()]] {
      outcome =
          net::TestLink(LinkTestKey(identity_, partner.endpoint()), peer_of(partner), cancellation);
    }));
  }
  // The turns end at fixed times, so both ends of a link have a whole one for it, whatever became
  // of their other links.
  const Time start = Clock::now();
  const Duration turn_time =
      std::chrono::milliseconds(identity_.settings().straggler_timeout_ms()) / 4;
  std::vector<absl::Status> by_nccl(outcomes.size());
  for (const uint32_t turn : {1, 2, 3}) {
    const auto partner =
        std::ranges::find(test.partners(), turn, &v1::LinkTest::Partner::nccl_turn);
    if (partner == test.partners().end()) continue;
    const net::Peer peer = peer_of(*partner);
    const absl::Status tried = test_nccl_(peer, start + turn * turn_time, cancellation);
    if (!tried.ok()) by_nccl[partner - test.partners().begin()] = net::LinkError(peer, tried);
  }
  v1::LinkResult result;
  result.set_test(test.id());
  for (uint32_t index = 0; index < threads.size(); ++index) {
    if (threads[index].joinable()) threads[index].join();
    outcomes[index].Update(by_nccl[index]);
    if (net::SuspectOf(outcomes[index]).empty()) continue;
    if (result.failed().empty()) result.set_error(std::string(outcomes[index].message()));
    result.add_failed(index);
  }
  return result;
}

}  // namespace lightship::client
