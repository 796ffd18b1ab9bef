#include "media/source.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <fstream>
#include <optional>

#include "base/base64.h"
#include "media/download.h"
#include "media/image.h"

namespace sapwood::media {
namespace {

namespace fs = std::filesystem;

bool has_scheme(std::string_view url, std::string_view scheme) {
  return std::ranges::equal(url.substr(0, scheme.size()), scheme, {},
                            [](unsigned char letter) { return std::tolower(letter); });
}

std::string unescape(std::string_view text) {
  std::string plain;
  for (size_t index = 0; index < text.size(); ++index) {
    const char* digits = text.data() + index + 1;
    uint8_t byte = text[index];
    if (uint8_t value = 0; byte == '%' && index + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, value, 16).ptr == digits + 2) {
      byte = value;
      index += 2;
    }
    plain.push_back(static_cast<char>(byte));
  }
  return plain;
}

// Tools break base64 into lines, and some escape it or use the alphabet for URLs.
std::optional<std::string> decode_leniently(std::string_view text) {
  if (std::optional<std::string> bytes = decode_base64(text)) {
    return bytes;
  }
  std::string clean = unescape(text);
  std::erase_if(clean, [](unsigned char letter) { return std::isspace(letter) != 0; });
  std::ranges::replace(clean, '-', '+');
  std::ranges::replace(clean, '_', '/');
  return decode_base64(clean);
}

// The media type is ignored, since clients often get it wrong.
Result<std::string> read_data_url(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos) {
    return invalid("its data URL has no comma");
  }
  if (!url.substr(0, comma).ends_with(";base64")) {
    return unescape(url.substr(comma + 1));
  }
  std::optional<std::string> bytes = decode_leniently(url.substr(comma + 1));
  if (!bytes) {
    return invalid("its data URL is not valid base64");
  }
  return *std::move(bytes);
}

// One message for all failures, so that nobody learns what lies outside the folder.
Result<std::string> read_file(const std::string& name, const SourceRules& rules) {
  const Error refusal = invalid("it is no readable file within --allowed-local-media-path");
  const fs::path& folder = rules.allowed_folder;
  if (folder.empty() || name.find('\0') != std::string::npos) {
    return refusal;
  }
  std::error_code error;
  const fs::path path = fs::canonical(name, error);
  if (error || std::ranges::mismatch(folder, path).in1 != folder.end()) {
    return refusal;
  }
  const uintmax_t size = fs::file_size(path, error);  // fails unless the file is regular
  if (error) {
    return refusal;
  }
  std::string bytes(std::min<uintmax_t>(size, rules.max_bytes + 1), '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    return refusal;
  }
  return bytes;
}

Result<std::string> read_local(std::string_view url, const SourceRules& rules) {
  if (has_scheme(url, "data:")) {
    return read_data_url(url);
  }
  if (constexpr std::string_view kFile = "file://"; has_scheme(url, kFile)) {
    return read_file(unescape(url.substr(kFile.size())), rules);
  }
  // The base64 of a JPEG file begins with a slash, as a path does.
  if (std::optional<std::string> bytes = decode_leniently(url); bytes && is_image_file(*bytes)) {
    return *std::move(bytes);
  }
  if (url.starts_with('/')) {
    return read_file(std::string(url), rules);
  }
  return invalid("it is neither an http, https or data URL nor an image in base64");
}

}  // namespace

bool is_remote(std::string_view url) {
  return has_scheme(url, "http://") || has_scheme(url, "https://");
}

Result<std::string> read_source(std::string_view url, const SourceRules& rules,
                                const std::function<bool()>& is_wanted) {
  if (is_remote(url)) {
    return download(std::string(url), rules, is_wanted);
  }
  Result<std::string> bytes = read_local(url, rules);
  if (bytes && bytes->size() > rules.max_bytes) {
    return invalid("it has more than {} bytes", rules.max_bytes);
  }
  return bytes;
}

}  // namespace sapwood::media
