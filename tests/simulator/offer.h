#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulator/call.h"

namespace lightship::sim {

// The state that one rank offers in chunks, to any member of its epoch that asks.
class Offer {
 public:
  explicit Offer(World& world);

  // The model must stay as it is until Withdraw.
  void Make(const Process& donor, uint64_t round, const Model& model);
  void Withdraw() { model_ = nullptr; }
  // The donor closes its connections. Fetches then fail, or hang.
  void Close(const std::string& replica);

  // The call gets the model once that is offered in round 0.
  void Fetch(const std::shared_ptr<Call>& call);
  // The model, if it is offered in this round and its bytes get through to `joiner` just now.
  const Model* Peek(const Process& joiner, uint64_t round) const;

 private:
  void Answer();

  World& world_;
  bool notices_leavers_;
  const Process* donor_ = nullptr;
  uint64_t round_ = 0;
  const Model* model_ = nullptr;
  std::optional<std::string> leaver_;
  std::vector<std::shared_ptr<Call>> waiting_;
};

}  // namespace lightship::sim
