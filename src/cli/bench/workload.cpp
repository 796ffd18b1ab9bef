#include "cli/bench/workload.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <iterator>
#include <numeric>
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
      : workload_(workload),
        target_(target),
        streams_(workload.requests),
        waiting_(workload.requests) {
    std::iota(waiting_.begin(), waiting_.end(), 0);
    timings_.turns.resize(workload.turns > 1 ? workload.turns : 0);
  }

  Timings run() {
    // Short bursts, so that neither sending nor timing the tokens of others waits for long.
    constexpr int kMaxBurst = 32;
    while (ended_ < workload_.total_requests()) {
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
  // A conversation, and its request that is open.
  struct Stream {
    int turn = 0;
    std::vector<TokenId> history;  // kept only if there are several turns
    Clock::time_point sent;
    Clock::time_point last_token;
    int tokens = 0;
    int cached_tokens = 0;
  };

  bool has_room() const {
    return !waiting_.empty() &&
           sent_ - ended_ < workload_.max_concurrency.value_or(workload_.requests);
  }

  bool converses() const { return workload_.turns > 1; }

  void send_next() {
    const int request = waiting_.front();
    waiting_.pop_front();
    Stream& stream = streams_[request];
    // Numbered by turn and conversation, so that the order of replies does not change a prompt.
    uint64_t draws =
        (uint64_t{1} * stream.turn * workload_.requests + request) * (workload_.input_tokens + 1);
    const auto draw = [this, &draws] { return random_bits(workload_.seed, draws++); };
    Prompt prompt{.request = request,
                  .tokens = std::move(stream.history),
                  .output_tokens = workload_.output_tokens,
                  .temperature = workload_.temperature,
                  .cache_salt = cache_salt_,
                  .wants_reply = converses()};
    const int vocabulary = target_.info().vocabulary;
    std::generate_n(std::back_inserter(prompt.tokens), workload_.input_tokens,
                    [&draw, vocabulary] { return draw() % vocabulary; });
    const double uniform = static_cast<double>(draw() >> 11) * 0x1p-53;
    if (const std::optional<double> rate = workload_.requests_per_second) {
      const std::chrono::duration<double> gap(-std::log1p(-uniform) / *rate);
      next_due_ += std::chrono::duration_cast<Clock::duration>(gap);
    }
    stream = {.turn = stream.turn,
              .history = converses() ? prompt.tokens : std::vector<TokenId>(),
              .sent = Clock::now()};
    if (sent_++ == 0) {
      first_sent_ = stream.sent;
    }
    target_.send(std::move(prompt));
  }

  void record(const Arrival& arrival) {
    Stream& stream = streams_[arrival.request];
    if (arrival.new_tokens > 0) {
      if (stream.tokens == 0) {
        timings_.first_token = std::min(timings_.first_token, arrival.time);
        timings_.to_first_token.push_back(seconds(arrival.time - stream.sent));
        if (converses()) {
          timings_.turns[stream.turn].to_first_token.push_back(timings_.to_first_token.back());
        }
      } else {
        const float each = seconds(arrival.time - stream.last_token) / arrival.new_tokens;
        timings_.between_tokens.insert(timings_.between_tokens.end(), arrival.new_tokens, each);
      }
      stream.tokens += arrival.new_tokens;
      stream.last_token = arrival.time;
    }
    stream.history.insert(stream.history.end(), arrival.tokens.begin(), arrival.tokens.end());
    stream.cached_tokens = std::max(stream.cached_tokens, arrival.cached_tokens);
    if (arrival.last) {
      end(stream);
      if (converses()) {
        end_turn(arrival.request);
      }
    }
  }

  // The conversation goes to the back of the line, so all others use the cache before it returns.
  void end_turn(int request) {
    Stream& stream = streams_[request];
    if (std::ssize(stream.history) != workload_.prompt_tokens(stream.turn) + stream.tokens) {
      throw StartupError("--num-turns needs the token ids of each reply, and some were not given");
    }
    timings_.turns[stream.turn].cached_tokens += stream.cached_tokens;
    if (++stream.turn < workload_.turns) {
      waiting_.push_back(request);
    }
  }

  void end(const Stream& stream) {
    if (stream.tokens != workload_.output_tokens) {
      throw StartupError(
          "a request ended after {} of {} tokens: it was aborted, or the context or the cache "
          "cannot hold --input-len plus --output-len for every turn",
          stream.tokens, workload_.output_tokens);
    }
    timings_.end_to_end.push_back(seconds(stream.last_token - stream.sent));
    timings_.duration =
        std::max<double>(timings_.duration, seconds(stream.last_token - first_sent_));
    ++ended_;
  }

  const Workload& workload_;
  Target& target_;
  // A salt of its own keeps a run from hitting what an earlier one with its seed left in the cache.
  const std::string cache_salt_ = sapwood::format("bench-{:08x}", std::random_device()());
  std::vector<Stream> streams_;
  std::deque<int> waiting_;
  int64_t sent_ = 0;
  int64_t ended_ = 0;
  Clock::time_point first_sent_;
  Clock::time_point next_due_ = Clock::now();
  Timings timings_{.first_token = Clock::time_point::max()};
};

}  // namespace

Timings run_workload(const Workload& workload, Target& target) {
  return Run(workload, target).run();
}

}  // namespace sapwood::cli::bench
