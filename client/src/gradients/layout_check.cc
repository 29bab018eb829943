#include "client/src/gradients/layout_check.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/text.h"

namespace lightship::client {
namespace {

// The message has a fixed size, so that the ranks need not agree on one first. It starts with a
// hash of the whole layout, which also covers any part that does not fit.
constexpr size_t kMessageBytes = 64 << 10;
constexpr size_t kHashBytes = 16;

std::vector<uint8_t> Encode(const std::string& layout) {
  const std::string text =
      absl::StrCat(absl::Hex(XXH3_64bits(layout.data(), layout.size()), absl::kZeroPad16), layout);
  std::vector<uint8_t> message(text.begin(), text.end());
  message.resize(kMessageBytes);
  return message;
}

std::string FirstDifference(const std::string& layout, const std::vector<uint8_t>& message) {
  const std::string primary(message.begin() + kHashBytes,
                            std::find(message.begin() + kHashBytes, message.end(), 0));
  const std::vector<std::string> ours = absl::StrSplit(layout, '\n');
  const std::vector<std::string> theirs = absl::StrSplit(primary, '\n');
  const auto [our, their] = std::ranges::mismatch(ours, theirs);
  const bool cut = kHashBytes + primary.size() == kMessageBytes;
  if (our == ours.end() || their == theirs.end() || (cut && their + 1 == theirs.end())) {
    return absl::StrCat("they differ after the first ", theirs.size() - 1, " entries");
  }
  const auto show = [](const std::string& line) {
    return line.empty() ? "nothing more" : base::Printable(line, 200);
  };
  return absl::StrCat("this rank has ", show(*our), " where the primary has ", show(*their));
}

}  // namespace

void LayoutCheck::Start(ProcessGroup& lane, std::string layout, bool binding) {
  layout_ = std::move(layout);
  binding_ = binding;
  primary_ = Encode(layout_);
  broadcast_ = lane.Broadcast(Tensor(primary_));
}

absl::Status LayoutCheck::Finish() {
  const bool heard = broadcast_.Wait().ok();
  const std::vector<uint8_t> primary = std::exchange(primary_, {});
  if (!heard || !binding_ || primary.empty() || primary == Encode(layout_)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the replicas' gradients are not laid out alike: ", FirstDifference(layout_, primary),
      ". Add the same gradients in the same order, with the same options, on every replica"));
}

}  // namespace lightship::client
