#include "checkpoint/gguf/hub_name.h"

#include <algorithm>
#include <cctype>

namespace sapwood::gguf {
namespace {

constexpr std::string_view kExtension = ".gguf";

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// Repositories of models that see also hold a projector in the same type.
std::vector<std::string> meant_by(const HubName& name, std::vector<std::string> files) {
  const std::string ending = format("{}{}", lower_case(name.type), kExtension);
  std::erase_if(files, [&](const std::string& file) {
    if (name.type.empty()) {
      return file != name.file;
    }
    const std::string text = "/" + lower_case(file);
    return !text.ends_with(ending) || text.find("mmproj") != std::string::npos ||
           std::isalnum(static_cast<unsigned char>(text[text.size() - ending.size() - 1])) != 0;
  });
  return files;
}

}  // namespace

HubName::HubName(std::string_view name) : repository(name) {
  const size_t second_slash = name.find('/', name.find('/') + 1);
  const size_t colon = name.find(':');
  if (name.ends_with(kExtension) && second_slash != name.npos) {
    repository = name.substr(0, second_slash);
    file = name.substr(second_slash + 1);
  } else if (colon != name.npos && colon + 1 < name.size() && second_slash == name.npos) {
    repository = name.substr(0, colon);
    type = name.substr(colon + 1);
  }
}

std::string HubName::choose_from(const std::vector<std::string>& file_names) const {
  const std::vector<std::string> meant = meant_by(*this, file_names);
  if (meant.size() == 1) {
    return meant.front();
  }
  std::vector<std::string> all = file_names;
  std::erase_if(all, [](const std::string& other) { return !other.ends_with(kExtension); });
  throw StartupError("{} has {} files that match {}{}; its GGUF files are: {}", repository,
                     meant.size(), file, type, all.empty() ? "none" : join(all, ", "));
}

Result<std::filesystem::path> HubName::find_in(const std::filesystem::path& snapshot) const {
  std::vector<std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(snapshot)) {
    if (entry.is_regular_file()) {
      files.push_back(entry.path().lexically_relative(snapshot));
    }
  }
  const std::vector<std::string> meant = meant_by(*this, files);
  if (meant.size() != 1) {
    return invalid("the cached copy in {} has {} files that match {}{}", snapshot.string(),
                   meant.size(), file, type);
  }
  return snapshot / meant.front();
}

}  // namespace sapwood::gguf
