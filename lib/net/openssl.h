#pragma once

#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <memory>
#include <string>
#include <vector>

// Ownership of OpenSSL's objects, and reading them from PEM text.
namespace lightship::net::openssl {

struct Free {
  void operator()(BIO* object) const { BIO_free(object); }
  void operator()(EVP_PKEY* object) const { EVP_PKEY_free(object); }
  void operator()(SSL* object) const { SSL_free(object); }
  void operator()(SSL_CTX* object) const { SSL_CTX_free(object); }
  void operator()(SSL_SESSION* object) const { SSL_SESSION_free(object); }
  void operator()(X509* object) const { X509_free(object); }
};

template <typename T>
using Owned = std::unique_ptr<T, Free>;

inline Owned<BIO> Reader(const std::string& pem) {
  return Owned<BIO>(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())));
}

// A password callback that refuses. Without one, OpenSSL would prompt on the terminal.
inline int NoPassword(char*, int, int, void*) { return -1; }

inline std::vector<Owned<X509>> Certificates(const std::string& pem) {
  const Owned<BIO> reader = Reader(pem);
  std::vector<Owned<X509>> certificates;
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next);
  }
  return certificates;
}

inline Owned<EVP_PKEY> PrivateKey(const std::string& pem) {
  return Owned<EVP_PKEY>(PEM_read_bio_PrivateKey(Reader(pem).get(), nullptr, NoPassword, nullptr));
}

}  // namespace lightship::net::openssl
