#pragma once

#include <google/protobuf/message.h>

#include <string>

namespace lightship::monitor {

// Serialises a nlohmann::json or ordered_json as one line. NaN and infinity become null. Bytes that
// are not UTF-8 become U+FFFD, where a plain dump() would throw.
template <typename Json>
std::string DumpJson(const Json& json) {
  return json.dump(/*indent=*/-1, /*indent_char=*/' ', /*ensure_ascii=*/false,
                   Json::error_handler_t::replace);
}

// Serialises a message as one line of JSON. Fields keep their names from the .proto file, and are
// written even if they are 0 or empty.
std::string ToJson(const google::protobuf::Message& message);

}  // namespace lightship::monitor
