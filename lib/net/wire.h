#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <string>

#include "absl/strings/string_view.h"

// Little-endian numbers and raw bytes, for the formats that ranks send each other.
namespace lightship::net {

inline std::span<const std::byte> BytesOf(absl::string_view text) {
  return std::as_bytes(std::span(text.data(), text.size()));
}

inline std::span<std::byte> WritableBytesOf(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

template <std::unsigned_integral T>
void AppendNumber(std::string& out, T number) {
  for (size_t i = 0; i < sizeof number; ++i) out.push_back(static_cast<char>(number >> (8 * i)));
}

// Reading past the end gives zeros and empty strings, and turns ok() false for good.
class WireReader {
 public:
  explicit WireReader(absl::string_view bytes) : rest_(bytes) {}

  absl::string_view Bytes(size_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    const absl::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  template <std::unsigned_integral T>
  T Number() {
    const absl::string_view bytes = Bytes(sizeof(T));
    T number = 0;
    for (size_t i = 0; i < bytes.size(); ++i) {
      number |= static_cast<T>(static_cast<T>(static_cast<unsigned char>(bytes[i])) << (8 * i));
    }
    return number;
  }

  bool ok() const { return ok_; }
  bool finished() const { return ok_ && rest_.empty(); }

 private:
  absl::string_view rest_;
  bool ok_ = true;
};

}  // namespace lightship::net
