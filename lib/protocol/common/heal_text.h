#pragma once

#include <string>

#include "lib/protocol/common/events.h"

// A heal's figures in words, for the log, `lightship status` and `lightship run`. Each leaves out
// what is not known.
namespace lightship::protocol {

// For a heal under way: "42% of 1.07 GB, 5 MB/s, 2.1 min left", or "450 MB received, 5 MB/s".
std::string DescribeHealSoFar(const HealStatus& heal);

// For one that is over: "16.4 kB of 67.1 MB in 51 ms, 322 kB/s". Empty if nothing is known.
std::string DescribeTransfer(const HealStatus& heal);

// The event's text, with a heal's figures if they are final.
std::string TextWithFigures(const Event& event);

}  // namespace lightship::protocol
