// A parser as the fuzzer sees it: bytes go in, and a broken property aborts.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/check.h"

namespace sapwood::fuzz {

using Texts = std::vector<std::string>;

struct Target {
  std::string_view name;
  // Whether the parser accepts the input. It may refuse any input, but only in its documented way.
  bool (*run)(std::string_view input);
  Texts (*seeds)();               // which it accepts
  Texts (*words)() = nullptr;     // a dictionary, beside the keys and strings of seeds in JSON
  int max_input_bytes = 4 << 10;  // or the size of the largest seed
};

extern const Target kJson, kHttp, kMultipart, kBatchFiles, kRequests, kTemplates, kReplies,
    kTokenizers, kSafetensors, kGguf, kStoredPages, kPeerMessages;

std::span<const Target* const> all_targets();

// A folder that lasts as long as the process.
const std::filesystem::path& scratch_folder();
std::filesystem::path write_file(const std::filesystem::path& path, std::string_view bytes);

// The words of a list that spaces separate.
Texts split_words(std::string_view list);

// A value as it lies in memory.
std::string bytes_in(const auto& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Takes the first byte, or 0 from an empty input, as a choice among `count`.
size_t take_choice(std::string_view& input, size_t count);

}  // namespace sapwood::fuzz
