// Reads a back end's settings out of the extra config. Every method throws a StartupError that
// names the setting at fault.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace sapwood::store {

// A setting that is null counts as absent.
class Settings {
 public:
  explicit Settings(Json object);

  std::string text(std::string_view name, std::string_view fallback);
  std::string required_text(std::string_view name);
  int integer(std::string_view name, int fallback, int least, int most);
  std::chrono::milliseconds seconds(std::string_view name, double fallback);
  // A number of bytes, or text such as "500M" or "1.5GiB".
  std::optional<int64_t> size(std::string_view name);
  Json object(std::string_view name);

  // Refuses any setting that nothing has asked for.
  void finish() const;

 private:
  const Json& take(std::string_view name);

  Json object_;
  std::vector<std::string> known_;
};

}  // namespace sapwood::store
