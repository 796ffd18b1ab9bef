#include "base/sha256.h"

#include <openssl/evp.h>

#include <memory>

#include "base/check.h"

namespace sapwood {

Digest sha256(std::initializer_list<std::span<const std::byte>> parts) {
  // Finding the algorithm and making a context each cost more than hashing a page of tokens.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  thread_local const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                                EVP_MD_CTX_free);
  SAPWOOD_CHECK(EVP_DigestInit_ex(context.get(), algorithm, nullptr) == 1);
  for (const std::span<const std::byte> part : parts) {
    EVP_DigestUpdate(context.get(), part.data(), part.size());
  }
  Digest digest{};
  EVP_DigestFinal_ex(context.get(), digest.data(), nullptr);
  return digest;
}

}  // namespace sapwood
