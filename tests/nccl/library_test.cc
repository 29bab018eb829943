// The real libraries, or the errors that their absence gives. A process loads them once, so each
// test needs one of its own.

#include <dlfcn.h>

#include <cstdlib>

#include "lib/collective/cuda/api.h"
#include "lightship/manager.h"
#include "tests/support/status_matchers.h"

namespace lightship::collective::cuda {
namespace {

using test::Fails;
constexpr auto kUnusable = absl::StatusCode::kFailedPrecondition;

// Runs `body` in a child.
template <typename Body>
void Afresh(Body body) {
  EXPECT_EXIT((body(), std::_Exit(testing::Test::HasFailure() ? 1 : 0)), testing::ExitedWithCode(0),
              "");
}

bool Installed(const char* library) { return dlopen(library, RTLD_NOW | RTLD_LOCAL) != nullptr; }

int InstalledNcclVersion() {
  int version = 0;
  void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  reinterpret_cast<int (*)(int*)>(dlsym(library, "ncclGetVersion"))(&version);
  return version;
}

absl::Status ConnectWithNccl() {
  return Manager::Connect({.address = "unix:/nonexistent/lighthouse",
                           .backend = Backend::kNccl,
                           .lighthouse_timeout = absl::Milliseconds(100)})
      .status();
}

TEST(RealNccl, HasEverySymbolAndThenThereIsNoGpu) {
  Afresh([] {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    if (!Installed("libnccl.so.2")) {
      EXPECT_THAT(ConnectWithNccl(), Fails(kUnusable, "cannot load NCCL: libnccl.so.2"));
      return;
    }
    if (InstalledNcclVersion() < kOldestNccl) {
      EXPECT_THAT(ConnectWithNccl(), Fails(kUnusable, NcclVersionText(kOldestNccl)));
      return;
    }
    ASSERT_OK_AND_ASSIGN(const Nccl* nccl, LoadNccl());
#define EXPECT_RESOLVED(field, name, ...) EXPECT_NE(nccl->field.call, nullptr) << #name;
    LIGHTSHIP_NCCL_FUNCTIONS(EXPECT_RESOLVED)
    EXPECT_NE(nccl->last_error.call(nullptr), nullptr);
    EXPECT_GE(nccl->version, kOldestNccl);
    EXPECT_THAT(nccl->error_text.call(NcclResult::kInProgress), testing::HasSubstr("in progress"));
    EXPECT_THAT(ConnectWithNccl(), Fails(kUnusable, "backend is nccl: there is no GPU to use"));
  });
}

// The toolkit's stub exports what the driver does, and fails every call.
TEST(RealDriver, HasEverySymbolAndThenThereIsNoGpu) {
  Afresh([] {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const bool loadable = Installed("libcuda.so.1") || Installed(CUDA_STUB);
    EXPECT_THAT(LoadDriver(),
                Fails(kUnusable, loadable ? "check nvidia-smi" : "driver cannot be loaded"));
  });
}

TEST(LoadingNccl, AFailureIsNotKeptAndASuggestedFileIsFound) {
  Afresh([] {
    setenv("NCCL_COMM_ID", "x", 1);
    EXPECT_FALSE(LoadNccl().ok());
    unsetenv("NCCL_COMM_ID");
    SuggestNccl(STAND_IN_NCCL);
    ASSERT_OK_AND_ASSIGN(const Nccl* nccl, LoadNccl());
    EXPECT_STREQ(nccl->error_text.call(NcclResult::kRemoteError), "a remote error");
  });
}

TEST(RealNccl, VariablesThatWouldDefeatAnAbortAreRefused) {
  for (const char* variable : {"NCCL_COMM_BLOCKING", "NCCL_COMM_ID"}) {
    Afresh([&] {
      setenv(variable, "1", 1);
      EXPECT_THAT(ConnectWithNccl(), Fails(kUnusable, variable));
    });
  }
}

}  // namespace
}  // namespace lightship::collective::cuda
