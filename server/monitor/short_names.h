#pragma once

#include <string>

#include "lightship/v1/status.pb.h"

// The names of enum values in logs, metric labels and commands' output.
namespace lightship::monitor {

// The enumerator in lower case and without its prefix, such as "held_back".
std::string ShortName(v1::Event::Kind kind);
std::string ShortName(v1::Cause::Kind kind);
std::string ShortName(v1::JobStatus::State state);
std::string ShortName(v1::ReplicaStatus::Role role);

}  // namespace lightship::monitor
