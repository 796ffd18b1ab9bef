#include "base/text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "base/utf8.h"

namespace sapwood {
namespace {

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit_at = [&](size_t offset) -> char32_t {
    const auto first = static_cast<unsigned char>(bytes[offset]);
    const auto second = static_cast<unsigned char>(bytes[offset + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (size_t offset = 0; offset + 1 < bytes.size(); offset += 2) {
    char32_t code = unit_at(offset);
    if (code >> 10 == 0x36 && offset + 3 < bytes.size() && unit_at(offset + 2) >> 10 == 0x37) {
      offset += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit_at(offset) & 0x3ff);
    }
    const bool lone_surrogate = code >> 11 == 0x1b;
    append_utf8(text, lone_surrogate ? kReplacementCharacter : code);
  }
  return text;
}

struct FileCloser {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

std::string clean_text(std::string_view bytes) {
  std::string text;
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    text = from_utf16(bytes.substr(2), bytes[0] == '\xfe');
  } else {
    text = bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
  }
  size_t kept = 0;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] != '\r' || text[index + 1] != '\n') {
      text[kept++] = text[index];
    }
  }
  text.resize(kept);
  return text;
}

void refuse_lfs_pointer(std::string_view start, std::string_view name) {
  if (start.starts_with("version https://git-lfs")) {
    throw StartupError("{} is a Git LFS pointer; run `git lfs pull` to get its contents", name);
  }
}

std::string read_text_file(const std::filesystem::path& path) {
  const std::unique_ptr<std::FILE, FileCloser> file(std::fopen(path.c_str(), "rb"));
  std::string bytes;
  std::array<char, 65536> block{};
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
  }
  if (!file || std::ferror(file.get()) != 0) {
    throw StartupError("cannot read {}: {}", path.string(), std::strerror(errno));
  }
  return clean_text(bytes);
}

Json read_json_file(const std::filesystem::path& path) {
  std::string text = read_text_file(path);
  Result<Json> parsed = Json::parse(text);
  // Python writes this word, which is no JSON, and published configs have it.
  constexpr std::string_view kInfinity = " Infinity";
  if (!parsed && text.find(kInfinity) != std::string::npos) {
    for (size_t at = 0; (at = text.find(kInfinity, at)) != std::string::npos;) {
      text.replace(at, kInfinity.size(), " 1.0e+308");
    }
    parsed = Json::parse(text);
  }
  if (!parsed) {
    throw StartupError("{}: {}", path.string(), parsed.error().message);
  }
  return *std::move(parsed);
}

}  // namespace sapwood
