#include "lib/net/leader_probe.h"

#include <grpcpp/channel.h>

#include <utility>

#include "lib/base/resources.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::net {

LeaderProbe::LeaderProbe(const Uplink::Settings& settings, Probe first, Locate locate,
                         OnAnswer on_answer)
    : settings_(settings),
      thread_([this, probe = std::optional(std::move(first)), locate = std::move(locate),
               on_answer = std::move(on_answer)]() mutable {
        base::RunThread("lightship-probe", [&] {
          while (probe) {
            std::string leader;
            for (const Target& target : locate(*probe)) {
              if (leader.empty()) leader = Ask(target, probe->question);
            }
            probe = on_answer(leader);
          }
        });
      }) {}

LeaderProbe::~LeaderProbe() {
  {
    const base::MutexLock lock(mutex_);
    stopping_ = true;
    if (asking_ != nullptr) asking_->TryCancel();
  }
  thread_.join();
}

std::string LeaderProbe::Ask(const Target& target, const v1::Hello& hello) {
  const absl::StatusOr<TlsKeys> tls = LoadTls(settings_.tls);
  if (!tls.ok()) return "";
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + protocol::LeaderSearch::kProbeTimeout);
  {
    const base::MutexLock lock(mutex_);
    if (stopping_) return "";
    asking_ = &context;
  }
  const auto stub = v1::LighthouseService::NewStub(
      Dial(target, *tls, settings_.max_message_bytes, protocol::LeaderSearch::kProbeTimeout));
  const auto call = stub->Session(&context);
  v1::SessionRequest question;
  *question.add_messages()->mutable_hello() = hello;
  v1::SessionResponse answer;
  const bool answered = call->Write(question) && call->Read(&answer);
  context.TryCancel();
  (void)call->Finish();

  const base::MutexLock lock(mutex_);
  asking_ = nullptr;
  if (!answered || answer.deliveries().empty()) return "";
  return answer.deliveries(0).message().redirect().address();
}

}  // namespace lightship::net
