#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "server/store/store.h"
#include "tests/support/wait.h"

// What every store must do. Instantiate StoreTest with the kinds to check.
namespace lightship::server {

// An empty store, and whatever it needs to run.
class Backend {
 public:
  virtual ~Backend() = default;

  // Opens another client of the same records.
  virtual std::shared_ptr<Store> Open() = 0;
};

struct StoreKind {
  const char* name;
  std::unique_ptr<Backend> (*make)();
  // Skips the test and returns false if its servers are missing.
  bool (*available)() = [] { return true; };
};

template <typename T>
std::unique_ptr<Backend> Make() {
  return std::make_unique<T>();
}

inline std::string NameOf(const testing::TestParamInfo<StoreKind>& kind) { return kind.param.name; }

class StoreTest : public testing::TestWithParam<StoreKind> {
 protected:
  void SetUp() override {
    if (!GetParam().available()) return;
    backend_ = GetParam().make();
    store_ = backend_->Open();
  }

  std::string Put(const std::string& key, const std::string& version, const std::string& value) {
    return test::Require(store_->CompareAndSwap(key, version, value));
  }
  Versioned Get(const std::string& key) { return test::Require(store_->Read(key)); }

  std::unique_ptr<Backend> backend_;
  std::shared_ptr<Store> store_;
};

}  // namespace lightship::server
