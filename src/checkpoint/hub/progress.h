// Shows how far a download is: a bar on a terminal, and elsewhere a log line now and then.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

namespace sapwood::hub {

// Safe to call from many threads.
class Progress {
 public:
  Progress(int64_t total_bytes, bool allow_bar);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void add(int64_t bytes);

  // Logs a warning without tearing the bar.
  void warn(std::string_view message);

 private:
  using Clock = std::chrono::steady_clock;

  double fraction() const;
  std::string figures() const;
  void draw_bar() const;

  const int64_t total_bytes_;
  const bool has_bar_;
  const Clock::time_point start_ = Clock::now();

  std::mutex mutex_;
  int64_t done_bytes_ = 0;
  Clock::time_point shown_at_ = start_;
};

}  // namespace sapwood::hub
