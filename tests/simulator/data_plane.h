#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulator/call.h"
#include "tests/simulator/offer.h"
#include "tests/simulator/world.h"

namespace lightship::sim {

// Ranks that exchange data. A call completes only once every member has made one, and then not
// necessarily on all of them. Each member makes one call at a time.
class Group {
 public:
  // A reliable group is out of reach of the weather, and always notices a member that leaves.
  Group(World& world, size_t size, bool reliable);

  void Issue(uint32_t member, const std::shared_ptr<Call>& call);

  // The member closes its connections. The others' calls then fail, or hang.
  void Leave(uint32_t member, const std::string& replica);

 private:
  void Complete();
  void FailPending();

  World& world_;
  bool reliable_;
  bool notices_leavers_;
  std::optional<std::string> leaver_;
  std::vector<std::shared_ptr<Call>> pending_;
};

// Where the members of a group find each other.
class DataPlane {
 public:
  enum class Use : uint8_t { kLane, kGradients, kReplica, kHeal, kOwn };

  struct Key {
    Use use = Use::kLane;
    uint64_t epoch = 0;
    uint64_t place = 0;
    std::string secret;

    friend auto operator<=>(const Key&, const Key&) = default;
  };

  explicit DataPlane(World& world) : world_(world) {}

  Group& Find(const Key& key, size_t size) {
    return groups_.try_emplace(key, world_, size, key.use == Use::kOwn).first->second;
  }
  Offer& FindOffer(const Key& key) { return offers_.try_emplace(key, world_).first->second; }

 private:
  World& world_;
  std::map<Key, Group> groups_;
  std::map<Key, Offer> offers_;
};

}  // namespace lightship::sim
