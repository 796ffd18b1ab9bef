// Measures a server through streamed /generate requests. SGLang's answers them too.
#include <algorithm>
#include <iterator>
#include <unordered_map>

#include "base/json.h"
#include "base/utf8.h"
#include "cli/bench/http_client.h"
#include "cli/bench/target.h"

namespace sapwood::cli::bench {
namespace {

constexpr int kOk = 200;
// For a server that does not state its vocabulary: ids that every model has.
constexpr int kLeastVocabulary = 256;

void expect_success(ResponseReader& response, std::string_view path) {
  if (response.status() != kOk) {
    throw StartupError("the server answered {} with status {}: {}", path, response.status(),
                       repair_utf8(response.body().substr(0, 500)));
  }
}

// Reads the whole lines of `events`, which follow `tokens_seen` tokens. An event has either all the
// ids so far or only the new ones; in both cases the new ones come last.
void read_reply(std::string_view events, int64_t tokens_seen, Arrival& arrival) {
  constexpr std::string_view kData = "data:";
  for (size_t end = events.find('\n'); end != std::string_view::npos; end = events.find('\n')) {
    const std::string_view line = events.substr(0, end);
    events.remove_prefix(end + 1);
    const Result<Json> event =
        line.starts_with(kData) ? Json::parse(line.substr(kData.size())) : Json();
    if (!event || !(*event)["output_ids"].is_array()) {
      continue;
    }
    const auto integer = [](const Json& value) {
      return value.is_integer() ? value.as_integer() : 0;
    };
    const Json& meta = (*event)["meta_info"];
    const Json::Array& ids = (*event)["output_ids"].as_array();
    const int64_t fresh =
        std::clamp<int64_t>(integer(meta["completion_tokens"]) - tokens_seen, 0, std::ssize(ids));
    std::transform(ids.end() - fresh, ids.end(), std::back_inserter(arrival.tokens), integer);
    tokens_seen += fresh;
    arrival.cached_tokens = static_cast<int>(integer(meta["cached_tokens"]));
  }
}

class HttpTarget final : public Target {
 public:
  HttpTarget(const std::string& url, const std::string& api_key) : client_(url, api_key) {
    const Json model = get("/model_info");
    const Json& path = model["model_path"];
    const Json& vocabulary = model["vocab_size"];
    info_ = {.model = path.is_string() ? path.as_string() : "unknown",
             .place = url,
             .vocabulary = vocabulary.is_integer() ? static_cast<int>(std::clamp<int64_t>(
                                                         vocabulary.as_integer(), 1, 1 << 30))
                                                   : kLeastVocabulary};
  }

  const TargetInfo& info() const override { return info_; }

  void send(Prompt prompt) override {
    const Json sampling = Json::object({{"temperature", prompt.temperature},
                                        {"max_new_tokens", prompt.output_tokens},
                                        {"ignore_eos", true}});
    Json body = Json::object(
        {{"sampling_params", sampling}, {"cache_salt", prompt.cache_salt}, {"stream", true}});
    body.set("input_ids", Json::array_of(prompt.tokens));
    open_[prompt.request] = {.wants_reply = prompt.wants_reply};
    client_.start(prompt.request, "/generate", body.dump());
  }

  std::vector<Arrival> receive(Clock::time_point deadline) override {
    const std::vector<int> grown = client_.poll(deadline);
    const Clock::time_point now = Clock::now();
    std::vector<Arrival> arrivals;
    for (const int request : grown) {
      ResponseReader& response = client_.response(request);
      const bool last = response.complete();
      if (last) {
        expect_success(response, "/generate");
      }
      if (response.status() == kOk) {
        OpenRequest& open = open_[request];
        Arrival& arrival = arrivals.emplace_back(Arrival{request, 0, last, now});
        if (open.wants_reply) {
          read_reply(response.body(), open.tokens, arrival);
        }
        arrival.new_tokens =
            take_completion_tokens(response.body()).value_or(open.tokens) - open.tokens;
        open.tokens += arrival.new_tokens;
      }
      if (last) {
        client_.close(request);
        open_.erase(request);
      }
    }
    return arrivals;
  }

 private:
  struct OpenRequest {
    bool wants_reply = false;
    int tokens = 0;
  };

  Json get(std::string_view path) {
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(60);
    client_.start(0, path, "");
    ResponseReader& response = client_.response(0);
    while (!response.complete()) {
      if (Clock::now() >= deadline) {
        throw StartupError("the server did not answer {} within a minute", path);
      }
      client_.poll(deadline);
    }
    expect_success(response, path);
    Result<Json> document = Json::parse(response.body());
    client_.close(0);
    if (!document) {
      throw StartupError("the server's answer to {}: {}", path, document.error().message);
    }
    return *std::move(document);
  }

  HttpClient client_;
  TargetInfo info_;
  std::unordered_map<int, OpenRequest> open_;
};

}  // namespace

std::unique_ptr<Target> make_http_target(const std::string& url, const std::string& api_key) {
  return std::make_unique<HttpTarget>(url, api_key);
}

}  // namespace sapwood::cli::bench
