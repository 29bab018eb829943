#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

// Each fuzz target defines this. A broken INVARIANT is a finding.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace lightship::fuzz {

// A fuzzer's bytes, read as a series of choices. Past their end every choice is 0.
class Choices {
 public:
  Choices(const uint8_t* data, size_t size) : rest_(reinterpret_cast<const char*>(data), size) {}

  bool empty() const { return rest_.empty(); }

  std::string Bytes(size_t most) {
    std::string bytes(rest_.substr(0, most));
    rest_.remove_prefix(bytes.size());
    return bytes;
  }

  std::string Rest() { return Bytes(rest_.size()); }

  // `limit` is at most 256.
  size_t Below(size_t limit) {
    if (rest_.empty()) return 0;
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return byte % limit;
  }

  // Mostly small, near `usual`, or near a limit of ours or of a type.
  uint64_t Number(uint64_t usual = 0) {
    const size_t kind = Below(4);
    if (kind == 0) return Below(4);
    if (kind == 1) return usual + Below(5) - 2;
    if (kind == 2) {
      static constexpr std::array kBits = {12, 13, 17, 30, 31, 32, 44, 45, 46, 62, 63, 64};
      const uint64_t power = uint64_t{2} << (kBits[Below(kBits.size())] - 1);
      return power + Below(3) - 1;
    }
    uint64_t number = 0;
    for (int i = 0; i < 8; ++i) number = number << 8 | Below(256);
    return number;
  }

  // Makes up to three changes, so that even random choices get past a format's first checks.
  std::string Damage(std::string bytes) {
    for (size_t left = Below(4); left > 0 && !bytes.empty(); --left) {
      const size_t high = Below(256);
      const size_t at = (high << 8 | Below(256)) % bytes.size();
      const size_t how = Below(8);
      if (how == 0) bytes.resize(at);
      if (how == 1) bytes.insert(at, Bytes(Below(9)));
      if (how > 1) bytes[at] = static_cast<char>(Below(256));
    }
    return bytes;
  }

  // What a decoder is to be given: any bytes at all, or a damaged copy of good ones.
  std::string InPlaceOf(const std::string& good) { return Below(4) == 0 ? Rest() : Damage(good); }

 private:
  absl::string_view rest_;
};

}  // namespace lightship::fuzz
