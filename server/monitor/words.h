#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "lib/base/clock.h"
#include "lightship/v1/status.pb.h"

// The words that logs, labels and commands have in common.
namespace lightship::monitor {

// The enumerator in lower case and without its prefix, such as "held_back".
std::string Word(v1::Event::Kind kind);
std::string Word(v1::Cause::Kind kind);
std::string Word(v1::JobStatus::State state);
std::string Word(v1::ReplicaStatus::Role role);

// `text`, which is UTF-8, as a JSON string.
std::string JsonString(absl::string_view text);

// One line, with the fields' own names, and with those that are 0.
std::string ToJson(const google::protobuf::Message& message);

}  // namespace lightship::monitor
