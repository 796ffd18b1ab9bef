#include "server/batch/records.h"

#include <algorithm>
#include <ctime>

namespace sapwood {
namespace {

// In the order of BatchStatus.
constexpr std::string_view kStatusNames[] = {
    "validating", "in_progress", "finalizing", "cancelling", "completed", "failed", "cancelled"};

std::string time_key(size_t status) {
  return status == 0 ? "created_at" : sapwood::format("{}_at", kStatusNames[status]);
}

// Null stands for an empty text, and for a time or a line of 0.
Json or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

Json or_null(int64_t number) {
  return number == 0 ? Json() : Json(number);
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.as_string() : "";
}

int64_t integer_of(const Json& value) {
  return value.is_integer() ? value.as_integer() : 0;
}

Json problems_json(const std::vector<BatchProblem>& problems) {
  Json list = Json::array();
  for (const BatchProblem& problem : problems) {
    list.push_back(Json::object({{"code", problem.code},
                                 {"message", problem.message},
                                 {"param", or_null(problem.param)},
                                 {"line", or_null(problem.line)}}));
  }
  return problems.empty() ? Json() : Json::object({{"object", "list"}, {"data", list}});
}

Json usage_json(const BatchCounts& counts) {
  return Json::object(
      {{"input_tokens", counts.input_tokens},
       {"input_tokens_details", Json::object({{"cached_tokens", counts.cached_tokens}})},
       {"output_tokens", counts.output_tokens},
       {"output_tokens_details", Json::object({{"reasoning_tokens", counts.reasoning_tokens}})},
       {"total_tokens", counts.input_tokens + counts.output_tokens}});
}

BatchCounts counts_of(const Json& requests, const Json& usage) {
  return {.total = integer_of(requests["total"]),
          .completed = integer_of(requests["completed"]),
          .failed = integer_of(requests["failed"]),
          .input_tokens = integer_of(usage["input_tokens"]),
          .cached_tokens = integer_of(usage["input_tokens_details"]["cached_tokens"]),
          .output_tokens = integer_of(usage["output_tokens"]),
          .reasoning_tokens = integer_of(usage["output_tokens_details"]["reasoning_tokens"])};
}

}  // namespace

std::string_view status_name(BatchStatus status) {
  return kStatusNames[static_cast<size_t>(status)];
}

Json FileRecord::to_json() const {
  return Json::object({{"id", id},
                       {"object", "file"},
                       {"bytes", bytes},
                       {"created_at", created_unix_seconds},
                       {"filename", filename},
                       {"purpose", purpose},
                       {"status", "processed"}});
}

Result<FileRecord> FileRecord::from_json(const Json& json) {
  if (json["object"] != "file" || !json["bytes"].is_integer()) {
    return invalid("it is not the record of a file");
  }
  return FileRecord{.id = text_of(json["id"]),
                    .filename = text_of(json["filename"]),
                    .purpose = text_of(json["purpose"]),
                    .bytes = json["bytes"].as_integer(),
                    .created_unix_seconds = integer_of(json["created_at"])};
}

void BatchRecord::enter(BatchStatus next) {
  status = next;
  entered_unix_seconds[static_cast<size_t>(next)] = std::time(nullptr);
}

Json BatchRecord::to_json() const {
  const Json requests = Json::object(
      {{"total", counts.total}, {"completed", counts.completed}, {"failed", counts.failed}});
  Json json = Json::object({{"id", id},
                            {"object", "batch"},
                            {"model", model},
                            {"endpoint", endpoint},
                            {"input_file_id", input_file_id},
                            {"completion_window", completion_window},
                            {"metadata", metadata},
                            {"status", status_name(status)},
                            {"request_counts", requests},
                            {"usage", usage_json(counts)},
                            {"errors", problems_json(problems)},
                            {"output_file_id", or_null(output_file_id)},
                            {"error_file_id", or_null(error_file_id)}});
  for (size_t index = 0; index < entered_unix_seconds.size(); ++index) {
    json.set(time_key(index), or_null(entered_unix_seconds[index]));
  }
  return json;
}

Result<BatchRecord> BatchRecord::from_json(const Json& json) {
  const auto* name = std::ranges::find(kStatusNames, text_of(json["status"]));
  if (json["object"] != "batch" || name == std::end(kStatusNames)) {
    return invalid("it is not the record of a batch");
  }
  BatchRecord batch{.id = text_of(json["id"]),
                    .model = text_of(json["model"]),
                    .endpoint = text_of(json["endpoint"]),
                    .input_file_id = text_of(json["input_file_id"]),
                    .completion_window = text_of(json["completion_window"]),
                    .metadata = json["metadata"],
                    .status = static_cast<BatchStatus>(name - kStatusNames),
                    .counts = counts_of(json["request_counts"], json["usage"]),
                    .output_file_id = text_of(json["output_file_id"]),
                    .error_file_id = text_of(json["error_file_id"])};
  for (size_t index = 0; index < batch.entered_unix_seconds.size(); ++index) {
    batch.entered_unix_seconds[index] = integer_of(json[time_key(index)]);
  }
  if (const Json& problems = json["errors"]["data"]; problems.is_array()) {
    for (const Json& problem : problems.as_array()) {
      batch.problems.push_back({text_of(problem["code"]), text_of(problem["message"]),
                                text_of(problem["param"]), integer_of(problem["line"])});
    }
  }
  return batch;
}

}  // namespace sapwood
