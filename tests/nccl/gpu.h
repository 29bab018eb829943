#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "lib/collective/cuda/stream.h"
#include "tests/collective/values.h"

// A GPU for tests: the stand-in, which is loaded before they start, or with TEST_ON_GPU=1 the real
// one. These throw on an error.
namespace lightship::test {

bool OnRealGpu();

// See stand_in/controls.h. On a real GPU, setting does nothing and all are 0.
void SetControl(const char* control, int64_t value = 1);
int64_t ReadControl(const char* control);

#define NEEDS_STAND_IN() \
  if (::lightship::test::OnRealGpu()) GTEST_SKIP() << "a real GPU cannot be made to do this"

collective::cuda::Gpu& TheGpu(int index = 0);

// Where the trainer's work goes.
collective::cuda::Stream& ComputeStream();

// Holds up the compute stream for as long as it exists.
class StreamBlocker {
 public:
  StreamBlocker();
  ~StreamBlocker() { *over_ = true; }

 private:
  std::shared_ptr<std::atomic<bool>> over_ = std::make_shared<std::atomic<bool>>();
};

// Values on the host or on the GPU. A write to the GPU is only queued, on the compute stream, and a
// read uses another stream. So the product has to order itself after the one and finish before the
// other, or the stand-in objects.
class Array {
 public:
  Array(Values values, bool on_gpu);
  Array(Array&&) = default;
  ~Array();

  const Tensor& tensor() const { return tensor_; }
  void Write(Values values);
  Values Read();

  // Waits for the last write. Use it before reading an array that the product may not have touched.
  Array& Settled();

 private:
  Values host_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<void> pinned_;
  Tensor tensor_;
};

}  // namespace lightship::test
