#include "cli/bench/workload.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/arithmetic.h"
#include "base/error.h"

namespace sapwood::cli::bench {
namespace {

float seconds(Clock::duration duration) {
  return std::chrono::duration<float>(duration).count();
}

class Run {
 public:
  Run(const Workload& workload, Target& target)
      : workload_(workload), target_(target), streams_(workload.requests) {}

  Timings run() {
    // Short bursts, so that neither sending nor timing the tokens of others waits for long.
    constexpr int kMaxBurst = 32;
    while (ended_ < workload_.requests) {
      for (int burst = 0; burst < kMaxBurst && has_room() && Clock::now() >= next_due_; ++burst) {
        send_next();
      }
      const auto deadline = has_room() ? next_due_ : Clock::now() + std::chrono::hours(1);
      for (const Arrival& arrival : target_.receive(deadline)) {
        record(arrival);
      }
    }
    return std::move(timings_);
  }

 private:
  struct Stream {
    Clock::time_point sent;
    Clock::time_point last_token;
    int tokens = 0;
  };

  bool has_room() const {
    return sent_ < workload_.requests &&
           sent_ - ended_ < workload_.max_concurrency.value_or(workload_.requests);
  }

  uint64_t draw() { return random_bits(workload_.seed, draws_++); }

  void send_next() {
    Prompt prompt{.request = sent_,
                  .tokens = std::vector<TokenId>(workload_.input_tokens),
                  .output_tokens = workload_.output_tokens,
                  .temperature = workload_.temperature,
                  .cache_salt = cache_salt_};
    const int vocabulary = target_.info().vocabulary;
    std::ranges::generate(prompt.tokens, [this, vocabulary] { return draw() % vocabulary; });
    const double uniform = static_cast<double>(draw() >> 11) * 0x1p-53;
    if (const std::optional<double> rate = workload_.requests_per_second) {
      const std::chrono::duration<double> gap(-std::log1p(-uniform) / *rate);
      next_due_ += std::chrono::duration_cast<Clock::duration>(gap);
    }
    streams_[sent_++].sent = Clock::now();
    target_.send(std::move(prompt));
  }

  void record(const Arrival& arrival) {
    Stream& stream = streams_[arrival.request];
    if (arrival.new_tokens > 0) {
      if (stream.tokens == 0) {
        timings_.first_token = std::min(timings_.first_token, arrival.time);
        timings_.to_first_token.push_back(seconds(arrival.time - stream.sent));
      } else {
        const float each = seconds(arrival.time - stream.last_token) / arrival.new_tokens;
        timings_.between_tokens.insert(timings_.between_tokens.end(), arrival.new_tokens, each);
      }
      stream.tokens += arrival.new_tokens;
      stream.last_token = arrival.time;
    }
    if (arrival.last) {
      end(stream);
    }
  }

  void end(const Stream& stream) {
    if (stream.tokens != workload_.output_tokens) {
      throw StartupError(
          "a request ended after {} of {} tokens: it was aborted, or the context or the cache "
          "cannot hold --input-len plus --output-len",
          stream.tokens, workload_.output_tokens);
    }
    timings_.end_to_end.push_back(seconds(stream.last_token - stream.sent));
    timings_.duration =
        std::max<double>(timings_.duration, seconds(stream.last_token - streams_.front().sent));
    ++ended_;
  }

  const Workload& workload_;
  Target& target_;
  // A salt of its own keeps a run from hitting what an earlier one with its seed left in the cache.
  const std::string cache_salt_ = sapwood::format("bench-{:08x}", std::random_device()());
  std::vector<Stream> streams_;
  int sent_ = 0;
  int ended_ = 0;
  uint64_t draws_ = 0;
  Clock::time_point next_due_ = Clock::now();
  Timings timings_{.first_token = Clock::time_point::max()};
};

}  // namespace

Timings run_workload(const Workload& workload, Target& target) {
  return Run(workload, target).run();
}

}  // namespace sapwood::cli::bench
