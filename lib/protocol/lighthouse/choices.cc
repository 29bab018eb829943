#include "lib/protocol/lighthouse/choices.h"

namespace lightship::protocol {
namespace {

constexpr size_t kMostTopics = 64;

}  // namespace

Send Choices::OnProposal(SessionId session, const v1::Report& report, uint64_t lineage) {
  const v1::Position& position = report.position();
  const v1::Proposal& proposal = report.proposal();
  if (position.lineage() == lineage && (lineage != lineage_ || position.step() > step_)) {
    lineage_ = lineage;
    step_ = position.step();
    topics_.clear();
  }
  Send answer{{session}};
  v1::Proposal& choice = *answer.message.mutable_pulse()->mutable_choice();
  choice.set_topic(proposal.topic());
  const bool room = topics_.size() < kMostTopics || topics_.contains(proposal.topic());
  if (position.lineage() != lineage_ || position.step() != step_ || !room) return answer;

  Topic& topic = topics_[proposal.topic()];
  if (!topic.value && proposal.has_value()) topic.value = proposal.value();
  topic.waiting.insert(session);
  if (!topic.value) return {};
  choice.set_value(*topic.value);
  answer.to.assign(topic.waiting.begin(), topic.waiting.end());
  topic.waiting.clear();
  return answer;
}

}  // namespace lightship::protocol
