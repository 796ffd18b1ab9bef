#include "server/dispatcher.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/log.h"
#include "server/inbox.h"
#include "server/responses.h"

namespace sapwood {
namespace {

// Entries that take about a third of a millisecond to write.
constexpr size_t kHeavyBacklog = 2048;
constexpr size_t kMaxPostponed = 16384;

// Checked before any prompt is copied for its samples.
Status check_size(const Job& job) {
  int64_t choices = 0;
  int64_t tokens = 0;
  for (const Prompt& prompt : job.prompts) {
    choices += prompt.samples;
    tokens += prompt.samples * std::ssize(prompt.generation.request.prompt);
  }
  if (choices > kMaxChoices) {
    return invalid("a request may ask for at most {} choices (prompts times n), not {}",
                   kMaxChoices, choices);
  }
  if (tokens > kMaxJobPromptTokens) {
    return invalid("the prompts of all choices may hold at most {} tokens together, not {}",
                   kMaxJobPromptTokens, tokens);
  }
  return Ok{};
}

std::string child_name(const std::string& parent, size_t index, size_t siblings) {
  return siblings == 1 ? parent : sapwood::format("{}_{}", parent, index);
}

// Also names the prompts that have no name yet.
std::vector<Choice> list_choices(Job& job) {
  std::vector<Choice> choices;
  for (Prompt& prompt : job.prompts) {
    if (prompt.name.empty()) {
      prompt.name = child_name(job.id, &prompt - job.prompts.data(), job.prompts.size());
    }
    for (int sample = 0; sample < prompt.samples; ++sample) {
      choices.push_back({.index = static_cast<int>(choices.size()),
                         .sample = sample,
                         .prompt = &prompt,
                         .name = child_name(prompt.name, sample, prompt.samples)});
    }
  }
  return choices;
}

// The first sample keeps the request's seed, so that raising `n` only adds choices.
Generation generation_of(const Choice& choice, Lane lane) {
  Generation generation = choice.prompt->generation;
  uint64_t& seed = generation.request.sampling.seed;
  seed = choice.sample == 0 ? seed : random_bits(seed, choice.sample);
  if (choice.sample > 0) {
    generation.room.reset();  // it shares the first one's pages
  }
  if (lane == Lane::kBatch) {
    generation.request.priority = std::numeric_limits<int32_t>::min();
  }
  return generation;
}

void count_chunk(Choice& choice, const Chunk& chunk) {
  ++choice.chunks;
  choice.completion_tokens += static_cast<int>(chunk.tokens.size());
  if (chunk.cached_tokens >= choice.cached_tokens) {
    choice.cached_tokens = chunk.cached_tokens;
    choice.tier_hits = chunk.tier_hits;
  }
  choice.replica = chunk.replica;
  choice.retractions = std::max(choice.retractions, chunk.retractions);
  choice.acceptance += chunk.acceptance;
}

bool is_aborted(const Chunk& chunk) {
  return chunk.finish && chunk.finish->reason == FinishReason::kAbort;
}

bool has_failure(const Chunk& chunk) {
  return chunk.finish && !chunk.finish->failure.empty();
}

}  // namespace

// Stands for a request that has arrived during a pause, for as long as its client waits.
class Dispatcher::Postponement final : public WaitingSource {
 public:
  // The dispatcher's mutex must be held.
  Postponement(Dispatcher& dispatcher, const Wake& wake)
      : dispatcher_(dispatcher),
        place_(dispatcher.postponed_.insert(dispatcher.postponed_.end(), wake)) {}

  ~Postponement() override {
    const std::lock_guard lock(dispatcher_.mutex_);
    dispatcher_.postponed_.erase(place_);
  }

 private:
  Dispatcher& dispatcher_;
  std::list<Wake>::iterator place_;
};

class Dispatcher::OpenJob final : public BodySource {
 public:
  OpenJob(Dispatcher& dispatcher, Job job, std::unique_ptr<ReplyWriter> writer, const Wake& wake,
          Lane lane)
      : dispatcher_(dispatcher),
        lane_(lane),
        job_(std::move(job)),
        choices_(list_choices(job_)),
        writer_(std::move(writer)),
        inbox_(std::make_shared<Inbox>(choices_.size(), interval_tokens(), wake)) {}

  ~OpenJob() override {
    {
      const std::lock_guard lock(dispatcher_.mutex_);
      if (dispatcher_.open_jobs_.erase(this) > 0) {
        dispatcher_.open_batch_choices_ -= batch_choices();
        for_each_name([this](std::string_view name) { dispatcher_.by_name_.erase({name, this}); });
      }
    }
    const bool is_abandoned = inbox_->close();
    if (is_abandoned) {
      std::ranges::for_each(requests_, [this](RequestId id) { dispatcher_.engine_.abort(id); });
    }
    if (dispatcher_.options_.log_requests && !requests_.empty()) {
      log_end(is_abandoned);
    }
  }

  // Comes before `submit`, so that a job that shows in the engine's load can be aborted. The
  // dispatcher's mutex must be held.
  void enlist() {
    dispatcher_.open_jobs_.insert(this);
    for_each_name([this](std::string_view name) { dispatcher_.by_name_.emplace(name, this); });
    dispatcher_.open_batch_choices_ += batch_choices();
  }

  // Does not hold the mutex while the engine checks the job, which may take as long as a grammar
  // takes to compile.
  Status submit() {
    std::vector<Generation> generations;
    std::vector<ChunkSink> sinks;
    for (const Choice& choice : choices_) {
      generations.push_back(generation_of(choice, lane_));
      sinks.push_back(sink_of(choice));
    }
    auto requests = dispatcher_.engine_.submit(std::move(generations), std::move(sinks));
    if (!requests) {
      return requests.error();
    }
    const std::lock_guard lock(dispatcher_.mutex_);
    requests_ = std::move(*requests);
    for (const int index : early_aborts_) {
      dispatcher_.engine_.abort(requests_[index]);
    }
    return Ok{};
  }

  // The dispatcher's mutex must be held.
  void abort(std::optional<std::string_view> name) {
    if (lane_ == Lane::kBatch) {
      return;
    }
    for (const Choice& choice : choices_) {
      if (name && name != job_.id && name != choice.prompt->name && name != choice.name) {
        continue;
      }
      if (requests_.empty()) {
        early_aborts_.push_back(choice.index);
      } else {
        dispatcher_.engine_.abort(requests_[choice.index]);
      }
    }
  }

  bool has_heavy_work() const override { return inbox_->backlog() > kHeavyBacklog; }

  int status() const override { return status_; }

  bool produce(std::string& out) override {
    inbox_->take(delivery_);
    if (delivery_.chunks.empty()) {
      return false;
    }
    if (const auto failed = std::ranges::find_if(delivery_.chunks, has_failure);
        failed != delivery_.chunks.end()) {
      status_ = 500;
      if (job_.streamed) {
        writer_->write_failure(out, failed->finish->failure);
      } else {
        out += error_response(status_, failed->finish->failure).body;
      }
      return true;
    }
    for (size_t place = 0; place < delivery_.chunks.size(); ++place) {
      Choice& choice = choices_[delivery_.indexes[place]];
      count_chunk(choice, delivery_.chunks[place]);
      if (job_.streamed) {
        writer_->write_chunk(out, choice, delivery_.chunks[place]);
      }
    }
    // Unlike a text, a vector or a score cannot be cut short.
    if (job_.only_reads && std::ranges::any_of(delivery_.chunks, is_aborted)) {
      status_ = 503;
      out += error_response(status_, "the request was aborted").body;
    } else if (!job_.streamed) {
      writer_->write_whole(out, choices_, delivery_.chunks);
    } else if (delivery_.is_last) {
      writer_->write_end(out, choices_);
    }
    return delivery_.is_last;
  }

 private:
  int batch_choices() const { return lane_ == Lane::kBatch ? std::ssize(choices_) : 0; }

  template <class Visit>
  void for_each_name(Visit visit) const {
    visit(job_.id);
    for (const Prompt& prompt : job_.prompts) {
      visit(prompt.name);
    }
  }

  ChunkSink sink_of(const Choice& choice) const {
    using Kind = Metrics::Meter::Kind;
    const Kind reply = job_.streamed ? Kind::kStreamed : Kind::kWhole;
    auto meter = std::make_shared<Metrics::Meter>(dispatcher_.metrics_,
                                                  lane_ == Lane::kProbe ? Kind::kProbe : reply,
                                                  std::ssize(choice.request().prompt));
    return [inbox = inbox_, meter = std::move(meter), index = choice.index](Chunk chunk) {
      meter->count(chunk);
      inbox->put(index, std::move(chunk));
    };
  }

  int interval_tokens() const {
    const int usual = std::max(dispatcher_.options_.stream_interval, 1);
    return !job_.streamed ? 0 : job_.stream_interval > 0 ? job_.stream_interval : usual;
  }

  void log_end(bool is_abandoned) const {
    const std::chrono::duration<double> elapsed = Clock::now() - started_;
    for (const Choice& choice : choices_) {
      log_info("request {} {} after {:.3f} s: {} prompt tokens ({} cached), {} sent", choice.name,
               is_abandoned ? "abandoned" : "finished", elapsed.count(),
               choice.request().prompt.size(), choice.cached_tokens, choice.completion_tokens);
    }
  }

  Dispatcher& dispatcher_;
  const Lane lane_;
  Job job_;
  std::vector<Choice> choices_;
  std::unique_ptr<ReplyWriter> writer_;
  std::shared_ptr<Inbox> inbox_;     // shared with the sinks, which outlive an abandoned job
  std::vector<RequestId> requests_;  // one for each choice, once submitted
  std::vector<int> early_aborts_;    // choices that were aborted before then
  Inbox::Delivery delivery_;
  int status_ = 200;
  Clock::time_point started_ = Clock::now();
};

Result<HttpResponse> Dispatcher::start(Job job, std::unique_ptr<ReplyWriter> writer,
                                       const Wake& wake, Lane lane) {
  if (engine_.info().readout && !job.only_reads && lane != Lane::kProbe) {
    return invalid("this server embeds or classifies, and generates no text; see /v1/embeddings");
  }
  if (const Status fits = check_size(job); !fits) {
    return fits.error();
  }
  // Once for all of a prompt's choices, and before `submit` takes the lock.
  for (Prompt& prompt : job.prompts) {
    if (const Status compiled = engine_.compile(prompt.generation); !compiled) {
      return compiled.error();
    }
  }
  HttpResponse response{.streamed = job.streamed};
  if (job.streamed) {
    response.headers = {{"Content-Type", "text/event-stream; charset=utf-8"},
                        {"Cache-Control", "no-cache"},
                        {"X-Accel-Buffering", "no"}};
  } else {
    response.headers = {{"Content-Type", "application/json"}};
  }
  auto open = std::make_unique<OpenJob>(*this, std::move(job), std::move(writer), wake, lane);
  {
    const std::lock_guard lock(mutex_);
    if (is_paused_ && lane != Lane::kProbe) {
      if (postponed_.size() >= kMaxPostponed) {
        return Error{.message = format("generation is paused, and {} requests wait", kMaxPostponed),
                     .kind = ErrorKind::kUnavailable};
      }
      return HttpResponse{.source = std::make_unique<Postponement>(*this, wake), .postponed = true};
    }
    open->enlist();
  }
  if (const Status submitted = open->submit(); !submitted) {
    return submitted.error();
  }
  response.source = std::move(open);
  return response;
}

void Dispatcher::abort(std::optional<std::string_view> name) {
  const std::lock_guard lock(mutex_);
  if (!name) {
    std::ranges::for_each(open_jobs_, [](OpenJob* job) { job->abort(std::nullopt); });
    return;
  }
  // A choice is found through its prompt, whose name it extends. Aborting twice does no harm.
  for (const std::string_view key : {*name, name->substr(0, name->rfind('_'))}) {
    auto entry = by_name_.lower_bound({key, nullptr});
    for (; entry != by_name_.end() && entry->first == key; ++entry) {
      entry->second->abort(name);
    }
  }
}

void Dispatcher::pause(Pause pause) {
  const std::lock_guard lock(mutex_);
  is_paused_ = true;
  if (pause != Pause::kNone) {
    engine_.set_pause(pause);
    return;
  }
  for (OpenJob* job : open_jobs_) {
    job->abort(std::nullopt);
  }
}

void Dispatcher::resume() {
  const std::lock_guard lock(mutex_);
  is_paused_ = false;
  engine_.set_pause(Pause::kNone);
  for (const Wake& wake : postponed_) {
    wake();
  }
}

}  // namespace sapwood
