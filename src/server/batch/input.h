// A batch's input: JSON Lines, with one request on each line that is not blank.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "server/batch/line_reader.h"
#include "server/batch/records.h"

namespace sapwood {

inline constexpr int kMaxBatchRequests = 1'000'000;

struct BatchRequest {
  int index = 0;  // among the file's requests; the only key that is used inside
  std::string custom_id;
  std::string url;
  std::string body;
  bool asks_for_stream = false;
};

// Fails unless a batch may call this route.
Status check_batch_endpoint(std::string_view url);

class BatchInput {
 public:
  // Every line must be for `endpoint`. If that is empty, each line may choose.
  BatchInput(std::string path, std::string endpoint);

  // Nothing at the end of the file.
  std::optional<Result<BatchRequest>> next();

  int64_t line_number() const { return line_number_; }

 private:
  LineReader reader_;
  std::string endpoint_;
  int64_t line_number_ = 0;
  int requests_ = 0;
};

struct InputSurvey {
  int requests = 0;
  uint64_t fingerprint = 0;            // of the requests, however the file was saved
  std::vector<BatchProblem> problems;  // the first hundred; with any, the batch must not run
};

// Checks the form of each line. What is wrong inside a body is that line's own error, later.
InputSurvey survey_input(const std::string& path, const std::string& endpoint);

}  // namespace sapwood
