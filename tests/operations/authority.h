#pragma once

#include <chrono>
#include <string>

#include "lib/net/credentials.h"
#include "lib/net/openssl.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {

// A certificate authority that keeps its files in a directory of its own.
class Authority {
 public:
  Authority();

  std::string ca() const { return directory_ / "0.crt"; }

  // A certificate for servers and clients alike. `names` is like "IP:127.0.0.1,DNS:localhost".
  net::TlsFiles Issue(const std::string& names = "IP:127.0.0.1",
                      std::chrono::seconds life = std::chrono::hours(1));

 private:
  net::TlsFiles Sign(int extension, const std::string& value, std::chrono::seconds life);

  TempDir directory_;
  int issued_ = 0;
  net::openssl::Owned<EVP_PKEY> key_;
  net::openssl::Owned<X509> root_;
};

}  // namespace lightship::test
