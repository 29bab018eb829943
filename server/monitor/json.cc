#include "server/monitor/json.h"

#include <google/protobuf/util/json_util.h>

#include "lib/base/invariant.h"

namespace lightship::monitor {

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  INVARIANT(google::protobuf::util::MessageToJsonString(message, &json, options).ok());
  return json;
}

}  // namespace lightship::monitor
