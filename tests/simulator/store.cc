#include "tests/simulator/store.h"

#include <utility>

namespace lightship::sim {
namespace {
constexpr Duration kTimeout = 300ms;
}

void Store::Call(Process& caller, protocol::StoreRequest request, Callback done) {
  if (world_.fingerprint != nullptr) {
    world_.fingerprint->Add(caller.name(), request.key, request.value.value_or("read"),
                            request.expected_version);
  }
  Random& random = world_.random;
  const Time open = world_.OpenAt(caller.machine(), machine_);
  if (open > world_.now() || random.Percent(world_.weather.store_errors)) {
    TimeOut(caller, std::move(done));
    if (!request.value || random.Percent(40)) return;
    const Time landing = open + kTimeout + random.Between(0ms, random.Percent(50) ? 300ms : 3s);
    world_.At(landing, nullptr, [this, request = std::move(request)] {
      if (Apply(request).ok()) world_.Reach(Path::kLateWriteLanded);
    });
    return;
  }
  world_.After(world_.Latency(), nullptr,
               [this, &caller, request = std::move(request), done = std::move(done)]() mutable {
                 protocol::StoreReply reply = Apply(request);
                 if (world_.OpenAt(machine_, caller.machine()) > world_.now() ||
                     world_.random.Percent(world_.weather.store_errors)) {
                   return TimeOut(caller, std::move(done));
                 }
                 world_.After(world_.Latency(), &caller,
                              [reply = std::move(reply), done = std::move(done)] { done(reply); });
               });
}

void Store::Wipe() {
  values_.clear();
  checker_.OnWiped();
}

std::string Store::Peek(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? "" : found->second.value;
}

void Store::Poke(const std::string& key, std::string value) {
  values_[key] = {std::move(value), absl::StrCat(++versions_)};
}

protocol::StoreReply Store::Apply(const protocol::StoreRequest& request) {
  const protocol::Versioned& stored = values_[request.key];
  if (!request.value) return stored;
  if (stored.version != request.expected_version) {
    checker_.OnWriteRefused(request.key, *request.value);
    return absl::AbortedError("the key has changed");
  }
  Poke(request.key, *request.value);
  checker_.OnStored(request.key, *request.value);
  return protocol::Versioned{.version = stored.version};
}

void Store::TimeOut(Process& caller, Callback done) {
  world_.After(world_.random.Between(1ms, kTimeout), &caller, [done = std::move(done)] {
    done(absl::DeadlineExceededError("the store did not answer"));
  });
}

}  // namespace lightship::sim
