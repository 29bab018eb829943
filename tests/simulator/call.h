#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "tests/simulator/model.h"
#include "tests/simulator/world.h"

namespace lightship::sim {

// One rank's part in a collective, or in a heal.
struct Call {
  Process* caller = nullptr;
  std::string replica;
  std::string description;
  bool break_link = false;  // It fails on this rank, whatever it does on the others.
  Duration transfer{};      // How long its bytes take to move, once all members have come.
  std::function<void()> on_done;

  // Going in, the caller's own. Coming out, the sum over the group, and member 0's model.
  Gradient gradient;
  std::optional<Model> model;

  std::optional<absl::Status> result;
  std::string suspect;
};

// Gives the call its result a message's time after `when`, unless it has one by then.
inline void Finish(World& world, const std::shared_ptr<Call>& call, Time when,
                   absl::Status result) {
  world.At(when + world.Latency(), call->caller, [call, result = std::move(result)] {
    if (call->result) return;
    call->result = result;
    call->on_done();
  });
}

}  // namespace lightship::sim
