#include "lib/collective/cuda/api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"

namespace lightship::collective::cuda {
namespace {

constexpr char kFinalMark[] = "lightship/final";

template <typename... Parts>
absl::Status Unusable(const Parts&... parts) {
  return Final(absl::FailedPreconditionError(absl::StrCat(parts...)));
}

// Never closed: both libraries leave threads running. The loader looks first among the libraries
// that are already loaded, wherever they came from.
class Library {
 public:
  explicit Library(const char* name, const std::string& path = "")
      : handle_(dlopen(name, kFlags | RTLD_NOLOAD)) {
    if (handle_ == nullptr && !path.empty()) handle_ = dlopen(path.c_str(), kFlags);
    if (handle_ == nullptr) handle_ = dlopen(name, kFlags);
    if (handle_ == nullptr) fault_ = dlerror();
  }

  template <typename Signature>
  void Resolve(Function<Signature>& function) {
    if (handle_ == nullptr) return;
    function.call = reinterpret_cast<Signature*>(dlsym(handle_, function.name));
    if (function.call == nullptr && fault_.empty())
      fault_ = absl::StrCat("it has no ", function.name);
  }

  const std::string& fault() const { return fault_; }

 private:
  static constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;

  void* handle_;
  std::string fault_;
};

#define LIGHTSHIP_RESOLVE(field, ...) library.Resolve(table.field);

std::string TextOf(const Driver& driver, Result result) {
  const char* text = nullptr;
  if (driver.error_text.call(result, &text) != Result::kSuccess) text = nullptr;
  return absl::StrCat(text == nullptr ? "unknown" : text, " (CUDA error ", static_cast<int>(result),
                      ")");
}

absl::StatusOr<const Driver*> OpenDriver() {
  static Driver table;
  Library library("libcuda.so.1");
  LIGHTSHIP_DRIVER_FUNCTIONS(LIGHTSHIP_RESOLVE)
  if (!library.fault().empty()) {
    return Unusable(
        "there is no GPU to use, as NVIDIA's driver cannot be loaded: ", library.fault(),
        "; install one for CUDA 12 or later, or give the container a GPU");
  }
  if (const Result result = table.init.call(0); result != Result::kSuccess) {
    return Unusable("there is no GPU to use: ", TextOf(table, result),
                    "; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  return &table;
}

absl::Status CheckNcclVariables() {
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::strtol(blocking, nullptr, 0) != 0) {
    return Unusable("NCCL_COMM_BLOCKING is set, so a collective could not be cancelled; unset it");
  }
  if (std::getenv("NCCL_COMM_ID") != nullptr) {
    return Unusable("NCCL_COMM_ID is set, so NCCL could not tell quorums apart; unset it");
  }
  return absl::OkStatus();
}

absl::StatusOr<const Nccl*> OpenNccl(const std::string& path) {
  static Nccl table;
  RETURN_IF_ERROR(CheckNcclVariables());
  Library library("libnccl.so.2", path);
  LIGHTSHIP_NCCL_FUNCTIONS(LIGHTSHIP_RESOLVE)
  const std::string remedy = absl::StrCat("; put libnccl.so.2 of ", NcclVersionText(kOldestNccl),
                                          " or later on LD_LIBRARY_PATH, or set backend to gloo");
  if (table.get_version.call != nullptr &&
      table.get_version.call(&table.version) == NcclResult::kSuccess &&
      table.version < kOldestNccl) {
    return Unusable("NCCL ", NcclVersionText(table.version), " is too old to abort safely", remedy);
  }
  if (!library.fault().empty()) return Unusable("cannot load NCCL: ", library.fault(), remedy);
  return &table;
}

#undef LIGHTSHIP_RESOLVE

// A failure is not kept, since the program may yet load a library, as by importing PyTorch.
struct Loaded {
  base::Mutex mutex;
  const Driver* driver ABSL_GUARDED_BY(mutex) = nullptr;
  const Nccl* nccl ABSL_GUARDED_BY(mutex) = nullptr;
  std::string nccl_path ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since threads may outlive main.
Loaded& TheLoaded() {
  static auto* const loaded = new Loaded;
  return *loaded;
}

}  // namespace

absl::StatusOr<const Driver*> LoadDriver() {
  Loaded& loaded = TheLoaded();
  const base::MutexLock lock(loaded.mutex);
  if (loaded.driver == nullptr) {
    ASSIGN_OR_RETURN(loaded.driver, OpenDriver());
  }
  return loaded.driver;
}

absl::StatusOr<const Nccl*> LoadNccl() {
  Loaded& loaded = TheLoaded();
  const base::MutexLock lock(loaded.mutex);
  if (loaded.nccl == nullptr) {
    ASSIGN_OR_RETURN(loaded.nccl, OpenNccl(loaded.nccl_path));
  }
  return loaded.nccl;
}

void SuggestNccl(std::string path) {
  Loaded& loaded = TheLoaded();
  const base::MutexLock lock(loaded.mutex);
  loaded.nccl_path = std::move(path);
}

std::string NcclVersionText(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // The scale changed at 2.9.
  return absl::StrCat(version / major, ".", version % major / 100, ".", version % 100);
}

absl::Status StatusOf(const Driver& driver, const char* call, Result result) {
  if (result == Result::kSuccess) return absl::OkStatus();
  const std::string text = absl::StrCat(call, " failed: ", TextOf(driver, result));
  if (result == Result::kOutOfMemory) return absl::ResourceExhaustedError(text);
  return Final(absl::InternalError(text + "; only a new process can use the GPU again"));
}

absl::Status Final(absl::Status status) {
  status.SetPayload(kFinalMark, absl::Cord());
  return status;
}

bool IsFinal(const absl::Status& status) { return status.GetPayload(kFinalMark).has_value(); }

}  // namespace lightship::collective::cuda
