#include "cli/bench/response_reader.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>

namespace sapwood::cli::bench {
namespace {

// The number that `text` starts with, after any spaces.
template <class Number>
std::optional<Number> leading_number(std::string_view text, int base = 10) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  Number number{};
  const auto result = std::from_chars(text.data(), text.data() + text.size(), number, base);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace

Status ResponseReader::feed(std::string_view bytes) {
  while (!bytes.empty() && !complete()) {
    if (stage_ == Stage::kData || stage_ == Stage::kDataUntilClose) {
      read_data(bytes);
      continue;
    }
    const size_t newline = bytes.find('\n');
    line_ += bytes.substr(0, newline);
    if (newline == std::string_view::npos) {
      break;
    }
    bytes.remove_prefix(newline + 1);
    if (line_.ends_with('\r')) {
      line_.pop_back();
    }
    if (Status status = read_line(line_); !status) {
      return status;
    }
    line_.clear();
  }
  return Ok{};
}

Status ResponseReader::feed_end() {
  if (stage_ != Stage::kDataUntilClose && !complete()) {
    return invalid("the connection closed before the response ended");
  }
  stage_ = Stage::kComplete;
  return Ok{};
}

void ResponseReader::read_data(std::string_view& bytes) {
  const std::string_view data = bytes.substr(0, data_bytes_left_.value_or(bytes.size()));
  body_ += data;
  bytes.remove_prefix(data.size());
  if (data_bytes_left_) {
    *data_bytes_left_ -= data.size();
  }
  if (data_bytes_left_ == 0) {
    stage_ = chunked_ ? Stage::kChunkSize : Stage::kComplete;
  }
}

Status ResponseReader::read_line(std::string_view line) {
  if (stage_ == Stage::kHeaders) {
    return read_header(line);
  }
  if (stage_ == Stage::kStatus) {
    constexpr std::string_view kVersion = "HTTP/1.";
    if (!line.starts_with(kVersion) || line.size() == kVersion.size()) {
      return invalid("the response is not HTTP");
    }
    status_ = leading_number<int>(line.substr(kVersion.size() + 1)).value_or(0);
    stage_ = Stage::kHeaders;
  } else if (!line.empty()) {  // an empty line ends each chunk's data
    data_bytes_left_ = leading_number<uint64_t>(line, 16);
    if (!data_bytes_left_) {
      return invalid("the response has a bad chunk size");
    }
    stage_ = data_bytes_left_ == 0 ? Stage::kComplete : Stage::kData;
  }
  return Ok{};
}

Status ResponseReader::read_header(std::string_view line) {
  constexpr std::string_view kLength = "content-length:";
  std::string header(line);
  std::ranges::transform(header, header.begin(), [](unsigned char c) { return std::tolower(c); });
  if (header.starts_with("transfer-encoding:")) {
    chunked_ = header.find("chunked") != std::string::npos;
  } else if (header.starts_with(kLength)) {
    data_bytes_left_ = leading_number<uint64_t>(line.substr(kLength.size()));
    if (!data_bytes_left_) {
      return invalid("the response has a bad Content-Length");
    }
  } else if (header.empty()) {
    stage_ = chunked_                ? Stage::kChunkSize
             : !data_bytes_left_     ? Stage::kDataUntilClose
             : data_bytes_left_ == 0 ? Stage::kComplete
                                     : Stage::kData;
  }
  return Ok{};
}

std::optional<int> take_completion_tokens(std::string& events) {
  // Generated text cannot fake this key, because its quotes are escaped.
  constexpr std::string_view kKey = "\"completion_tokens\":";
  const size_t whole_bytes = events.rfind('\n') + 1;
  const char* rest = events.data();
  const char* const end = rest + whole_bytes;
  std::optional<int> count;
  while (const void* found = memmem(rest, end - rest, kKey.data(), kKey.size())) {
    rest = static_cast<const char*>(found) + kKey.size();
    count = leading_number<int>({rest, end});
  }
  events.erase(0, whole_bytes);
  return count;
}

}  // namespace sapwood::cli::bench
