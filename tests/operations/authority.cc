#include "tests/operations/authority.h"

#include <openssl/ec.h>
#include <openssl/x509v3.h>

#include <utility>

namespace lightship::test {

using net::openssl::Owned;

Authority::Authority() { Sign(NID_basic_constraints, "critical,CA:TRUE", std::chrono::hours(1)); }

net::TlsFiles Authority::Issue(const std::string& names, std::chrono::seconds life) {
  return Sign(NID_subject_alt_name, names, life);
}

// The first certificate signs itself, and becomes the root.
net::TlsFiles Authority::Sign(int extension, const std::string& value, std::chrono::seconds life) {
  const std::string stem = directory_ / std::to_string(issued_);
  const std::string subject = stem.substr(stem.size() - 8);
  Owned<EVP_PKEY> key(EVP_EC_gen("P-256"));
  Owned<X509> owned(X509_new());
  X509* certificate = owned.get();
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), ++issued_);
  X509_gmtime_adj(X509_getm_notBefore(certificate), -3600);
  X509_gmtime_adj(X509_getm_notAfter(certificate), life.count());
  X509_set_pubkey(certificate, key.get());
  X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(subject.c_str()), -1, -1, 0);
  X509_set_issuer_name(certificate, X509_get_subject_name(root_ ? root_.get() : certificate));
  X509_EXTENSION* added = X509V3_EXT_conf_nid(nullptr, nullptr, extension, value.c_str());
  X509_add_ext(certificate, added, -1);
  X509_EXTENSION_free(added);
  X509_sign(certificate, root_ ? key_.get() : key.get(), EVP_sha256());

  net::TlsFiles files = {.cert = stem + ".crt", .key = stem + ".key"};
  PEM_write_bio_X509(Owned<BIO>(BIO_new_file(files.cert.c_str(), "w")).get(), certificate);
  PEM_write_bio_PrivateKey(Owned<BIO>(BIO_new_file(files.key.c_str(), "w")).get(), key.get(),
                           nullptr, nullptr, 0, nullptr, nullptr);
  if (!root_) {
    root_ = std::move(owned);
    key_ = std::move(key);
  }
  return files;
}

}  // namespace lightship::test
