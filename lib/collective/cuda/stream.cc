#include "lib/collective/cuda/stream.h"

#include <algorithm>

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"

namespace lightship::collective::cuda {
namespace {

Address AddressIn(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Calls `launch` for each run of up to kMaxSpans items that are `alike`.
template <typename Item, typename Alike, typename Launch>
absl::Status InLaunches(std::span<const Item> items, Alike alike, Launch launch) {
  while (!items.empty()) {
    size_t count = 1;
    while (count < std::min(items.size(), kMaxSpans) && alike(items[0], items[count])) ++count;
    RETURN_IF_ERROR(launch(items.first(count)));
    items = items.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> Stream::Create(Gpu& gpu) {
  CUstream_st* handle = nullptr;
  RETURN_IF_ERROR(gpu.Call(&Driver::create_stream, &handle, kNonBlockingStream));
  return std::unique_ptr<Stream>(new Stream(gpu, handle));
}

// Work that is still queued runs to its end.
Stream::~Stream() { gpu_.Call(&Driver::destroy_stream, handle_).IgnoreError(); }

absl::Status Stream::Follow(void* other) {
  if (other == handle_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Event event, gpu_.Mark(other));
  return event.Precede(handle_);
}

absl::Status Stream::Finish() {
  ASSIGN_OR_RETURN(const Event event, gpu_.Mark(handle_));
  return PollUntil([&] { return event.Reached(); });
}

absl::StatusOr<std::shared_ptr<void>> Stream::Allocate(size_t bytes) {
  Address address = 0;
  RETURN_IF_ERROR(gpu_.Call(&Driver::allocate, &address, std::max<size_t>(bytes, 1), handle_));
  return std::shared_ptr<void>(reinterpret_cast<void*>(address), [this](void* memory) {
    gpu_.Call(&Driver::free, AddressIn(memory), handle_).IgnoreError();
  });
}

absl::Status Stream::Copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0 || to == from) return absl::OkStatus();
  return gpu_.Call(&Driver::copy, AddressIn(to), AddressIn(from), bytes, handle_);
}

absl::Status Stream::Zero(const Tensor& tensor) {
  if (tensor.count() == 0) return absl::OkStatus();
  return gpu_.Call(&Driver::set_bytes, AddressIn(tensor.data()), uint8_t{0}, tensor.bytes(),
                   handle_);
}

absl::Status Stream::Divide(const Tensor& out, const Tensor& in, double divisor) {
  if (divisor == 1 && out.type() == in.type()) return Copy(out.data(), in.data(), in.bytes());
  return Divide({{{out, in}}}, divisor);
}

absl::Status Stream::Divide(std::span<const TensorPair> pairs, double divisor) {
  return MapAll({.spans = {}, .divisor = divisor, .mapping = Mapping::kDivide}, pairs);
}

absl::Status Stream::Map(Mapping mapping, const Tensor& out, const Tensor& in, int64_t value) {
  return MapAll({.spans = {}, .divisor = 1, .value = value, .mapping = mapping}, {{{out, in}}});
}

absl::Status Stream::MapAll(MapArguments arguments, std::span<const TensorPair> pairs) {
  const auto same_types = [](const TensorPair& a, const TensorPair& b) {
    return a.out.type() == b.out.type() && a.in.type() == b.in.type();
  };
  return InLaunches(pairs, same_types, [&](std::span<const TensorPair> some) {
    size_t longest = 0;
    for (size_t i = 0; const auto& [out, in] : some) {
      INVARIANT(in.count() == out.count());
      arguments.spans[i++] = {out.data(), in.data(), out.count()};
      longest = std::max(longest, out.count());
    }
    arguments.out_type = some[0].out.type();
    arguments.in_type = some[0].in.type();
    const size_t threads = (longest + kLoadsAtOnce - 1) / kLoadsAtOnce;
    return Launch(Kernel::kMap, threads, some.size(), &arguments);
  });
}

absl::Status Stream::Fold(const Tensor& totals, std::span<const Tensor> tensors, double p) {
  INVARIANT(totals.count() % kBlock == 0 && totals.count() <= kMaxThreads);
  const auto same_type = [](const Tensor& a, const Tensor& b) { return a.type() == b.type(); };
  return InLaunches(tensors, same_type, [&](std::span<const Tensor> some) {
    FoldArguments arguments = {{}, 0, static_cast<double*>(totals.data()), p, some[0].type()};
    size_t longest = 0;
    for (const Tensor& tensor : some) {
      arguments.spans[arguments.span_count++] = {nullptr, tensor.data(), tensor.count()};
      longest = std::max(longest, tensor.count());
    }
    return Launch(Kernel::kFold, std::min(totals.count(), longest), 1, &arguments);
  });
}

absl::Status Stream::Launch(Kernel kernel, size_t threads, size_t rows, void* arguments) {
  if (threads == 0) return absl::OkStatus();
  const auto blocks = static_cast<unsigned>((std::min(threads, kMaxThreads) + kBlock - 1) / kBlock);
  return gpu_.Call(&Driver::launch, gpu_.kernel(kernel), blocks, static_cast<unsigned>(rows), 1U,
                   unsigned{kBlock}, 1U, 1U, 0U, handle_, &arguments, nullptr);
}

}  // namespace lightship::collective::cuda
