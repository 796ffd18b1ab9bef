// Records one profile at a time, and writes it to a file when it ends.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>

#include "base/error.h"

namespace sapwood {

namespace trace {
struct Window;
}

class Profiler {
 public:
  Profiler();
  ~Profiler();  // writes a profile that is still open

  Status start(const std::filesystem::path& file, const trace::Window& window);
  // Returns the file once it is whole, also if the profile has ended by itself.
  Result<std::string> stop();

 private:
  class Profile;

  std::mutex mutex_;
  std::unique_ptr<Profile> profile_;
};

}  // namespace sapwood
