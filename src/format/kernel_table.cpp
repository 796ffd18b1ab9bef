#include "format/kernel_table.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <climits>
#include <fstream>

#include "base/error.h"
#include "base/log.h"
#include "base/text_file.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

std::string file_name(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '-'; }, '_');
  return text;
}

fs::path path_of(const fs::path& folder, const std::string& device, const std::string& key) {
  return folder / file_name(device) / (file_name(key) + ".json");
}

std::vector<KernelTable::Row> read_rows(const fs::path& path) {
  const Json stored = read_json_file(path);
  if (stored["version"] != Json(KernelTable::kVersion)) {
    throw StartupError("{} has version {}, not {}", path.string(), stored["version"].dump(),
                       KernelTable::kVersion);
  }
  if (!stored["kernels"].is_array() || stored["kernels"].as_array().empty()) {
    throw StartupError("{} lists no kernels", path.string());
  }
  std::vector<KernelTable::Row> rows;
  for (const Json& row : stored["kernels"].as_array()) {
    const int64_t from = row["from_tokens"].is_integer() ? row["from_tokens"].as_integer() : 0;
    const bool rises = rows.empty() ? from == 1 : from > rows.back().from_tokens && from <= INT_MAX;
    if (!rises || !row["kernel"].is_string()) {
      throw StartupError("{} needs a kernel for each from_tokens, which rise from 1",
                         path.string());
    }
    rows.push_back({static_cast<int>(from), row["kernel"].as_string()});
  }
  return rows;
}

}  // namespace

std::optional<KernelTable> KernelTable::find(const fs::path& folder, const std::string& device,
                                             const std::string& key) {
  const fs::path path = path_of(folder, device, key);
  if (std::error_code unreachable; folder.empty() || !fs::exists(path, unreachable)) {
    return std::nullopt;
  }
  try {
    return KernelTable{device, key, read_rows(path)};
  } catch (const StartupError& error) {
    log_warning("{}; run `sapwood tune` to replace it", error.what());
    return std::nullopt;
  }
}

fs::path KernelTable::save(const fs::path& folder) const {
  Json::Array kernels;
  for (const Row& row : rows) {
    kernels.push_back(Json::object({{"from_tokens", row.from_tokens}, {"kernel", row.kernel}}));
  }
  const Json stored = Json::object(
      {{"version", kVersion}, {"device", device}, {"key", key}, {"kernels", std::move(kernels)}});

  fs::path path = path_of(folder, device, key);
  const fs::path draft = sapwood::format("{}.{}", path.string(), getpid());
  std::error_code failure;
  fs::create_directories(path.parent_path(), failure);
  const bool written = (std::ofstream(draft) << stored.dump() << '\n' << std::flush).good();
  if (written) {
    fs::rename(draft, path, failure);
  }
  if (!written || failure) {
    fs::remove(draft, failure);
    throw StartupError("cannot write {}; name another folder with --tuning-path", path.string());
  }
  return path;
}

const std::string& KernelTable::kernel_for(int tokens) const {
  return std::prev(std::ranges::upper_bound(rows, std::max(tokens, 1), {}, &Row::from_tokens))
      ->kernel;
}

}  // namespace sapwood
