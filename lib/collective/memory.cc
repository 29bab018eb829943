#include "lib/collective/memory.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/collective/cuda/room.h"
#include "lib/collective/cuda/stream.h"
#include "lib/collective/kernels.h"

namespace lightship::collective {
namespace {

using cuda::Gpu;
using cuda::Stream;

// State passes between a GPU and ordinary memory through a pinned buffer of at most this size.
constexpr size_t kBounceBytes = size_t{16} << 20;

absl::StatusOr<Stream*> SharedStreamAfter(const Tensor& tensor) {
  ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Get(tensor.device().index));
  RETURN_IF_ERROR(gpu->shared_stream().Follow(tensor.stream()));
  return &gpu->shared_stream();
}

// Calls `move(stream, pinned memory, offset in the tensor)` for each piece.
template <typename Move>
absl::Status InPieces(const Tensor& tensor, Move move) {
  if (tensor.count() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(Stream* const stream, SharedStreamAfter(tensor));
  const size_t most = std::min(tensor.bytes(), kBounceBytes);
  ASSIGN_OR_RETURN(const std::shared_ptr<void> pinned, stream->gpu().Pin(most));
  for (size_t offset = 0; offset < tensor.bytes(); offset += most) {
    const std::span piece(static_cast<std::byte*>(pinned.get()),
                          std::min(most, tensor.bytes() - offset));
    RETURN_IF_ERROR(move(*stream, piece, offset));
  }
  return absl::OkStatus();
}

std::byte* ByteAt(const Tensor& tensor, size_t offset) {
  return static_cast<std::byte*>(tensor.data()) + offset;
}

}  // namespace

absl::Status CheckDevice(const Tensor& tensor) {
  if (!OnGpu(tensor)) return absl::OkStatus();
  const int index = tensor.device().index;
  if (const absl::Status loaded = cuda::LoadDriver().status(); !loaded.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor is said to be on GPU ", index, ", but ", loaded.message()));
  }
  ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Get(index));
  if (reinterpret_cast<cuda::Address>(tensor.stream()) == cuda::kPerThreadStream) {
    return absl::InvalidArgumentError(
        "the tensor's stream is cudaStreamPerThread, which is another on each thread; create one");
  }
  const Gpu::Scope scope(*gpu);
  const auto& probe = gpu->driver().is_capturing;
  int capturing = 0;
  const cuda::Result probed = probe.call(static_cast<CUstream_st*>(tensor.stream()), &capturing);
  // The default stream's answer while a stream that waits for it is being captured.
  if (probed == cuda::Result::kCaptureImplicit || capturing != 0) {
    return absl::InvalidArgumentError(
        "the tensor's stream is being captured into a CUDA graph; make this call outside it");
  }
  RETURN_IF_ERROR(StatusOf(gpu->driver(), probe.name, probed));
  if (tensor.count() == 0) return absl::OkStatus();
  const auto& ask = gpu->driver().pointer_attribute;
  int actual = -1;
  const cuda::Result result = ask.call(&actual, cuda::kPointerDeviceOrdinal,
                                       reinterpret_cast<cuda::Address>(tensor.data()));
  if (result != cuda::Result::kInvalidValue) {
    RETURN_IF_ERROR(StatusOf(gpu->driver(), ask.name, result));
    if (actual == index) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the tensor is said to be on GPU ", index, ", but its memory is on ",
      actual < 0 ? "none" : absl::StrCat("GPU ", actual), "; give the device that it is on"));
}

absl::StatusOr<Allocation> Allocate(Device device, size_t bytes) {
  if (device.kind == Device::Kind::kCpu) {
    void* memory = std::malloc(std::max<size_t>(bytes, 1));
    if (memory == nullptr) return base::NoMemoryFor("it on the host");
    return Allocation{{memory, bytes, DataType::kUInt8}, {memory, std::free}};
  }
  ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Get(device.index));
  Stream& stream = gpu->shared_stream();
  ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, cuda::AllocateMakingRoom(stream, bytes));
  return Allocation{{memory.get(), bytes, DataType::kUInt8, device, stream.handle()}, memory};
}

absl::StatusOr<Tensor> AsOfNow(const Tensor& tensor) {
  if (!OnGpu(tensor)) return tensor;
  ASSIGN_OR_RETURN(Stream* const stream, SharedStreamAfter(tensor));
  return Tensor(tensor.data(), tensor.count(), tensor.type(), tensor.device(), stream->handle());
}

absl::Status ReadBytes(const Tensor& tensor,
                       const std::function<void(std::span<const std::byte>)>& take) {
  if (!OnGpu(tensor)) {
    if (tensor.count() > 0) take({ByteAt(tensor, 0), tensor.bytes()});
    return absl::OkStatus();
  }
  return InPieces(tensor, [&](Stream& stream, std::span<std::byte> piece, size_t offset) {
    RETURN_IF_ERROR(stream.Copy(piece.data(), ByteAt(tensor, offset), piece.size()));
    RETURN_IF_ERROR(stream.Finish());
    take(piece);
    return absl::OkStatus();
  });
}

absl::Status CopyBytes(const Tensor& to, const Tensor& from) {
  INVARIANT(to.bytes() == from.bytes());
  if (OnGpu(to) && OnGpu(from)) {
    ASSIGN_OR_RETURN(Stream* const stream, SharedStreamAfter(to));
    RETURN_IF_ERROR(stream->Follow(from.stream()));
    RETURN_IF_ERROR(stream->Copy(to.data(), from.data(), to.bytes()));
    return stream->Finish();
  }
  if (!OnGpu(to)) {
    size_t done = 0;
    return ReadBytes(from, [&](std::span<const std::byte> piece) {
      std::memmove(ByteAt(to, done), piece.data(), piece.size());
      done += piece.size();
    });
  }
  return InPieces(to, [&](Stream& stream, std::span<std::byte> piece, size_t offset) {
    std::memcpy(piece.data(), ByteAt(from, offset), piece.size());
    RETURN_IF_ERROR(stream.Copy(ByteAt(to, offset), piece.data(), piece.size()));
    return stream.Finish();
  });
}

// Each thread has a total of its own, and a second kernel folds those into few enough to copy.
absl::StatusOr<std::vector<double>> FoldOnGpus(const std::vector<Tensor>& tensors, double p) {
  constexpr size_t kMany = Stream::kMaxThreads;
  constexpr size_t kFew = 4 * Stream::kBlock;
  std::map<int, std::vector<Tensor>> by_gpu;
  for (const Tensor& tensor : tensors) by_gpu[tensor.device().index].push_back(tensor);
  std::vector<double> result(kFew * by_gpu.size());
  for (size_t done = 0; const auto& entry : by_gpu) {
    const std::vector<Tensor>& some = entry.second;
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Get(entry.first));
    Stream& stream = gpu->shared_stream();
    RETURN_IF_ERROR(gpu->WithScratch((kMany + kFew) * sizeof(double), [&](void* scratch) {
      const Tensor totals(scratch, kMany + kFew, DataType::kFloat64, gpu->device(),
                          stream.handle());
      const Tensor many = totals.Slice(0, kMany);
      const Tensor few = totals.Slice(kMany, kFew);
      RETURN_IF_ERROR(stream.Zero(totals));
      RETURN_IF_ERROR(stream.FollowAll(some));
      RETURN_IF_ERROR(stream.Fold(many, some, p));
      RETURN_IF_ERROR(stream.Fold(few, {&many, 1}, std::isinf(p) ? p : 1));
      return CopyBytes(Tensor(&result[kFew * done++], kFew), few);
    }));
  }
  return result;
}

// The pairs are all on one GPU.
template <typename Queue>
void Arithmetic::OnStream(std::span<const TensorPair> pairs, Queue queue) {
  if (!status_.ok()) return;
  status_ = [&] {
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Get(pairs[0].out.device().index));
    Stream& stream = gpu->shared_stream();
    auto used = std::ranges::find(used_, &stream, &Used::stream);
    if (used == used_.end()) used = used_.insert(used, {&stream, {}});
    for (const auto& [out, in] : pairs) {
      INVARIANT(out.device() == gpu->device() && in.device() == gpu->device());
      for (void* other : {out.stream(), in.stream()}) {
        if (std::ranges::count(used->followed, other) == 0) used->followed.push_back(other);
      }
    }
    RETURN_IF_ERROR(stream.FollowAll(pairs, &TensorPair::out));
    RETURN_IF_ERROR(stream.FollowAll(pairs, &TensorPair::in));
    return queue(stream);
  }();
}

void Arithmetic::Divide(const Tensor& out, const Tensor& in, double divisor) {
  if (!OnGpu(out)) return collective::Divide(out, in, divisor);
  OnStream({{{out, in}}}, [&](Stream& stream) { return stream.Divide(out, in, divisor); });
}

void Arithmetic::Divide(std::span<const TensorPair> pairs, double divisor) {
  std::map<int, std::vector<TensorPair>> by_gpu;
  for (const TensorPair& pair : pairs) {
    if (OnGpu(pair.out)) {
      by_gpu[pair.out.device().index].push_back(pair);
    } else {
      collective::Divide(pair.out, pair.in, divisor);
    }
  }
  for (const auto& entry : by_gpu) {
    OnStream(entry.second, [&](Stream& stream) { return stream.Divide(entry.second, divisor); });
  }
}

void Arithmetic::Add(const Tensor& total, const Tensor& term) {
  if (!OnGpu(total)) return Reduce(total, total, term, ReduceOp::kSum);
  OnStream({{{total, term}}},
           [&](Stream& stream) { return stream.Map(cuda::Mapping::kAdd, total, term); });
}

void Arithmetic::Zero(const Tensor& tensor) {
  if (!OnGpu(tensor)) return FillIdentity(tensor, ReduceOp::kSum);
  OnStream({{{tensor, tensor}}}, [&](Stream& stream) { return stream.Zero(tensor); });
}

absl::Status Arithmetic::Finish() {
  for (const Used& used : std::exchange(used_, {})) status_.Update(used.stream->Finish());
  return std::exchange(status_, {});
}

absl::Status Arithmetic::FinishOnStreams(void* stream) {
  if (!used_.empty()) used_[0].followed.push_back(stream);
  for (const Used& used : std::exchange(used_, {})) {
    const absl::StatusOr<cuda::Event> end = used.stream->gpu().Mark(used.stream->handle());
    status_.Update(end.status());
    for (void* other : used.followed) {
      if (end.ok()) status_.Update(end->Precede(other));
    }
  }
  return std::exchange(status_, {});
}

}  // namespace lightship::collective
