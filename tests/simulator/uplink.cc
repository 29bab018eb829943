#include "tests/simulator/uplink.h"

#include <utility>

namespace lightship::sim {

using protocol::LeaderSearch;

Uplink::Uplink(World& world, Network& network, Process& owner, std::vector<std::string> addresses,
               Listener& listener)
    : world_(world),
      network_(network),
      owner_(owner),
      addresses_(std::move(addresses)),
      listener_(listener),
      search_(addresses_.size()) {}

void Uplink::Open() {
  if (stopped_) return;
  const LeaderSearch::Target target = search_.Open().front();
  stream_ = &network_.Open(
      owner_, target.given.empty() ? addresses_[target.address] : target.given,
      [this](const v1::SessionResponse& response) { OnResponse(response); },
      [this] {
        OnEnded();
        listener_.OnClosed();
      });
  listener_.OnOpening();
}

void Uplink::Send(std::vector<v1::RankMessage> messages) {
  if (stream_ == nullptr) return;
  for (v1::RankMessage& message : messages) {
    search_.OnSend(message);
    network_.Send(*stream_, std::move(message));
  }
}

void Uplink::Reconnect(const std::string& redirect, bool silent) {
  world_.Trace(owner_.name(), " hangs up");
  search_.OnHangUp(redirect, silent);
  if (stream_ == nullptr) return;
  network_.Close(*stream_);
  OnEnded();
}

void Uplink::Break(bool client_gone) {
  if (stream_ != nullptr) network_.Break(*stream_, client_gone);
}

void Uplink::OnResponse(const v1::SessionResponse& response) {
  StartProbe(search_.OnResponse(response));
  for (const v1::Delivery& delivery : response.deliveries()) listener_.OnDelivery(delivery);
}

void Uplink::OnEnded() {
  stream_ = nullptr;
  if (probe_ != nullptr) network_.Close(*std::exchange(probe_, nullptr));
  // The latency stands for connecting.
  world_.After(search_.OnEnded() + world_.Latency(), &owner_, [this] { Open(); });
}

void Uplink::StartProbe(std::optional<LeaderSearch::Probe> probe) {
  if (!probe) return;
  probe_ = &network_.Open(
      owner_, addresses_[probe->target.address],
      [this](const v1::SessionResponse& answer) {
        FinishProbe(answer.deliveries(0).message().redirect().address());
      },
      [this] { FinishProbe(""); });
  v1::RankMessage question;
  *question.mutable_hello() = std::move(probe->question);
  network_.Send(*probe_, std::move(question));
  world_.After(LeaderSearch::kProbeTimeout, &owner_, [this, asked = probe_] {
    if (probe_ == asked) FinishProbe("");
  });
}

void Uplink::FinishProbe(const std::string& leader) {
  network_.Close(*std::exchange(probe_, nullptr));
  StartProbe(search_.OnProbeAnswer(leader));
  if (!search_.superseded()) return;
  world_.Trace(owner_.name(), " has found a later leader at ", leader);
  world_.Reach(Path::kLaterLeaderFound);
  network_.Close(*stream_);
  OnEnded();
  listener_.OnClosed();
}

}  // namespace lightship::sim
