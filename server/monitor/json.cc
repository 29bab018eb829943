#include "server/monitor/json.h"

#include <google/protobuf/stubs/common.h>
#include <google/protobuf/util/json_util.h>

#include "lib/base/invariant.h"

namespace lightship::monitor {

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  options.always_print_fields_with_no_presence = true;
#else
  options.always_print_primitive_fields = true;
#endif
  options.preserve_proto_field_names = true;
  std::string json;
  INVARIANT(google::protobuf::util::MessageToJsonString(message, &json, options).ok());
  return json;
}

}  // namespace lightship::monitor
