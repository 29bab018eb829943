#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/src/state/chunk.h"

// The order in which a joiner compares and fetches its state. It has no socket, thread or clock.
namespace lightship::client {

// A tensor that a sweep is to cover. It is not empty.
struct Strand {
  uint32_t state = 0;
  uint32_t tensor = 0;
  uint64_t bytes = 0;
  // As in TensorTraits. Without it, tensors of equal `count` are taken to belong together.
  std::string parameter = {};
  uint64_t count = 0;
};

// The bytes of all these tensors.
uint64_t TotalOf(const std::vector<Strand>& strands);

// Tensors that are swept side by side, so that the same range of each arrives at the same time. The
// largest is first.
using Unit = std::vector<Strand>;

// For a heal within one step: a unit for each tensor.
std::vector<Unit> UnitsApart(std::vector<Strand> strands);

// For a rolling heal: counters first, then each parameter with its optimizer state, and last the
// other tensors, such as an average of the weights, which stay current only once those have come.
std::vector<Unit> UnitsAsUpdated(std::vector<Strand> strands);

// One pass over some units. It hands out chunks to compare, and then those that differed to fetch.
class Sweep {
 public:
  struct Place {
    size_t unit = 0;
    uint64_t offset = 0;  // In the unit's first tensor.

    friend auto operator<=>(const Place&, const Place&) = default;
  };
  struct Batch {
    bool differs = false;  // It is to be fetched, and not compared.
    Place from;
    Chunks chunks;
  };

  Sweep(std::vector<Unit> units, Place from);

  // The next work, of about the size given for its kind. Nothing if all has been handed out, though
  // what comes back may make more. Each batch must come back through Finish or GiveBack.
  std::optional<Batch> Take(size_t compare_bytes, size_t fetch_bytes);
  // `differing` are those of a compared batch's chunks that must be fetched.
  void Finish(const Batch& batch, Chunks differing);
  void GiveBack(Batch batch);

  // All before this place has been found equal or fetched.
  Place finished_up_to() const;
  bool done() const { return finished_up_to().unit == units_.size(); }
  uint64_t BytesBefore(Place place) const;
  uint64_t total_bytes() const { return BytesBefore({units_.size(), 0}); }

 private:
  Batch Cut(size_t bytes);

  const std::vector<Unit> units_;
  Place next_;
  std::multimap<Place, Batch> waiting_;
  std::multiset<Place> handed_out_;
};

}  // namespace lightship::client
