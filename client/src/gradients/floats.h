#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/collective/collective.h"
#include "lib/collective/memory.h"

namespace lightship::client {

// InvalidArgument unless `tensor` is valid and of a floating-point type.
inline absl::Status ValidateFloats(const Tensor& tensor) {
  RETURN_IF_ERROR(collective::Validate(tensor));
  const DataType type = tensor.type();
  if (type == DataType::kFloat16 || type == DataType::kBFloat16 || type == DataType::kFloat32 ||
      type == DataType::kFloat64) {
    return collective::CheckDevice(tensor);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("its type is ", NameOf(type), "; use fp16, bf16, fp32 or fp64"));
}

}  // namespace lightship::client
