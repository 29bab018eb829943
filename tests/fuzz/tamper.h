#pragma once

#include "tests/fuzz/choices.h"

namespace google::protobuf {
class Message;
}

namespace lightship::fuzz {

// Changes one field, at any depth, or damages the bytes. The result could have come off the wire.
void Tamper(google::protobuf::Message& message, Choices& choose);

}  // namespace lightship::fuzz
