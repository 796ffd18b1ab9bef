#include "server/batch/input.h"

#include <algorithm>
#include <unordered_map>

#include "base/arithmetic.h"
#include "base/utf8.h"
#include "server/http/message.h"

namespace sapwood {
namespace {

constexpr size_t kMaxCustomIdBytes = 512;
constexpr size_t kMaxProblems = 100;
constexpr std::string_view kEndpoints[] = {"/v1/chat/completions", "/v1/completions",
                                           "/v1/responses", "/generate", "/v1/embeddings"};

Error wrong(std::string param, std::string_view problem) {
  return {.message = sapwood::format("{} {}", param, problem), .param = std::move(param)};
}

bool is_blank(std::string_view text) {
  return text.find_first_not_of(" \t\x1a") == std::string_view::npos;  // DOS ends a file with ^Z
}

// Names the usual reasons why a line is not JSON.
Error explain(std::string_view text, const Error& parse_error) {
  if (text.starts_with("\x1f\x8b") || text.starts_with("PK\x03\x04")) {
    return invalid("the file is compressed; unpack it first");
  }
  if (!is_valid_utf8(text) || text.find('\0') != std::string_view::npos) {
    return invalid("the text is neither UTF-8 nor UTF-16; save the file as UTF-8");
  }
  // The parser has seen only this line, and takes it for the first.
  constexpr std::string_view kOwnLine = "line 1, ";
  std::string message = parse_error.message;
  if (const size_t place = message.find(kOwnLine); place != std::string::npos) {
    message.erase(place, kOwnLine.size());
  }
  return invalid("each line must hold one whole JSON object; {}", message);
}

Result<std::string> choose_url(const Json& line, const std::string& endpoint) {
  const Json& url = line["url"];
  if (url.is_null() && !endpoint.empty()) {
    return endpoint;
  }
  if (!url.is_string()) {
    return wrong("url", "must be a string such as \"/v1/chat/completions\"");
  }
  if (!endpoint.empty() && url.as_string() != endpoint) {
    return wrong("url", sapwood::format("must be {}, the batch's endpoint", endpoint));
  }
  if (const Status known = check_batch_endpoint(url.as_string()); !known) {
    return wrong("url", known.error().message);
  }
  return url.as_string();
}

Result<BatchRequest> parse_request(const LineReader::Line& line, const std::string& endpoint) {
  if (line.is_too_long) {
    return invalid("the line is longer than {}", format_bytes(kMaxBodyBytes));
  }
  const Result<Json> parsed = Json::parse(line.text);
  if (!parsed) {
    return explain(line.text, parsed.error());
  }
  if (!parsed->is_object()) {
    return invalid("each line must hold one JSON object, not {}", parsed->kind());
  }
  const Json& id = (*parsed)["custom_id"];
  if (!id.is_string() || id.as_string().empty() || id.as_string().size() > kMaxCustomIdBytes) {
    return wrong("custom_id", format("must be a string of 1 to {} bytes", kMaxCustomIdBytes));
  }
  const Json& method = (*parsed)["method"];
  if (!method.is_null() && !(method.is_string() && to_lower(method.as_string()) == "post")) {
    return wrong("method", "must be POST");
  }
  const Json& body = (*parsed)["body"];
  if (!body.is_object()) {
    return wrong("body", sapwood::format("must be an object, not {}", body.kind()));
  }
  Result<std::string> url = choose_url(*parsed, endpoint);
  if (!url) {
    return url.error();
  }
  return BatchRequest{.custom_id = id.as_string(),
                      .url = *std::move(url),
                      .body = body.dump(),
                      .asks_for_stream = body["stream"] == true};
}

}  // namespace

Status check_batch_endpoint(std::string_view url) {
  if (std::ranges::count(kEndpoints, url) == 0) {
    const std::vector<std::string> names(std::begin(kEndpoints), std::end(kEndpoints));
    return invalid("must be one of {}", join(names, ", "));
  }
  return Ok{};
}

BatchInput::BatchInput(std::string path, std::string endpoint)
    : reader_(std::move(path), kMaxBodyBytes), endpoint_(std::move(endpoint)) {}

std::optional<Result<BatchRequest>> BatchInput::next() {
  while (const std::optional<LineReader::Line> line = reader_.next()) {
    if (is_blank(line->text)) {
      continue;
    }
    line_number_ = line->number;
    Result<BatchRequest> request = parse_request(*line, endpoint_);
    if (request) {
      request->index = requests_++;
    }
    return request;
  }
  return std::nullopt;
}

InputSurvey survey_input(const std::string& path, const std::string& endpoint) {
  InputSurvey survey;
  BatchInput input(path, endpoint);
  const auto report = [&](std::string code, Error error) {
    survey.problems.push_back(
        {std::move(code), std::move(error.message), std::move(error.param), input.line_number()});
  };
  std::unordered_map<std::string, int64_t> first_lines;
  std::optional<Result<BatchRequest>> read;
  while (survey.problems.size() < kMaxProblems && (read = input.next())) {
    if (!*read) {
      report(read->error().param.empty() ? "invalid_json_line" : "invalid_request", read->error());
      continue;
    }
    if (++survey.requests > kMaxBatchRequests) {
      report("too_many_tasks", invalid("a batch may have at most {} requests", kMaxBatchRequests));
      break;
    }
    const BatchRequest& request = **read;
    const auto [first, is_new] = first_lines.try_emplace(request.custom_id, input.line_number());
    if (!is_new) {
      report("duplicate_custom_id",
             wrong("custom_id", sapwood::format("'{}' repeats that of line {}", request.custom_id,
                                                first->second)));
    }
    for (const std::string* part : {&request.custom_id, &request.url, &request.body}) {
      survey.fingerprint = random_bits(survey.fingerprint, std::hash<std::string>()(*part));
    }
  }
  if (survey.requests == 0 && survey.problems.empty()) {
    report("empty_file", invalid("the file has no requests"));
  }
  return survey;
}

}  // namespace sapwood
