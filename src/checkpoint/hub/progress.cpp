#include "checkpoint/hub/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/log.h"

namespace sapwood::hub {
namespace {

using namespace std::chrono_literals;

constexpr auto kBarInterval = 100ms;
constexpr auto kLineInterval = 10s;
constexpr const char* kEraseLine = "\r\x1b[K";

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(int64_t total_bytes, bool allow_bar)
    : total_bytes_(total_bytes),
      has_bar_(allow_bar && total_bytes > 0 && isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (has_bar_) {
    draw_bar();
    std::fputc('\n', stderr);
  }
}

void Progress::add(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  done_bytes_ += bytes;
  if (Clock::now() - shown_at_ < (has_bar_ ? kBarInterval : kLineInterval)) {
    return;
  }
  shown_at_ = Clock::now();
  if (has_bar_) {
    draw_bar();
  } else {
    log_info("{}", figures());
  }
}

void Progress::warn(std::string_view message) {
  const std::scoped_lock lock(mutex_);
  if (has_bar_) {
    std::fputs(kEraseLine, stderr);
  }
  log_warning("{}", message);
}

double Progress::fraction() const {
  return std::min(1.0, static_cast<double>(done_bytes_) / static_cast<double>(total_bytes_));
}

std::string Progress::figures() const {
  const std::chrono::duration<double> elapsed = Clock::now() - start_;
  const auto rate = static_cast<int64_t>(static_cast<double>(done_bytes_) / elapsed.count());
  const int64_t seconds_left = std::max<int64_t>(total_bytes_ - done_bytes_, 0) / (rate + 1);
  return format("{:3}% of {}, {}/s, {}:{:02} left", static_cast<int>(100 * fraction()),
                format_bytes(total_bytes_), format_bytes(rate), seconds_left / 60,
                seconds_left % 60);
}

void Progress::draw_bar() const {
  constexpr int kTextColumns = 64;
  const int columns = terminal_columns();
  const int width = std::clamp(columns - kTextColumns, 0, 40);
  const std::string filled(static_cast<size_t>(width * fraction()), '=');
  // A line that wrapped could not be erased.
  const std::string line =
      format("downloading [{:{}}] {}", filled, width, figures()).substr(0, columns - 1);
  std::fprintf(stderr, "%s%s", kEraseLine, line.c_str());
}

}  // namespace sapwood::hub
