#include "lightship/norm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "absl/strings/str_cat.h"
#include "client/src/gradients/clip.h"
#include "client/src/gradients/floats.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/kernels.h"
#include "lib/collective/memory.h"

namespace lightship {
namespace {

// Independent partial results let the compiler use vector instructions.
constexpr size_t kWays = 8;

template <typename T, typename Term, typename Merge>
double Fold(std::span<const T> values, Term term, Merge merge) {
  std::array<double, kWays> partial{};
  size_t i = 0;
  for (; i + kWays <= values.size(); i += kWays) {
    for (size_t way = 0; way < kWays; ++way) {
      partial[way] = merge(partial[way], term(values[i + way]));
    }
  }
  double result = 0;
  for (; i < values.size(); ++i) result = merge(result, term(values[i]));
  for (const double value : partial) result = merge(result, value);
  return result;
}

constexpr auto kAdd = [](double a, double b) { return a + b; };
constexpr auto kLarger = [](double a, double b) { return b > a || std::isnan(b) ? b : a; };
constexpr auto kMagnitude = [](double x) { return std::abs(x); };

// Adds |x|^p to `total`, or for an infinite p takes the largest |x|.
template <typename T>
double Accumulate(double total, std::span<const T> values, double p) {
  if (std::isinf(p)) return kLarger(total, Fold(values, kMagnitude, kLarger));
  if (p == 1) return total + Fold(values, kMagnitude, kAdd);
  if (p == 2) return total + Fold(values, [](double x) { return x * x; }, kAdd);
  return total + Fold(values, [p](double x) { return std::pow(std::abs(x), p); }, kAdd);
}

double Accumulate(double total, const Tensor& tensor, double p) {
  if (tensor.type() == DataType::kFloat64) {
    return Accumulate<double>(total, {static_cast<double*>(tensor.data()), tensor.count()}, p);
  }
  if (tensor.type() == DataType::kFloat32) {
    return Accumulate<float>(total, {static_cast<float*>(tensor.data()), tensor.count()}, p);
  }
  std::array<float, 2048> wide{};
  for (size_t offset = 0; offset < tensor.count(); offset += wide.size()) {
    const size_t count = std::min(wide.size(), tensor.count() - offset);
    collective::Divide(Tensor(wide.data(), count), tensor.Slice(offset, count), 1);
    total = Accumulate<float>(total, {wide.data(), count}, p);
  }
  return total;
}

absl::StatusOr<double> LocalTotal(const std::vector<Tensor>& tensors, double p) {
  double total = 0;
  std::vector<Tensor> on_gpus;
  for (const Tensor& tensor : tensors) {
    if (collective::OnGpu(tensor)) {
      on_gpus.push_back(tensor);
    } else {
      total = Accumulate(total, tensor, p);
    }
  }
  if (on_gpus.empty()) return total;
  ASSIGN_OR_RETURN(const std::vector<double> parts, collective::FoldOnGpus(on_gpus, p));
  return Accumulate<double>(total, parts, std::isinf(p) ? p : 1);
}

absl::Status Validate(const std::vector<Tensor>& tensors, double p,
                      const std::vector<ProcessGroup*>& groups) {
  if (std::isnan(p) || p <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("p is ", p, "; it must be positive or infinity"));
  }
  if (std::ranges::count(groups, nullptr) > 0) return absl::InvalidArgumentError("a group is null");
  for (size_t i = 0; i < tensors.size(); ++i) {
    RETURN_IF_ERROR(base::Annotate(client::ValidateFloats(tensors[i]), absl::StrCat("tensor ", i)));
  }
  return absl::OkStatus();
}

// Computes the norm over all the groups. `status` is any error that the caller has already found.
// Even after an error it must run the collectives, or the other ranks would wait in them.
absl::StatusOr<double> Norm(const std::vector<Tensor>& tensors, double p,
                            const std::vector<ProcessGroup*>& groups, absl::Status status) {
  status.Update(Validate(tensors, p, groups));
  const absl::StatusOr<double> local = status.ok() ? LocalTotal(tensors, p) : status;
  status.Update(local.status());
  double total = local.value_or(0);
  std::array<double, 2> shared{};
  for (ProcessGroup* group : groups) {
    if (group == nullptr) continue;
    shared = {total, status.ok() ? 0.0 : 1.0};
    status.Update(
        group->Allreduce(Tensor(shared), std::isinf(p) ? ReduceOp::kMax : ReduceOp::kSum).Wait());
    total = shared[0];
    if (shared[1] != 0) status.Update(absl::AbortedError("another rank could not take the norm"));
  }
  RETURN_IF_ERROR(status);
  if (std::isinf(p)) return total;
  return p == 2 ? std::sqrt(total) : std::pow(total, 1 / p);
}

}  // namespace

absl::StatusOr<double> client::Clip(const std::vector<Tensor>& counted,
                                    const std::vector<Tensor>& scaled, double max_norm, double p,
                                    const std::vector<ProcessGroup*>& groups,
                                    std::optional<void*> stream) {
  absl::Status valid;
  if (std::isnan(max_norm) || max_norm < 0) {
    valid = absl::InvalidArgumentError(
        absl::StrCat("max_norm is ", max_norm, "; it must not be negative"));
  }
  ASSIGN_OR_RETURN(const double norm, Norm(counted, p, groups, valid));
  if (std::isfinite(norm) && norm > max_norm) {
    collective::Arithmetic arithmetic;
    std::vector<collective::TensorPair> pairs;
    pairs.reserve(scaled.size());
    for (const Tensor& tensor : scaled) pairs.push_back({tensor, tensor});
    arithmetic.Divide(pairs, norm / max_norm);
    RETURN_IF_ERROR(stream ? arithmetic.FinishOnStreams(*stream) : arithmetic.Finish());
  }
  return norm;
}

absl::StatusOr<double> GlobalNorm(const std::vector<Tensor>& tensors, double p,
                                  const std::vector<ProcessGroup*>& groups) {
  return base::CatchAsStatus([&] { return Norm(tensors, p, groups, absl::OkStatus()); });
}

absl::StatusOr<double> ClipGlobalNorm(const std::vector<Tensor>& tensors, double max_norm, double p,
                                      const std::vector<ProcessGroup*>& groups) {
  return base::CatchAsStatus([&] { return client::Clip(tensors, tensors, max_norm, p, groups); });
}

}  // namespace lightship
