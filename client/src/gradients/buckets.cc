#include "client/src/gradients/buckets.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/src/gradients/floats.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/quantization.h"

namespace lightship::client {
namespace {

constexpr size_t kMaxGradients = 1 << 20;
constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxElements = size_t{1} << 40;  // Keeps a bucket's size far from overflow.

bool Unbound(const Tensor& tensor) { return tensor.data() == nullptr && tensor.count() > 0; }

bool Alike(const Tensor& a, const Tensor& b) {
  return a.count() == b.count() && a.type() == b.type() && a.device() == b.device();
}

// Drops a host tensor's device index and stream, so that all host tensors count as on one device.
Tensor Normalized(const Tensor& tensor) {
  return collective::OnGpu(tensor) ? tensor : Tensor(tensor.data(), tensor.count(), tensor.type());
}

std::string FormOf(const Tensor& tensor) {
  return absl::StrCat(
      tensor.count(), " x ", NameOf(tensor.type()),
      collective::OnGpu(tensor) ? " on " + collective::Describe(tensor.device()) : "");
}

absl::Status NoSuchGradient(const std::string& name) {
  return absl::InvalidArgumentError(
      absl::StrCat("there is no gradient ", base::Quoted(name), "; Add it first"));
}

absl::Status CheckBound(const Buckets::Gradient& gradient) {
  if (!Unbound(gradient.tensor)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "gradient ", base::Quoted(gradient.name), " has no memory in this step; call Rebind first"));
}

const char* WireName(WireFormat wire) {
  if (wire == WireFormat::kWiden) return "widen";
  if (wire == WireFormat::kInt8) return "int8";
  if (wire == WireFormat::kInt4) return "int4";
  return wire == WireFormat::kCompress ? "compress" : "native";
}

}  // namespace

absl::Status Buckets::Add(std::string name, Tensor tensor, GradientOptions options, bool moves) {
  const std::string context = "gradient " + base::Quoted(name);
  RETURN_IF_ERROR(base::Annotate(ValidateFloats(moves ? tensor.Slice(0, 0) : tensor), context));
  tensor = Normalized(tensor);
  if (tensor.count() > kMaxElements) {
    return absl::InvalidArgumentError(context + " is too long; check for a negative length");
  }
  if (name.empty() || name.size() > kMaxNameBytes || gradients_.size() >= kMaxGradients) {
    return absl::InvalidArgumentError(absl::StrCat(context, ": there may be up to ", kMaxGradients,
                                                   ", with names of 1 to ", kMaxNameBytes,
                                                   " bytes"));
  }
  if (!by_name_.emplace(name, gradients_.size()).second) {
    return absl::InvalidArgumentError(context + " was added twice; give each a name of its own");
  }
  gradients_.push_back(
      {.name = std::move(name), .tensor = tensor, .options = options, .moves = moves});
  Gradient& added = gradients_.back();
  if (const auto old = cleared_.find(added.name);
      old != cleared_.end() && Alike(old->second.kept, tensor)) {
    added.kept = old->second.kept;
    added.kept_buffer = old->second.kept_buffer;
  }
  built_ = false;
  return absl::OkStatus();
}

void Buckets::Clear() {
  for (const Gradient& gradient : gradients_) {
    if (gradient.kept_buffer != nullptr) cleared_[gradient.name] = gradient;
  }
  gradients_.clear();
  by_name_.clear();
  built_ = false;
}

absl::Status Buckets::Rebind(const std::string& name, Tensor tensor) {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return NoSuchGradient(name);
  Gradient& gradient = gradients_[found->second];
  absl::Status status = ValidateFloats(tensor);
  tensor = Normalized(tensor);
  if (status.ok() && !Alike(tensor, gradient.tensor)) {
    status = absl::InvalidArgumentError(
        absl::StrCat("it is now ", FormOf(tensor), " but was added as ", FormOf(gradient.tensor)));
  } else if (gradient.mark != Mark::kOpen && tensor.data() != gradient.tensor.data()) {
    status = absl::FailedPreconditionError("it was moved after it was declared ready or unused");
  }
  if (!status.ok()) return base::Annotate(status, "gradient " + base::Quoted(name));
  gradient.tensor = tensor;
  moved_ = true;
  return absl::OkStatus();
}

absl::Status Buckets::CheckMemory() {
  for (const Gradient& gradient : gradients_) RETURN_IF_ERROR(CheckBound(gradient));
  if (moved_) RETURN_IF_ERROR(CheckOverlap());
  moved_ = false;
  return absl::OkStatus();
}

absl::Status Buckets::Build() {
  if (built_) return absl::OkStatus();
  RETURN_IF_ERROR(CheckOverlap());
  cleared_.clear();
  buckets_.clear();
  std::map<std::tuple<DataType, Device::Kind, int>, size_t> filling;
  for (size_t index = 0; index < gradients_.size(); ++index) {
    Gradient& gradient = gradients_[index];
    const DataType type = gradient.tensor.type();
    const Device device = gradient.tensor.device();
    const std::tuple key(type, device.kind, device.index);
    if (!filling.contains(key) ||
        buckets_[filling[key]].count * SizeOf(type) >= options_.bucket_bytes) {
      filling[key] = buckets_.size();
      buckets_.push_back({.type = type, .device = device});
    }
    Bucket& bucket = buckets_[filling[key]];
    // Each gradient starts a block, so that its scale is not set by a neighbour's larger values.
    if (BitsFor(type) != 0) {
      bucket.count = collective::BlocksFor(bucket.count) * collective::kBlockValues;
    }
    gradient.offset = bucket.count;
    bucket.count += gradient.tensor.count();
    bucket.gradients.push_back(index);
    ++bucket.open;
  }
  std::ranges::sort(buckets_, {}, [](const Bucket& bucket) { return bucket.gradients.back(); });
  for (size_t index = 0; index < buckets_.size(); ++index) {
    Bucket& bucket = buckets_[index];
    for (const size_t position : bucket.gradients) gradients_[position].bucket = index;
    const size_t bytes =
        bucket.count * std::max(SizeOf(bucket.type), SizeOf(WireType(bucket.type)));
    absl::StatusOr<collective::Allocation> buffer = collective::Allocate(bucket.device, bytes);
    if (!buffer.ok()) {
      return base::Annotate(buffer.status(),
                            absl::StrCat("cannot make a bucket of ", bytes, " bytes"));
    }
    bucket.buffer = *std::move(buffer);
  }
  built_ = true;
  return absl::OkStatus();
}

// The same memory under two names would be counted twice in a norm, and clipped twice.
absl::Status Buckets::CheckOverlap() const {
  std::multimap<uintptr_t, const Gradient*> by_address;
  for (const Gradient& gradient : gradients_) {
    if (gradient.tensor.count() == 0 || Unbound(gradient.tensor)) continue;
    by_address.emplace(reinterpret_cast<uintptr_t>(gradient.tensor.data()), &gradient);
  }
  const auto clash = std::ranges::adjacent_find(by_address, [](const auto& a, const auto& b) {
    return a.first + a.second->tensor.bytes() > b.first;
  });
  if (clash == by_address.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "gradients ", base::Quoted(clash->second->name), " and ",
      base::Quoted(std::next(clash)->second->name), " share memory; add tied weights once"));
}

std::string Buckets::Describe() const {
  std::string text =
      absl::StrFormat("the options {op %s, predivide %.17g, bucket_bytes %d, wire %s}\n",
                      options_.op == ReduceOp::kSum ? "sum" : "average", options_.predivide,
                      options_.bucket_bytes, WireName(options_.wire));
  for (const Gradient& gradient : gradients_) {
    absl::StrAppend(&text, "\"", base::Printable(gradient.name), "\" (", gradient.tensor.count(),
                    " x ", NameOf(gradient.tensor.type()),
                    collective::OnGpu(gradient.tensor) ? ", on a GPU" : "",
                    gradient.options.sharded ? "" : ", not sharded", ")\n");
  }
  return text;
}

const Buckets::Gradient* Buckets::Find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &gradients_[found->second];
}

void Buckets::ClearMarks() {
  for (Gradient& gradient : gradients_) {
    gradient.mark = Mark::kOpen;
    if (!gradient.moves) continue;
    gradient.tensor = {nullptr, gradient.tensor.count(), gradient.tensor.type(),
                       gradient.tensor.device()};
  }
  for (Bucket& bucket : buckets_) bucket.open = bucket.gradients.size();
}

absl::Status Buckets::SetMark(const std::string& name, Mark mark) {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return NoSuchGradient(name);
  Gradient& gradient = gradients_[found->second];
  RETURN_IF_ERROR(CheckBound(gradient));
  if (gradient.mark != Mark::kOpen) {
    return absl::FailedPreconditionError(
        absl::StrCat("gradient ", base::Quoted(name),
                     " was declared ready or unused twice in one step; call "
                     "Ready only in the last micro-batch"));
  }
  gradient.mark = mark;
  --buckets_[gradient.bucket].open;
  return absl::OkStatus();
}

void Buckets::Gather(size_t bucket, bool computed) {
  for (const size_t position : buckets_[bucket].gradients) {
    Gradient& gradient = gradients_[position];
    gradient.present = computed && gradient.mark != Mark::kUnused;
    if (gradient.kept_buffer == nullptr) continue;
    if (gradient.present) {
      arithmetic_.Add(gradient.tensor, gradient.kept);
    } else {
      arithmetic_.Divide(gradient.tensor, gradient.kept, 1);
    }
    gradient.present = true;
    gradient.kept_buffer.reset();
  }
}

Tensor Buckets::Pack(size_t bucket) {
  const DataType wire = WireType(buckets_[bucket].type);
  const Tensor contents = Contents(buckets_[bucket], wire);
  std::vector<collective::TensorPair> present;
  size_t end = 0;
  for (const size_t position : buckets_[bucket].gradients) {
    const Gradient& gradient = gradients_[position];
    if (end < gradient.offset) arithmetic_.Zero(contents.Slice(end, gradient.offset - end));
    end = gradient.offset + gradient.tensor.count();
    if (gradient.present) {
      present.push_back({Slot(gradient, wire), gradient.tensor});
    } else {
      arithmetic_.Zero(Slot(gradient, wire));
    }
  }
  arithmetic_.Divide(present, options_.predivide);
  return contents;
}

void Buckets::Unpack(double divisor, std::span<const double> uses) {
  std::vector<collective::TensorPair> all;
  all.reserve(gradients_.size());
  for (size_t position = 0; position < gradients_.size(); ++position) {
    const Gradient& gradient = gradients_[position];
    if (uses[position] > 0) {
      all.push_back({gradient.tensor, Slot(gradient, WireType(gradient.tensor.type()))});
    } else {
      arithmetic_.Zero(gradient.tensor);  // Its slot may hold error feedback.
    }
  }
  arithmetic_.Divide(all, divisor / options_.predivide);
}

void Buckets::Keep() {
  for (Gradient& gradient : gradients_) {
    if (!gradient.present) continue;
    gradient.kept = Slot(gradient, gradient.tensor.type());
    gradient.kept_buffer = buckets_[gradient.bucket].buffer.owner;
    arithmetic_.Divide(gradient.kept, gradient.tensor, 1);
  }
}

void Buckets::DiscardKept() {
  for (Gradient& gradient : gradients_) gradient.kept_buffer.reset();
  cleared_.clear();
}

void Buckets::ZeroGradients() {
  for (const Gradient& gradient : gradients_) {
    if (!Unbound(gradient.tensor)) arithmetic_.Zero(gradient.tensor);
  }
}

int Buckets::BitsFor(DataType type) const {
  if (type == DataType::kFloat64) return 0;
  if (options_.wire == WireFormat::kInt8) return 8;
  return options_.wire == WireFormat::kInt4 ? 4 : 0;
}

DataType Buckets::WireType(DataType type) const {
  if (BitsFor(type) != 0) return DataType::kFloat32;
  if (options_.wire == WireFormat::kWiden && SizeOf(type) == 2) return DataType::kFloat32;
  if (options_.wire == WireFormat::kCompress && type == DataType::kFloat32) {
    return DataType::kBFloat16;
  }
  return type;
}

Tensor Buckets::Contents(const Bucket& bucket, DataType type) {
  const Tensor& bytes = bucket.buffer.bytes;
  return {bytes.data(), bucket.count, type, bucket.device, bytes.stream()};
}

Tensor Buckets::Slot(const Gradient& gradient, DataType type) const {
  return Contents(buckets_[gradient.bucket], type).Slice(gradient.offset, gradient.tensor.count());
}

}  // namespace lightship::client
