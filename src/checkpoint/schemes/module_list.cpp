#include "checkpoint/schemes/module_list.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <memory>

namespace sapwood {
namespace {

// Matches as Python's `re.match` does. PCRE2's limit on steps ends a search that backtracks wildly.
std::function<bool(const std::string&)> compile_expression(const std::string& entry) {
  const std::string pattern = entry.substr(std::string_view("re:").size());
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_ANCHORED,
                    &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) {
    std::array<char, 256> message{};
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
    throw StartupError("quantization_config: \"{}\" is no regular expression: {}", entry,
                       message.data());
  }
  return [code, entry](const std::string& module) {
    pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                   module.size(), 0, 0, data, nullptr);
    pcre2_match_data_free(data);
    if (result < PCRE2_ERROR_NOMATCH) {
      throw StartupError("quantization_config: \"{}\" takes too many steps on {}", entry, module);
    }
    return result >= 0;
  };
}

}  // namespace

ModuleList::ModuleList(const Config& settings, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    for (const std::string& entry : settings.texts(key)) {
      add(entry);
    }
  }
}

void ModuleList::add(const std::string& entry) {
  if (entry.starts_with("re:")) {
    patterns_.emplace_back(compile_expression(entry));
  } else if (entry.find_first_of("*?[") != std::string::npos) {
    patterns_.emplace_back([entry, below = entry + ".*"](const std::string& module) {
      return fnmatch(entry.c_str(), module.c_str(), 0) == 0 ||
             fnmatch(below.c_str(), module.c_str(), 0) == 0;
    });
  } else {
    names_.insert(entry.ends_with('.') ? entry.substr(0, entry.size() - 1) : entry);
  }
}

bool ModuleList::contains(std::string_view weight) const {
  constexpr std::string_view kSuffix = ".weight";
  const std::string module(
      weight.substr(0, weight.size() - (weight.ends_with(kSuffix) ? kSuffix.size() : 0)));
  const auto component_end = [&](size_t start) {
    return std::min(module.find('.', start), module.size());
  };
  for (size_t start = 0; start < module.size() && !names_.empty();
       start = component_end(start) + 1) {
    for (size_t end = start; end < module.size();) {
      end = component_end(end + 1);
      if (names_.contains(module.substr(start, end - start))) {
        return true;
      }
    }
  }
  return std::ranges::any_of(patterns_, [&](const auto& matches) { return matches(module); });
}

ModuleList skipped_modules(const Config& settings) {
  return {settings,
          {"modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules",
           "llm_int8_skip_modules"}};
}

}  // namespace sapwood
