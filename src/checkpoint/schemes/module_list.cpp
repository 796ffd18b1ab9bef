#include "checkpoint/schemes/module_list.h"

#include <fnmatch.h>

#include <algorithm>
#include <memory>

#include "base/pcre.h"

namespace sapwood {
namespace {

// Matches as Python's `re.match` does. PCRE2's limit on steps ends a search that backtracks wildly.
std::function<bool(const std::string&)> compile_expression(const std::string& entry) {
  const std::string pattern = entry.substr(std::string_view("re:").size());
  auto compiled = pcre::compile(pattern, PCRE2_ANCHORED);
  if (!compiled) {
    throw StartupError("quantization_config: \"{}\" is no regular expression: {}", entry,
                       compiled.error().message);
  }
  const std::shared_ptr<pcre2_code> code = *std::move(compiled);
  return [code, entry](const std::string& module) {
    const int result = pcre2_match(code.get(), pcre::units_of(module), module.size(), 0, 0,
                                   pcre::make_match_data().get(), nullptr);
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
