// What a rank reads from a data connection: the handshake, the frames of collectives, and
// quantized blocks.

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "lib/base/invariant.h"
#include "lib/collective/gloo/frame.h"
#include "lib/collective/kernels/blocks.h"
#include "lib/collective/quantization.h"
#include "lib/net/handshake.h"
#include "lib/net/wire.h"
#include "tests/fuzz/choices.h"

namespace lightship::fuzz {
namespace {

void FuzzFrame(Choices& choose) {
  const collective::Frame ours = {.position = {.step = choose.Number(),
                                               .between_steps = choose.Below(2) == 0,
                                               .number = static_cast<uint32_t>(choose.Number())},
                                  .call = {.kind = static_cast<collective::Kind>(choose.Below(5)),
                                           .op = static_cast<ReduceOp>(choose.Below(4)),
                                           .type = static_cast<DataType>(choose.Below(8)),
                                           .count = choose.Number(),
                                           .bits = 4 * static_cast<int>(choose.Below(3))},
                                  .bytes = choose.Number()};
  const collective::EncodedFrame encoded = collective::Encode(ours);
  const std::string good(reinterpret_cast<const char*>(encoded.data()), encoded.size());
  const std::string bytes = choose.InPlaceOf(good);

  const absl::StatusOr<collective::Frame> theirs = collective::DecodeFrame(net::BytesOf(bytes));
  if (!theirs.ok()) return INVARIANT(bytes != good);
  INVARIANT(std::ranges::equal(collective::Encode(*theirs), net::BytesOf(bytes)));
  INVARIANT(collective::CompareFrames(ours, "a/0", *theirs, "b/0").ok() == (bytes == good));
}

// Any bytes decode, to the same values with either kernel, since all ranks must agree on them.
void FuzzBlock(Choices& choose) {
  const int bits = 4 << choose.Below(3);
  const size_t size = collective::QuantizedBytes(1, bits);
  std::string bytes = choose.InPlaceOf(std::string(size, '\x3F'));
  bytes.resize(size);
  std::vector<float> values(1 + choose.Below(collective::kBlockValues));
  std::vector<float> expected(collective::kBlockValues);
  collective::Dequantize(values, net::BytesOf(bytes), bits);
  collective::portable::DecodeBlock(expected.data(), net::BytesOf(bytes).data(), bits, false);
  for (size_t i = 0; i < values.size(); ++i) {
    INVARIANT(values[i] == expected[i] || (std::isnan(values[i]) && std::isnan(expected[i])));
  }
  // Whatever those were, rounding them leaves finite errors to be fed back.
  collective::Quantize(net::WritableBytesOf(bytes), values, bits);
  INVARIANT(std::ranges::all_of(values, [](float error) { return std::isfinite(error); }));
}

// Neither end may accept anything but the very bytes that the other sent.
void FuzzHandshake(Choices& choose) {
  const net::ConnectionKey caller = {.job = "job",
                                     .epoch = choose.Number(),
                                     .secret = "the secret",
                                     .purpose = static_cast<net::Purpose>(choose.Below(4)),
                                     .self = "a/0"};
  net::ConnectionKey callee = caller;
  callee.self = "b/0";
  const net::Hello hello = net::MakeHello(caller, callee.self, std::string(net::kNonceBytes, 'n'));

  if (choose.Below(2) == 0) {
    const std::string good = net::EncodeAdmission(hello, callee.secret);
    const std::string bytes = choose.InPlaceOf(good);
    const std::optional<net::Reply> reply = net::DecodeReply(bytes);
    INVARIANT((reply && net::CheckReply(*reply, hello, caller.secret).ok()) == (bytes == good));
    return;
  }
  const std::string good = net::EncodeHello(hello);
  const std::string bytes = choose.InPlaceOf(good);
  const std::optional<net::Hello> heard = net::DecodeHello(bytes);
  INVARIANT((heard && net::CheckHello(*heard, callee) == net::Outcome::kAdmitted) ==
            (bytes == good));
  INVARIANT(!heard || net::EncodeHello(*heard) == bytes);
  for (size_t arrived = 0; arrived <= std::min<size_t>(bytes.size(), 8); ++arrived) {
    INVARIANT(net::ClassifyHelloPrefix(bytes.substr(0, arrived)) == net::HelloPrefix::kPlausible ||
              !heard);
  }
}

}  // namespace
}  // namespace lightship::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fuzz = lightship::fuzz;
  fuzz::Choices choose(data, size);
  constexpr std::array kTargets = {fuzz::FuzzFrame, fuzz::FuzzHandshake, fuzz::FuzzBlock};
  kTargets.at(choose.Below(kTargets.size()))(choose);
  return 0;
}
