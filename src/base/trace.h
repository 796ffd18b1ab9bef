// A timeline of the process, in the Trace Event format that Perfetto opens. Unless a Recording
// exists, each call here costs one load of a flag.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

namespace sapwood::trace {

// Every name here is a string literal that JSON need not escape.
struct Figure {
  const char* name = nullptr;
  int64_t value = 0;
};
using Figures = std::array<Figure, 4>;

inline std::atomic<bool> has_recording = false;

inline bool is_on() {
  return has_recording.load(std::memory_order_relaxed);
}

void name_this_thread(const char* name);

// Work of this thread, until the end of the scope.
class Span {
 public:
  explicit Span(const char* name) : name_(name), start_ns_(is_on() ? now_ns() : 0) {}
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (start_ns_ != 0) {
      record();
    }
  }

  static int64_t now_ns();

 private:
  void record() const;

  const char* name_;
  int64_t start_ns_;
};

// Something that outlasts a call and overlaps others of its kind. It belongs to one thread.
struct Task {
  std::string_view kind;
  int64_t id = 0;

  void begin(const Figures& figures = {}) const;
  // Ends any other phase of the task. A task that is older than the recording begins here.
  void enter(const char* phase) const;
  void end(const Figures& figures = {}) const;
};

// Adds a point to the curve of each figure.
void plot(const char* name, const Figures& figures);

// Marks the end of a step, which is the unit of a Window.
void count_step();

struct Window {
  int64_t skipped_steps = 0;
  std::optional<int64_t> steps;  // none: until it is stopped
  size_t max_events = 1 << 20;   // of about 100 bytes each
};

// One exists at a time. It ends with its window, when it is full, or when it is stopped.
class Recording {
 public:
  explicit Recording(const Window& window);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording();

  void stop() const;
  void wait_for_end() const;

  // Once it has ended:
  bool is_full() const;
  void write(const std::function<void(std::string_view)>& append) const;
};

}  // namespace sapwood::trace
