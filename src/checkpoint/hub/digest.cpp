#include "checkpoint/hub/digest.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "base/error.h"

namespace sapwood::hub {
namespace {

std::string hex_digest(const EVP_MD* algorithm, std::string_view prefix, const File& file) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  if (EVP_DigestInit(context.get(), algorithm) != 1) {
    throw StartupError("OpenSSL cannot compute {} hashes", EVP_MD_get0_name(algorithm));
  }
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::vector<std::byte> buffer(256 << 10);
  const int64_t bytes = file.bytes();
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(buffer)) {
    const std::span block(buffer.data(), std::min(std::ssize(buffer), bytes - offset));
    file.read(offset, block);
    EVP_DigestUpdate(context.get(), block.data(), block.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal(context.get(), digest.data(), &length);
  std::string hex;
  for (const unsigned char byte : std::span(digest.data(), length)) {
    hex += format("{:02x}", byte);
  }
  return hex;
}

}  // namespace

bool matches_etag(const File& file, std::string_view etag) {
  switch (etag.size()) {
    case 64:
      return hex_digest(EVP_sha256(), "", file) == etag;
    case 40:
      return hex_digest(EVP_sha1(), format("blob {}{}", file.bytes(), '\0'), file) == etag;
    default:
      return true;
  }
}

}  // namespace sapwood::hub
