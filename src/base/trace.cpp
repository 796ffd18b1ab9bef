#include "base/trace.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include "base/check.h"
#include "base/strings.h"

namespace sapwood::trace {
namespace {

constexpr size_t kPieceBytes = 1 << 20;

// The format's own letters.
enum class Type : char { kSpan = 'X', kBegin = 'b', kEnd = 'e', kPoint = 'C' };

struct Event {
  Type type;
  std::string_view name;
  int64_t time_ns = 0;
  int64_t extent = 0;  // a span's nanoseconds, or a task's serial number
  Figures figures{};
  int thread = 0;
};

struct OpenTask {
  int64_t serial = 0;
  std::string_view phase{};
};

using TaskKey = std::tuple<int, std::string_view, int64_t>;  // thread, kind, id

thread_local const char* thread_name = "worker";

int this_thread() {
  thread_local const int id = gettid();
  return id;
}

// All of it is guarded by `mutex`.
struct Timeline {
  enum class State : uint8_t { kSkipping, kRecording, kEnded };

  void add(Event event) {
    event.thread = this_thread();
    threads.try_emplace(event.thread, thread_name);
    events.push_back(event);
  }

  void end_phase(const OpenTask& task) {
    if (!task.phase.empty()) {
      add({Type::kEnd, task.phase, Span::now_ns(), task.serial});
    }
  }

  OpenTask& open(const Task& task, const Figures& figures) {
    const auto [entry, is_new] = tasks.try_emplace({this_thread(), task.kind, task.id});
    if (is_new) {
      entry->second.serial = std::ssize(events);
      add({Type::kBegin, task.kind, Span::now_ns(), entry->second.serial, figures});
    }
    return entry->second;
  }

  void close(std::map<TaskKey, OpenTask>::iterator entry, const Figures& figures) {
    const auto& [key, task] = *entry;
    end_phase(task);
    add({Type::kEnd, std::get<1>(key), Span::now_ns(), task.serial, figures});
    tasks.erase(entry);
  }

  // Each open task will need two more events.
  bool is_full() const { return events.size() + 2 * tasks.size() >= window.max_events; }

  Window window;
  State state = State::kEnded;
  bool was_filled = false;
  int64_t steps = 0;
  int64_t start_ns = 0;
  std::deque<Event> events{};
  std::map<TaskKey, OpenTask> tasks{};
  std::map<int, const char*> threads{};
};

using State = Timeline::State;

std::mutex mutex;
std::condition_variable ended;
std::optional<Timeline> timeline;

void end_recording() {
  while (!timeline->tasks.empty()) {
    timeline->close(timeline->tasks.begin(), {{{"unfinished", 1}}});
  }
  timeline->state = State::kEnded;
  has_recording = false;
  ended.notify_all();
}

template <class Edit>
void while_recording(const Edit& edit) {
  if (!is_on()) {
    return;
  }
  const std::scoped_lock lock(mutex);
  if (!timeline || timeline->state != State::kRecording) {
    return;
  }
  edit(*timeline);
  if (timeline->is_full()) {
    timeline->was_filled = true;
    end_recording();
  }
}

std::string microseconds(int64_t nanoseconds) {
  return format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

void append_event(std::string& out, const Event& event, int process) {
  out += format(R"(,{}{{"ph":"{}","name":"{}","pid":{},"tid":{},"ts":{})", '\n',
                static_cast<char>(event.type), event.name, process, event.thread,
                microseconds(event.time_ns - timeline->start_ns));
  if (event.type == Type::kSpan) {
    out += format(R"(,"dur":{})", microseconds(event.extent));
  } else if (event.type == Type::kPoint) {
    out += format(R"(,"id":"{}")", event.thread);  // so that each replica has its own curves
  } else {
    out += format(R"(,"cat":"task","id2":{{"local":"{:#x}"}})", event.extent);
  }
  out += R"(,"args":{)";
  for (const auto& [name, value] : event.figures) {
    if (name != nullptr) {
      out += format(R"({}"{}":{})", out.back() == '{' ? "" : ",", name, value);
    }
  }
  out += "}}";
}

std::string label(std::string_view kind, int process, int thread, std::string_view name) {
  return format(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})", kind,
                process, thread, name);
}

}  // namespace

void name_this_thread(const char* name) {
  thread_name = name;
}

int64_t Span::now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Span::record() const {
  const int64_t end_ns = now_ns();
  while_recording([&](Timeline& line) {
    if (start_ns_ >= line.start_ns) {
      line.add({Type::kSpan, name_, start_ns_, end_ns - start_ns_});
    }
  });
}

void Task::begin(const Figures& figures) const {
  while_recording([&](Timeline& line) { line.open(*this, figures); });
}

void Task::enter(const char* phase) const {
  while_recording([&](Timeline& line) {
    OpenTask& task = line.open(*this, {{{"id", id}}});
    if (task.phase != phase) {
      line.end_phase(task);
      task.phase = phase;
      line.add({Type::kBegin, phase, Span::now_ns(), task.serial});
    }
  });
}

void Task::end(const Figures& figures) const {
  while_recording([&](Timeline& line) {
    if (const auto entry = line.tasks.find({this_thread(), kind, id}); entry != line.tasks.end()) {
      line.close(entry, figures);
    }
  });
}

void plot(const char* name, const Figures& figures) {
  while_recording(
      [&](Timeline& line) { line.add({Type::kPoint, name, Span::now_ns(), 0, figures}); });
}

void count_step() {
  if (!is_on()) {
    return;
  }
  const std::scoped_lock lock(mutex);
  if (!timeline || timeline->state == State::kEnded) {
    return;
  }
  const int64_t recorded_steps = ++timeline->steps - timeline->window.skipped_steps;
  if (recorded_steps == 0) {
    timeline->state = State::kRecording;
    timeline->start_ns = Span::now_ns();
  } else if (recorded_steps == timeline->window.steps) {
    end_recording();
  }
}

Recording::Recording(const Window& window) {
  const std::scoped_lock lock(mutex);
  SAPWOOD_CHECK(!timeline);
  timeline = Timeline{.window = window,
                      .state = window.skipped_steps > 0 ? State::kSkipping : State::kRecording,
                      .start_ns = Span::now_ns()};
  has_recording = true;
}

Recording::~Recording() {
  const std::scoped_lock lock(mutex);
  has_recording = false;
  timeline.reset();
}

void Recording::stop() const {
  const std::scoped_lock lock(mutex);
  if (timeline->state != State::kEnded) {
    end_recording();
  }
}

void Recording::wait_for_end() const {
  std::unique_lock lock(mutex);
  ended.wait(lock, [] { return timeline->state == State::kEnded; });
}

bool Recording::is_full() const {
  return timeline->was_filled;
}

// An ended timeline no longer changes, so this holds no lock that the engine might wait for.
void Recording::write(const std::function<void(std::string_view)>& append) const {
  SAPWOOD_CHECK(timeline->state == State::kEnded);
  const int process = getpid();
  std::string text = "{\"traceEvents\":[\n" + label("process", process, process, "sapwood");
  for (const auto& [thread, name] : timeline->threads) {
    text += ",\n" + label("thread", process, thread, name);
  }
  for (const Event& event : timeline->events) {
    append_event(text, event, process);
    if (text.size() >= kPieceBytes) {
      append(text);
      text.clear();
    }
  }
  append(text + "\n]}\n");
}

}  // namespace sapwood::trace
