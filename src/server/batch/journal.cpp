#include "server/batch/journal.h"

#include <cerrno>
#include <charconv>
#include <limits>

#include "server/batch/line_reader.h"

namespace sapwood {
namespace {

// A killed process loses nothing. This bounds the work that a loss of power undoes.
constexpr auto kSyncInterval = std::chrono::seconds(2);
constexpr size_t kCopyBytes = 1 << 20;

// Each API has its own names for the same counts.
void add_usage(BatchCounts& counts, const Json& body) {
  if (body.is_array()) {
    for (const Json& reply : body.as_array()) {
      add_usage(counts, reply);
    }
    return;
  }
  const Json& usage = body.find("usage") != nullptr ? body["usage"] : body["meta_info"];
  const auto first_of = [](std::initializer_list<const Json*> values) -> int64_t {
    for (const Json* value : values) {
      if (value->is_integer()) {
        return value->as_integer();
      }
    }
    return 0;
  };
  counts.input_tokens += first_of({&usage["prompt_tokens"], &usage["input_tokens"]});
  counts.output_tokens += first_of({&usage["completion_tokens"], &usage["output_tokens"]});
  counts.cached_tokens +=
      first_of({&usage["cached_tokens"], &usage["prompt_tokens_details"]["cached_tokens"],
                &usage["input_tokens_details"]["cached_tokens"]});
  counts.reasoning_tokens +=
      first_of({&usage["reasoning_tokens"], &usage["completion_tokens_details"]["reasoning_tokens"],
                &usage["output_tokens_details"]["reasoning_tokens"]});
}

}  // namespace

Journal::Journal(const std::string& path, const std::string& batch_id, int requests)
    : file_(path, DiskFile::Mode::kExtend),
      id_prefix_(batch_id + "-req_"),
      places_(requests),
      counts_{.total = requests} {
  if (!file_.try_lock()) {
    throw DiskError("lock", path, EBUSY);
  }
  LineReader reader(path, std::numeric_limits<size_t>::max());
  while (const std::optional<LineReader::Line> line = reader.next()) {
    const Result<Json> row = Json::parse(line->text);
    if (!line->has_ending || !row || !take(*row, line->end)) {
      break;
    }
  }
  file_.truncate(end_);
}

void Journal::add(int index, std::string_view custom_id, int status, const Json& body) {
  const std::string id = id_prefix_ + std::to_string(index);
  const Json& details = body["error"];
  const Json error = Json::object({{"code", details["type"]}, {"message", details["message"]}});
  const Json row = Json::object(
      {{"id", id},
       {"custom_id", custom_id},
       {"response", Json::object({{"status_code", status}, {"request_id", id}, {"body", body}})},
       {"error", status == 200 ? Json() : error}});
  const std::string text = row.dump() + '\n';
  file_.append(text);
  SAPWOOD_CHECK(take(row, end_ + std::ssize(text)));

  if (std::chrono::steady_clock::now() - synced_at_ >= kSyncInterval) {
    file_.sync();
    synced_at_ = std::chrono::steady_clock::now();
  }
}

int64_t Journal::write_rows(Rows rows, const std::string& path) const {
  DiskFile output(path, DiskFile::Mode::kReplace);
  Provisional provisional(path);
  std::string pending;
  int64_t bytes = 0;
  for (const Place& place : places_) {
    if (rows == Rows::kAll || place.has_failed == (rows == Rows::kFailed)) {
      bytes += file_.read(place.offset, place.bytes, pending);
    }
    if (pending.size() >= kCopyBytes) {
      output.append(pending);
      pending.clear();
    }
  }
  output.append(pending);
  output.sync();
  provisional.keep();
  return bytes;
}

bool Journal::take(const Json& row, int64_t end) {
  if (!row["id"].is_string() || !row["id"].as_string().starts_with(id_prefix_)) {
    return false;
  }
  const std::string_view digits = std::string_view(row["id"].as_string()).substr(id_prefix_.size());
  size_t index = places_.size();
  std::from_chars(digits.data(), digits.data() + digits.size(), index);
  if (index >= places_.size() || has(index)) {
    return false;
  }
  const bool has_failed = !row["error"].is_null();
  places_[index] = {.offset = end_, .bytes = end - end_, .has_failed = has_failed};
  end_ = end;
  ++(has_failed ? counts_.failed : counts_.completed);
  add_usage(counts_, row["response"]["body"]);
  return true;
}

}  // namespace sapwood
