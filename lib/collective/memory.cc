#include "lib/collective/memory.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/mutex.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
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
  ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, stream.Allocate(bytes));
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
  INVARIANT(to.bytes() == from.bytes() && !(OnGpu(to) && OnGpu(from)));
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
  // Calls run one at a time, so that they can share the memory for the totals. It is never freed.
  struct TotalsMemory {
    base::Mutex mutex;
    std::map<int, Allocation> by_gpu ABSL_GUARDED_BY(mutex);
  };
  static auto& memory = *new TotalsMemory;
  const base::MutexLock lock(memory.mutex);

  std::map<int, std::vector<Tensor>> by_gpu;
  for (const Tensor& tensor : tensors) by_gpu[tensor.device().index].push_back(tensor);
  std::vector<double> result(kFew * by_gpu.size());
  for (size_t done = 0; const auto& [index, some] : by_gpu) {
    const Device device = some[0].device();
    if (memory.by_gpu[index].owner == nullptr) {
      ASSIGN_OR_RETURN(memory.by_gpu[index], Allocate(device, (kMany + kFew) * sizeof(double)));
    }
    const Tensor& bytes = memory.by_gpu[index].bytes;
    const Tensor totals(bytes.data(), kMany + kFew, DataType::kFloat64, device, bytes.stream());
    const Tensor many = totals.Slice(0, kMany);
    const Tensor few = totals.Slice(kMany, kFew);
    ASSIGN_OR_RETURN(Stream* const stream, SharedStreamAfter(totals));
    RETURN_IF_ERROR(stream->Zero(totals));
    for (const Tensor& tensor : some) {
      RETURN_IF_ERROR(stream->Follow(tensor.stream()));
      RETURN_IF_ERROR(stream->Fold(many, tensor, p));
    }
    RETURN_IF_ERROR(stream->Fold(few, many, std::isinf(p) ? p : 1));
    RETURN_IF_ERROR(CopyBytes(Tensor(&result[kFew * done++], kFew), few));
  }
  return result;
}

template <typename Queue>
void Arithmetic::OnStream(const Tensor& out, const Tensor& in, Queue queue) {
  INVARIANT(out.device() == in.device());
  if (out.count() == 0 || !status_.ok()) return;
  status_ = [&] {
    ASSIGN_OR_RETURN(Stream* const stream, SharedStreamAfter(out));
    if (std::ranges::count(used_, stream) == 0) used_.push_back(stream);
    if (in.stream() != out.stream()) RETURN_IF_ERROR(stream->Follow(in.stream()));
    return queue(*stream);
  }();
}

void Arithmetic::Divide(const Tensor& out, const Tensor& in, double divisor) {
  if (!OnGpu(out)) return collective::Divide(out, in, divisor);
  OnStream(out, in, [&](Stream& stream) { return stream.Divide(out, in, divisor); });
}

void Arithmetic::Add(const Tensor& total, const Tensor& term) {
  if (!OnGpu(total)) return Reduce(total, total, term, ReduceOp::kSum);
  OnStream(total, term,
           [&](Stream& stream) { return stream.Map(cuda::Mapping::kAdd, total, term); });
}

void Arithmetic::Zero(const Tensor& tensor) {
  if (!OnGpu(tensor)) return FillIdentity(tensor, ReduceOp::kSum);
  OnStream(tensor, tensor, [&](Stream& stream) { return stream.Zero(tensor); });
}

absl::Status Arithmetic::Finish() {
  for (Stream* stream : used_) status_.Update(stream->Finish());
  used_.clear();
  return std::exchange(status_, {});
}

}  // namespace lightship::collective
