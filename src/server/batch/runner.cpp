#include "server/batch/runner.h"

#include <algorithm>
#include <utility>

#include "server/responses.h"
#include "server/router.h"

namespace sapwood {
namespace {

// The engine's load and a pause ring no bell, so they are looked at this often.
constexpr auto kLookInterval = std::chrono::milliseconds(5);

void record(BatchWork& work, const BatchRequest& request, const HttpResponse& response) {
  if (!work.failure.empty()) {
    return;  // the answer may be that failure, or the journal may end in a torn row
  }
  const Result<Json> body = Json::parse(response.body);
  if (!body) {
    record(work, request, error_response(500, body.error().message));
    return;
  }
  try {
    work.journal.add(request.index, request.custom_id, response.status, *body);
  } catch (const DiskError& error) {
    work.failure = error.what();
  }
}

std::optional<BatchRequest> take_request(BatchWork& work) {
  if (!work.put_back.empty()) {
    BatchRequest request = std::move(work.put_back.front());
    work.put_back.pop_front();
    return request;
  }
  const int64_t total = work.journal.counts().total;
  try {
    while (work.requests_read < total) {
      std::optional<Result<BatchRequest>> read = work.input.next();
      if (!read || !*read) {
        work.failure = "the input file has changed since it was checked";
        break;
      }
      if (!work.journal.has(work.requests_read++)) {
        return **std::move(read);
      }
    }
  } catch (const DiskError& error) {
    work.failure = error.what();
  }
  return std::nullopt;
}

}  // namespace

void BatchRunner::remove(const BatchWork& work) {
  std::erase(works_, &work);
  std::erase_if(flights_, [&work](const auto& entry) { return entry.second.work == &work; });
}

void BatchRunner::advance() {
  for (const int64_t ticket : wait_for_wakes()) {
    collect(ticket);
  }
  if (service_.dispatcher.is_paused()) {
    withdraw_all();
  } else {
    fill_slots();
  }
}

void BatchRunner::interrupt() {
  const std::lock_guard lock(mutex_);
  is_interrupted_ = true;
  bell_.notify_one();
}

std::vector<int64_t> BatchRunner::wait_for_wakes() {
  std::unique_lock lock(mutex_);
  const auto has_rung = [this] { return is_interrupted_ || !woken_tickets_.empty(); };
  if (works_.empty()) {
    bell_.wait(lock, has_rung);
  } else {
    bell_.wait_for(lock, kLookInterval, has_rung);
  }
  is_interrupted_ = false;
  return std::exchange(woken_tickets_, {});
}

void BatchRunner::collect(int64_t ticket) {
  const auto found = flights_.find(ticket);
  if (found == flights_.end()) {
    return;  // it was withdrawn
  }
  auto& [work, request, response] = found->second;
  if (response.source->produce(response.body)) {
    response.status = response.source->status();
    // An engine that cannot go on fails every request, which a restart will answer. Only on a
    // decode server is such a failure the request's own.
    if (response.status == 500 && service_.role != Handoff::kDecode) {
      work->failure = (*Json::parse(response.body))["message"].as_string();
    }
    record(*work, request, response);
    flights_.erase(found);
  }
}

void BatchRunner::withdraw_all() {
  for (auto& [ticket, flight] : std::exchange(flights_, {})) {
    flight.work->put_back.push_back(std::move(flight.request));
  }
}

// The engine's queue is kept short, because other requests need places in it too.
void BatchRunner::fill_slots() {
  const int slots = service_.engine.info().max_running_requests;
  int burst = std::max(slots / 4, 4) - service_.engine.load().waiting_requests;
  for (size_t passes = 0; burst > 0 && passes < works_.size();) {
    if (service_.dispatcher.open_batch_choices() >= slots) {
      return;
    }
    BatchWork& work = *works_.emplace_back(works_.front());
    works_.pop_front();
    std::optional<BatchRequest> request = work.failure.empty() ? take_request(work) : std::nullopt;
    if (!request) {
      ++passes;
    } else if (start(work, *std::move(request))) {
      passes = 0;
      --burst;
    } else {
      return;
    }
  }
}

bool BatchRunner::start(BatchWork& work, BatchRequest request) {
  const int64_t ticket = next_ticket_++;
  const Wake wake = [this, ticket] {
    const std::lock_guard lock(mutex_);
    woken_tickets_.push_back(ticket);
    bell_.notify_one();
  };
  const bool had_queue = service_.engine.load().waiting_requests > 0;
  const HttpRequest line{
      .method = "POST", .path = request.url, .body = request.body, .is_batch_line = true};
  HttpResponse response = request.asks_for_stream
                              ? error_response(400, "stream is not supported in a batch", "stream")
                              : answer(service_, line, wake);
  // A request that not even an empty queue can take has failed for good.
  const bool is_crowded_out =
      response.status == 503 && (had_queue || service_.engine.load().waiting_requests > 0);
  if (response.postponed || is_crowded_out) {
    work.put_back.push_front(std::move(request));
    return false;
  }
  if (response.source) {
    flights_.emplace(ticket, Flight{&work, std::move(request), std::move(response)});
  } else {
    record(work, request, response);
    interrupt();  // there is no answer to wait for
  }
  return true;
}

}  // namespace sapwood
