#include "engine/encoder_loop.h"

#include <algorithm>

#include "engine/timeline.h"

namespace sapwood {

void EncoderLoop::run() {
  trace::name_this_thread("engine");
  while (!closed_ || !in_flight_.empty()) {
    if (in_flight_.empty() && !can_launch()) {
      mailbox_.wait_for_mail();
    }
    read_mail();
    while (can_launch() && std::ssize(in_flight_) < parts_.pipeline_depth) {
      launch_step();
    }
    if (!in_flight_.empty()) {
      complete_step();
    }
  }
}

// A request whose step has begun is not aborted, since that step is its last.
void EncoderLoop::read_mail() {
  Mail mail = mailbox_.take();
  for (Submission& submission : mail.submissions) {
    timeline::submitted(submission.request);
    const Rank rank{-submission.request.priority, submission.request.id.value};
    ranks_.emplace(rank.second, rank);
    waiting_.emplace(rank, std::move(submission));
  }
  for (const RequestId id : mail.aborts) {
    if (const auto rank = ranks_.find(id.value); rank != ranks_.end()) {
      abort(waiting_.find(rank->second));
    }
  }
  for (std::promise<bool>& flush : mail.flushes) {
    flush.set_value(true);
  }
  wanted_pause_ = mail.pause;
  closed_ = mail.closed;
  while (closed_ && !waiting_.empty()) {
    abort(waiting_.begin());
  }
  publish_load();
}

Submission EncoderLoop::take(std::map<Rank, Submission>::iterator entry) {
  ranks_.erase(entry->first.second);
  return std::move(waiting_.extract(entry).mapped());
}

void EncoderLoop::abort(std::map<Rank, Submission>::iterator entry) {
  const Submission submission = take(entry);
  publish_load();
  const Chunk chunk{.finish = Finish{.reason = FinishReason::kAbort}};
  timeline::delivered(submission.request.id, chunk);
  submission.outlet->sink(chunk);
}

void EncoderLoop::launch_step() {
  const trace::Span span("launch");
  std::vector<Submission>& step = in_flight_.emplace_back();
  for (int64_t tokens = 0; !waiting_.empty() && std::ssize(step) < parts_.step_rows;) {
    tokens += std::ssize(waiting_.begin()->second.request.prompt);
    if (tokens > parts_.step_tokens && !step.empty()) {
      break;
    }
    step.push_back(take(waiting_.begin()));
    step.back().outlet->leave_queue();
    timeline::encoding(step.back().request.id);
  }
  std::ranges::partition(step, [](const auto& each) { return each.request.prompt.size() == 1; });
  std::vector<EncoderRow> rows(step.size());
  std::ranges::transform(step, rows.begin(), [](const Submission& submission) {
    return EncoderRow{submission.request.prompt, submission.token_types};
  });
  publish_load();
  parts_.executor->launch(rows);
}

// The load is published first, so that a client that has seen its request end never finds it there.
void EncoderLoop::complete_step() {
  const trace::Span span("collect");
  std::vector<std::vector<float>> vectors = parts_.executor->collect();
  const std::vector<Submission> step = std::move(in_flight_.front());
  in_flight_.pop_front();
  publish_load();
  for (size_t row = 0; row < step.size(); ++row) {
    const Outlet& outlet = *step[row].outlet;
    Chunk chunk{.finish = Finish{.reason = FinishReason::kLength},
                .queue_seconds = outlet.queue_seconds.value_or(0)};
    chunk.states.push_back(std::move(vectors[row]));
    timeline::delivered(step[row].request.id, chunk);
    outlet.sink(std::move(chunk));
  }
  trace::count_step();
}

void EncoderLoop::publish_load() {
  EngineLoad load{.waiting_requests = static_cast<int>(waiting_.size()),
                  .pause = in_flight_.empty() ? wanted_pause_ : Pause::kNone};
  for (const std::vector<Submission>& step : in_flight_) {
    for (const Submission& submission : step) {
      load.running_requests += 1;
      load.used_tokens += std::ssize(submission.request.prompt);
    }
  }
  mailbox_.publish(load);
}

}  // namespace sapwood
