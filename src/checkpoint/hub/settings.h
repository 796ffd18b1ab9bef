// What the environment says about the hub, under the names that huggingface_hub reads.
#pragma once

#include <filesystem>
#include <string>

namespace sapwood::hub {

// Whom to trust over HTTPS. Each is empty for libcurl's default.
struct Certificates {
  static Certificates from_environment();

  std::string file;
  std::string folder;
};

struct Settings {
  static Settings from_environment();

  std::string endpoint;  // with no slash at the end
  std::string token;     // never logged
  std::filesystem::path cache_folder;
  bool offline = false;
  bool progress_bar = true;

  // How long a request may stay silent.
  int metadata_timeout_seconds = 0;
  int download_timeout_seconds = 0;

  Certificates certificates;
  std::string http_proxy;  // libcurl itself reads all proxy variables but HTTP_PROXY
};

}  // namespace sapwood::hub
