#include "server/rpc/request_reader.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

namespace lightship::server {

absl::StatusOr<bool> RequestReader::Take(v1::RankMessage& message) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(rest_.data()),
                                            static_cast<int>(rest_.size()));
  const uint32_t tag = in.ReadTag();
  const bool known = tag == Wire::MakeTag(v1::SessionRequest::kMessagesFieldNumber,
                                          Wire::WIRETYPE_LENGTH_DELIMITED);
  int size = 0;
  const bool whole =
      known ? in.ReadVarintSizeAsInt(&size) && in.Skip(size) &&
                  message.ParseFromArray(rest_.data() + in.CurrentPosition() - size, size)
            : Wire::SkipField(&in, tag);
  if (!whole) {
    return absl::InvalidArgumentError(
        "a message is malformed: it is no lightship.v1.SessionRequest");
  }
  rest_.remove_prefix(in.CurrentPosition());
  return known;
}

}  // namespace lightship::server
