#include "lib/collective/cuda/hash.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "lib/base/status_macros.h"
#include "lib/collective/cuda/device_hash.h"
#include "lib/collective/cuda/stream.h"

namespace lightship::collective::cuda {
namespace {

// The scratch memory has a row for each run, and then room for this many results.
constexpr size_t kMaxResults = 1 << 16;
constexpr size_t kRowWords = kMaxSpans * kHashRowWords;

// Queues the hashing of `inputs`. Each row works through one input and then takes the next, so
// that large inputs are stirred side by side.
absl::Status QueueHashes(Stream& stream, std::span<const HashInput> inputs, uint64_t* rows,
                         uint64_t* results) {
  HashArguments arguments = {.runs = {}, .secret = {}, .rows = rows};
  static_assert(sizeof(arguments.secret) == XXH3_SECRET_DEFAULT_SIZE);
  XXH3_generateSecret_fromSeed(arguments.secret.data(), 0);
  std::array<std::optional<size_t>, kMaxSpans> input_of;
  for (size_t next = 0;;) {
    size_t used_rows = 0;
    uint64_t most_blocks = 0;
    for (size_t row = 0; row < kMaxSpans; ++row) {
      HashRun& run = arguments.runs[row];
      if (!input_of[row] && next < inputs.size()) {
        const auto& [tensor, seed] = inputs[next];
        run = {static_cast<const uint8_t*>(tensor.data()), tensor.bytes(), seed, 0, 0, nullptr};
        input_of[row] = next++;
      }
      if (!input_of[row]) {
        run = {};
        continue;
      }
      run.first_block += run.blocks;
      const uint64_t left = StirredBlocks(run.bytes) - run.first_block;
      run.blocks = std::min(left, kHashBlocksAtOnce);
      if (run.blocks == left) run.result = results + *std::exchange(input_of[row], std::nullopt);
      used_rows = row + 1;
      most_blocks = std::max(most_blocks, run.blocks);
    }
    if (used_rows == 0) return absl::OkStatus();
    for (const HashPass pass : {HashPass::kSumBlocks, HashPass::kStir, HashPass::kFinish}) {
      arguments.pass = pass;
      const size_t threads = pass == HashPass::kSumBlocks ? 4 * most_blocks : kHashLanes;
      RETURN_IF_ERROR(stream.Launch(Kernel::kHash, threads, used_rows, &arguments));
    }
  }
}

absl::Status HashOnGpu(Gpu& gpu, std::span<const HashInput> inputs, uint64_t* hashes) {
  Stream& stream = gpu.shared_stream();
  return gpu.WithScratch((kRowWords + kMaxResults) * sizeof(uint64_t), [&](void* scratch) {
    auto* const rows = static_cast<uint64_t*>(scratch);
    const size_t bytes = inputs.size() * sizeof(uint64_t);
    ASSIGN_OR_RETURN(const std::shared_ptr<void> pinned, gpu.Pin(bytes));
    RETURN_IF_ERROR(stream.FollowAll(inputs, &HashInput::tensor));
    RETURN_IF_ERROR(QueueHashes(stream, inputs, rows, rows + kRowWords));
    RETURN_IF_ERROR(stream.Copy(pinned.get(), rows + kRowWords, bytes));
    RETURN_IF_ERROR(stream.Finish());
    std::copy_n(static_cast<const uint64_t*>(pinned.get()), inputs.size(), hashes);
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> HashOnGpus(std::span<const HashInput> inputs) {
  std::vector<uint64_t> hashes(inputs.size());
  for (size_t done = 0; done < inputs.size();) {
    const Device device = inputs[done].tensor.device();
    size_t count = 1;
    while (count < kMaxResults && done + count < inputs.size() &&
           inputs[done + count].tensor.device() == device) {
      ++count;
    }
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Get(device.index));
    RETURN_IF_ERROR(HashOnGpu(*gpu, inputs.subspan(done, count), &hashes[done]));
    done += count;
  }
  return hashes;
}

}  // namespace lightship::collective::cuda
