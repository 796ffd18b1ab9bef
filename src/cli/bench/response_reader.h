// Reads an HTTP/1.1 response from bytes that come in any pieces.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace sapwood::cli::bench {

class ResponseReader {
 public:
  Status feed(std::string_view bytes);
  Status feed_end();  // the peer has closed the connection

  int status() const { return status_; }  // 0 until the first line is read
  bool complete() const { return stage_ == Stage::kComplete; }
  std::string& body() { return body_; }  // so far; the caller may erase what it has used

 private:
  enum class Stage : uint8_t { kStatus, kHeaders, kChunkSize, kData, kDataUntilClose, kComplete };

  void read_data(std::string_view& bytes);
  Status read_line(std::string_view line);
  Status read_header(std::string_view line);

  Stage stage_ = Stage::kStatus;
  int status_ = 0;
  bool chunked_ = false;
  std::optional<uint64_t> data_bytes_left_;  // of the body, or of this chunk
  std::string line_;
  std::string body_;
};

// Erases the whole lines of a /generate event stream, and returns the last `completion_tokens` in
// them. Events repeat all the output so far, so parsing them would cost more than making them.
std::optional<int> take_completion_tokens(std::string& events);

}  // namespace sapwood::cli::bench
