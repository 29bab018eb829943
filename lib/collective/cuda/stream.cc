#include "lib/collective/cuda/stream.h"

#include <algorithm>

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"

namespace lightship::collective::cuda {
namespace {

Address AddressIn(const void* pointer) { return reinterpret_cast<Address>(pointer); }

MapArguments ArgumentsOf(Mapping mapping, const Tensor& out, const Tensor& in) {
  INVARIANT(in.count() == out.count());
  return {.out = out.data(),
          .in = in.data(),
          .count = out.count(),
          .divisor = 1,
          .out_type = out.type(),
          .in_type = in.type(),
          .mapping = mapping};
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
  return gpu_.Call(&Driver::wait_event, handle_, event.handle(), 0U);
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
  MapArguments arguments = ArgumentsOf(Mapping::kDivide, out, in);
  if (divisor == 1 && out.type() == in.type()) return Copy(out.data(), in.data(), in.bytes());
  arguments.divisor = divisor;
  return Launch(gpu_.map_kernel(), out.count(), &arguments);
}

absl::Status Stream::Map(Mapping mapping, const Tensor& out, const Tensor& in, int64_t value) {
  MapArguments arguments = ArgumentsOf(mapping, out, in);
  arguments.value = value;
  return Launch(gpu_.map_kernel(), out.count(), &arguments);
}

absl::Status Stream::Fold(const Tensor& totals, const Tensor& in, double p) {
  INVARIANT(totals.count() % kBlock == 0 && totals.count() <= kMaxThreads);
  FoldArguments arguments = {static_cast<double*>(totals.data()), in.data(), in.count(), p,
                             in.type()};
  return Launch(gpu_.fold_kernel(), std::min(totals.count(), in.count()), &arguments);
}

absl::Status Stream::Launch(CUfunc_st* kernel, size_t threads, void* arguments) {
  if (threads == 0) return absl::OkStatus();
  const auto blocks = static_cast<unsigned>((std::min(threads, kMaxThreads) + kBlock - 1) / kBlock);
  return gpu_.Call(&Driver::launch, kernel, blocks, 1U, 1U, unsigned{kBlock}, 1U, 1U, 0U, handle_,
                   &arguments, nullptr);
}

}  // namespace lightship::collective::cuda
