#include "tests/nccl/gpu.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>

#include "tests/nccl/stand_in/controls.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

namespace cuda = collective::cuda;

void* LoadOrThrow(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

template <typename Signature>
Signature* FromDriver(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(LoadOrThrow("libcuda.so.1"), name));
}

// The product then finds it as it would find PyTorch's copy of NCCL: already loaded.
class StandInLoader : public testing::Environment {
  void SetUp() override {
    if (OnRealGpu()) return;
    const char* moved = std::getenv("TEST_STAND_IN");
    const std::string folder = moved == nullptr ? STAND_IN_FOLDER : moved;
    LoadOrThrow(folder + "/libcuda.so.1");
    if (std::getenv("TEST_WITHOUT_NCCL") == nullptr) LoadOrThrow(folder + "/libnccl.so.2");
  }
};
const testing::Environment* const kLoader = testing::AddGlobalTestEnvironment(new StandInLoader);

cuda::Stream& ReadingStream() {
  static cuda::Stream* const stream = Require(cuda::Stream::Create(TheGpu())).release();
  return *stream;
}

}  // namespace

bool OnRealGpu() {
  const char* value = std::getenv("TEST_ON_GPU");
  return value != nullptr && std::string(value) == "1";
}

void SetControl(const char* control, int64_t value) {
  if (!OnRealGpu()) FromDriver<decltype(StandInSet)>("StandInSet")(control, value);
}

int64_t ReadControl(const char* control) {
  return OnRealGpu() ? 0 : FromDriver<decltype(StandInGet)>("StandInGet")(control);
}

cuda::Gpu& TheGpu(int index) { return *Require(cuda::Gpu::Get(index)); }

cuda::Stream& ComputeStream() {
  static cuda::Stream* const stream = Require(cuda::Stream::Create(TheGpu())).release();
  return *stream;
}

StreamBlocker::StreamBlocker() {
  using Flag = std::shared_ptr<std::atomic<bool>>;
  const auto wait = [](void* argument) {
    const std::unique_ptr<Flag> over(static_cast<Flag*>(argument));
    while (!**over) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  const cuda::Gpu::Scope scope(TheGpu());
  const auto launch =
      FromDriver<cuda::Result(CUstream_st*, void (*)(void*), void*)>("cuLaunchHostFunc");
  Require(StatusOf(TheGpu().driver(), "cuLaunchHostFunc",
                   launch(ComputeStream().handle(), wait, new Flag(over_))));
}

Array::Array(Values values, bool on_gpu) : host_(values), tensor_(host_.tensor()) {
  if (!on_gpu) return;
  memory_ = Require(ComputeStream().Allocate(tensor_.bytes()));
  pinned_ = Require(TheGpu().Pin(tensor_.bytes()));
  tensor_ = {memory_.get(), tensor_.count(), tensor_.type(), TheGpu().device(),
             ComputeStream().handle()};
  Write(std::move(values));
}

// The pinned memory must not be used again while a write is on its way.
Array::~Array() {
  if (memory_ != nullptr) ComputeStream().Finish().IgnoreError();
}

void Array::Write(Values values) {
  if (tensor_.count() == 0) return;
  std::memcpy(memory_ ? pinned_.get() : tensor_.data(), values.bytes().data(), tensor_.bytes());
  if (memory_) Require(ComputeStream().Copy(memory_.get(), pinned_.get(), tensor_.bytes()));
}

Values Array::Read() {
  if (memory_ != nullptr && tensor_.count() > 0) {
    Require(ReadingStream().Copy(pinned_.get(), memory_.get(), tensor_.bytes()));
    Require(ReadingStream().Finish());
    std::memcpy(host_.bytes().data(), pinned_.get(), tensor_.bytes());
  }
  return host_;
}

Array& Array::Settled() {
  if (memory_ != nullptr) Require(ComputeStream().Finish());
  return *this;
}

}  // namespace lightship::test
