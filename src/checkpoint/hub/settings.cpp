#include "checkpoint/hub/settings.h"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "base/text_file.h"

namespace sapwood::hub {
namespace {

namespace fs = std::filesystem;

// The value of the first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') {
      return value;
    }
  }
  return fallback;
}

bool switch_variable(std::initializer_list<const char*> names) {
  const std::string value = variable(names);
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"}, [&](const char* word) {
    return strcasecmp(value.c_str(), word) == 0;
  });
}

int timeout_variable(const char* name) {
  const int64_t seconds = std::strtoll(variable({name}).c_str(), nullptr, 10);
  return seconds > 0 ? static_cast<int>(std::min<int64_t>(seconds, 86400)) : 10;
}

fs::path home_folder() {
  if (std::string home = variable({"HOME"}); !home.empty()) {
    return home;
  }
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = variable(names, fallback);
  return value.starts_with("~/") ? home_folder() / value.substr(2) : fs::path(value);
}

std::string find_token(const fs::path& hub_home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path path = path_variable({"HF_TOKEN_PATH"}, hub_home / "token");
  if (token.empty() && access(path.c_str(), R_OK) == 0) {
    token = read_text_file(path);
  }
  std::erase_if(token, [](unsigned char letter) { return std::isgraph(letter) == 0; });
  return token;
}

}  // namespace

Certificates Certificates::from_environment() {
  return {.file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
          .folder = variable({"SSL_CERT_DIR"})};
}

Settings Settings::from_environment() {
  const fs::path user_cache = path_variable({"XDG_CACHE_HOME"}, "~/.cache");
  const fs::path hub_home = path_variable({"HF_HOME"}, user_cache / "huggingface");
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return {
      .endpoint = std::move(endpoint),
      .token = switch_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}) ? "" : find_token(hub_home),
      .cache_folder = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home / "hub"),
      .offline = switch_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .progress_bar = !switch_variable({"HF_HUB_DISABLE_PROGRESS_BARS"}),
      .metadata_timeout_seconds = timeout_variable("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout_seconds = timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT"),
      .certificates = Certificates::from_environment(),
      .http_proxy = variable({"http_proxy", "HTTP_PROXY"}),
  };
}

}  // namespace sapwood::hub
