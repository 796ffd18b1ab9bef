// What is known about a file and about a batch. Each is stored as the JSON that the API shows, so
// a change to that JSON is a change to the storage format.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace sapwood {

struct FileRecord {
  static Result<FileRecord> from_json(const Json& json);
  Json to_json() const;

  std::string id;
  std::string filename;  // only ever shown
  std::string purpose;
  int64_t bytes = 0;
  int64_t created_unix_seconds = 0;
};

enum class BatchStatus : uint8_t {
  kValidating,
  kInProgress,
  kFinalizing,
  kCancelling,
  kCompleted,  // this one and the rest are final
  kFailed,
  kCancelled,
};

// Why a batch has failed.
struct BatchProblem {
  std::string code;
  std::string message;
  std::string param;
  int64_t line = 0;  // 0: none in particular
};

struct BatchCounts {
  int64_t answered() const { return completed + failed; }

  int64_t total = 0;
  int64_t completed = 0;
  int64_t failed = 0;
  int64_t input_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
  int64_t reasoning_tokens = 0;
};

struct BatchRecord {
  static Result<BatchRecord> from_json(const Json& json);
  Json to_json() const;

  // Also notes the time.
  void enter(BatchStatus next);
  bool is_final() const { return status >= BatchStatus::kCompleted; }

  std::string id;
  std::string model;
  std::string endpoint;
  std::string input_file_id;
  std::string completion_window;
  Json metadata;
  BatchStatus status = BatchStatus::kValidating;
  std::array<int64_t, 7> entered_unix_seconds{};  // for each status; 0: never
  BatchCounts counts;
  std::vector<BatchProblem> problems;
  std::string output_file_id;  // empty: there is no such file
  std::string error_file_id;
};

std::string_view status_name(BatchStatus status);

}  // namespace sapwood
