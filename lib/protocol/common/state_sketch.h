#pragma once

#include <string>
#include <vector>

#include "lightship/v1/session.pb.h"

// A sketch stands in a report for a list of named hashes that is too long for one. It has the same
// size for any list, and the difference of two sketches spells out the names whose hashes differ.
//
// It is a table of cells, and each name belongs to one cell in every row. A cell holds sums modulo
// a prime: of a weight that follows from each name and its hash, and of that weight times each word
// of the name. Entries that two lists share cancel when their sketches are subtracted. Where one
// name is left in a cell, dividing by the weight gives its words, which a checksum confirms.
//
// Each cell of a row gets half as many names as the one before it. So however many names differ,
// about three rows in four have a cell with only one of them.
namespace lightship::protocol {

using HashList = google::protobuf::RepeatedPtrField<v1::StateHash>;

// The sketch of a list whose names are printable and not empty. Its own entries have no names, and
// are no more than kMaxStateHashes.
HashList SketchOf(const HashList& hashes);
bool IsSketch(const HashList& hashes);

struct StateDifference {
  std::vector<std::string> names;  // In order. One from a sketch is cut to 200 bytes.
  bool has_others = false;         // More differ, whose names a sketch does not give up.

  bool empty() const { return names.empty() && !has_others; }
};

// The names that have different hashes, or are on one side only. Each side may be a list or a
// sketch, with any contents. A lone difference is always named.
StateDifference DifferenceOf(const HashList& a, const HashList& b);

}  // namespace lightship::protocol
