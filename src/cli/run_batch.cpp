// `sapwood run-batch`: a file of requests in, a file of answers out.
#include <unistd.h>

#include <chrono>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "engine/engine.h"
#include "server/batch/offline.h"

namespace sapwood::cli {
namespace {

using namespace std::chrono_literals;

// A bar on a terminal, and elsewhere a line now and then.
class ProgressDisplay {
 public:
  void show(const BatchCounts& counts) {
    const Clock::time_point now = Clock::now();
    if (!at_start_) {
      at_start_ = counts;
      started_ = now;
      if (counts.answered() > 0) {
        print_aside(format("resuming: {} requests are already answered\n", counts.answered()));
      }
    }
    const bool is_done = counts.answered() == counts.total;
    if (!is_done && now - shown_ < (has_bar_ ? 100ms : 10s)) {
      return;
    }
    shown_ = now;
    const std::string text = figures(counts, std::chrono::duration<double>(now - started_).count());
    if (has_bar_) {
      const std::string filled(kBarColumns * counts.answered() / counts.total, '=');
      print_aside(sapwood::format("\r\x1b[K[{:{}}] {}", filled, kBarColumns, text));
    }
    if (!has_bar_ || is_done) {
      print_aside(has_bar_ ? "\n" : text + "\n");
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int kBarColumns = 16;  // with the figures, it fits 80 columns

  std::string figures(const BatchCounts& counts, double seconds) const {
    std::string text = format("{}/{}, {} failed", counts.answered(), counts.total, counts.failed);
    if (const int64_t answered = counts.answered() - at_start_->answered(); answered > 0) {
      const auto left =
          static_cast<int64_t>(seconds * (counts.total - counts.answered()) / answered);
      text +=
          format(", {:.0f} tok/s, {}:{:02} left",
                 (counts.output_tokens - at_start_->output_tokens) / seconds, left / 60, left % 60);
    }
    return text;
  }

  const bool has_bar_ = isatty(STDERR_FILENO) != 0;
  std::optional<BatchCounts> at_start_;
  Clock::time_point started_;
  Clock::time_point shown_;
};

}  // namespace

void run_batch(const Settings& settings) {
  const auto& [input_path, output_path] = settings.batch;
  if (input_path.empty() || output_path.empty()) {
    throw StartupError("name both files, as in `-i requests.jsonl -o answers.jsonl`");
  }
  const OfflineBatch batch(input_path, output_path);
  const std::unique_ptr<Engine> engine = Engine::start(settings.engine);
  ProgressDisplay display;
  const BatchCounts counts = batch.run(*engine, settings.server,
                                       [&display](const BatchCounts& now) { display.show(now); });
  print_aside(sapwood::format("wrote {}: {} requests succeeded and {} failed\n", output_path,
                              counts.completed, counts.failed));
}

}  // namespace sapwood::cli
