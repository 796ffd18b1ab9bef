// What a client's bytes pass through before a route sees them: HTTP, JSON, forms and batch files.
#include <algorithm>

#include "base/base64.h"
#include "base/json.h"
#include "base/text_file.h"
#include "base/utf8.h"
#include "fuzz/target.h"
#include "server/batch/input.h"
#include "server/http/multipart.h"
#include "server/http/wire.h"

namespace sapwood::fuzz {
namespace {

// What is written is strict JSON in UTF-8, and reads back as it was.
bool run_json(std::string_view input) {
  SAPWOOD_CHECK(is_valid_utf8(repair_utf8(input)));
  SAPWOOD_CHECK(*Json::parse(Json(input).dump()) == Json(repair_utf8(input)));
  SAPWOOD_CHECK(decode_base64(encode_base64(input)) == input);
  decode_base64(input);
  clean_text(input);
  const Result<Json> value = Json::parse(input);
  if (!value) {
    return false;
  }
  const std::string text = value->dump();
  SAPWOOD_CHECK(is_valid_utf8(text) && *Json::parse(text) == *value);
  return true;
}

Texts json_seeds() {
  return {R"({"a": [1, -2.5e-3, true, null], "b": {"c": "\u00e9\ud83e\udd9c\n"}, "a": 0})",
          "[9223372036854775807, 9223372036854775808, -9223372036854775808, 1e308, -0.0]",
          std::string(Json::kMaxDepth, '[') + std::string(Json::kMaxDepth, ']')};
}

Texts json_words() {
  return split_words("\xef\xbb\xbf \xff\xfe \xfe\xff \\ud800 \\udc00 \\u0000 1e999 \xf0\x9f ==");
}

// Reads requests from a connection that delivers `piece_bytes` at a time, and describes them.
Texts read_requests(std::string_view input, size_t piece_bytes) {
  constexpr size_t kBodyLimit = 256;
  using enum RequestReader::Event;
  Texts requests;
  std::string buffer;
  for (auto reader = std::make_unique<RequestReader>();;) {
    const RequestReader::Event event = reader->read(buffer);
    if (event == kFailed || (event == kHeaders && !reader->limit_body(kBodyLimit)) ||
        (event == kNeedMore && input.empty())) {
      return requests;
    }
    if (event == kNeedMore) {
      buffer += input.substr(0, piece_bytes);
      input.remove_prefix(std::min(piece_bytes, input.size()));
    } else if (event == kComplete) {
      const HttpRequest& request = reader->request();
      SAPWOOD_CHECK(request.body.size() <= kBodyLimit);
      Texts parts{request.method, request.path, request.parameter("limit"), request.body};
      for (const auto& [name, value] : request.headers) {
        // Some values are sent back in a response's headers.
        SAPWOOD_CHECK(value.find_first_of("\r\n") == std::string::npos);
        parts.insert(parts.end(), {name, value});
      }
      requests.push_back(join(parts, "\n"));
      reader = std::make_unique<RequestReader>();
    }
  }
}

// The requests do not depend on how the network splits them.
bool run_http(std::string_view input) {
  const size_t piece_bytes = 1 + take_choice(input, 32);
  const Texts whole = read_requests(input, input.size());
  SAPWOOD_CHECK(whole == read_requests(input, piece_bytes));
  return !whole.empty();
}

Texts http_seeds() {
  const std::string get = "GET /v1/files/a%20b?after=x&limit=%32+ HTTP/1.0\r\nHost: a\r\n\r\n";
  const std::string post = "POST /generate HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}";
  std::string chunked =
      "PUT / HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n";
  append_stream_piece(chunked, "first", /*is_last=*/false, {});
  append_stream_piece(chunked, "and the last", /*is_last=*/true, {});
  return {"\1" + get, "\2" + post + get, "\3" + chunked + post};
}

Texts http_words() {
  return split_words(
      "Content-Length Transfer-Encoding Connection close keep-alive chunked gzip "
      "HEAD % %0a ;a=b ffffffffffffffff 18446744073709551615 -1 ,");
}

// The first line is the Content-Type. The parts lie inside the body, in order and apart.
bool run_multipart(std::string_view input) {
  const std::string_view type = input.substr(0, input.find('\n'));
  const std::string_view body = input.substr(std::min(type.size() + 1, input.size()));
  const Result<std::vector<FormPart>> parts = parse_form(type, body);
  if (!parts) {
    return false;
  }
  const char* end = body.begin();
  for (const FormPart& part : *parts) {
    SAPWOOD_CHECK(end < part.content.begin() && part.content.end() < body.end());
    end = part.content.end();
  }
  return true;
}

Texts multipart_seeds() {
  const auto part = [](std::string_view parameters, std::string_view content) {
    return format("--x y\r\nContent-Disposition: form-data; {}\r\n\r\n{}\r\n", parameters, content);
  };
  const std::string type = "multipart/form-data; charset=utf-8; boundary=\"x y\"\n";
  return {type + part("name=purpose", "batch") + "--x y--",
          type + "preamble\r\n" + part("name=\"purpose\"", "") +
              part("name=\"file\"; filename=\"C:\\a; \\\"b\\\\\"\r\nContent-Type: text/plain",
                   "{}\r\n--x\r\n") +
              "--x y--\r\n"};
}

Texts multipart_words() {
  return {"\r\n", "\r\n\r\n", "\r\n--x y", "--", "boundary=", "filename=", "\\\"", "\\", ";"};
}

// A file that passes the survey gives just the requests that were counted.
bool run_batch_file(std::string_view input) {
  const std::string path = write_file(scratch_folder() / "batch.jsonl", input);
  const InputSurvey survey = survey_input(path, "");
  if (!survey.problems.empty()) {
    return false;
  }
  BatchInput requests(path, "");
  int count = 0;
  for (; const std::optional<Result<BatchRequest>> request = requests.next(); ++count) {
    SAPWOOD_CHECK((*request)->index == count && Json::parse((*request)->body)->is_object());
  }
  SAPWOOD_CHECK(count == survey.requests);
  return true;
}

Texts batch_file_seeds() {
  const std::string first = R"({"custom_id": "a", "url": "/generate", "body": {"stream": true}})";
  const std::string second = R"({"custom_id":"b","method":"post","url":"/v1/responses","body":{}})";
  const std::string lines = first + "\r\n\n" + second;
  Texts seeds{lines, "\xef\xbb\xbf" + first + "\r" + second + "\n\x1a", "\xff\xfe", "\xfe\xff"};
  for (const char letter : lines) {
    seeds[2] += {letter, '\0'};
    seeds[3] += {'\0', letter};
  }
  return seeds;
}

}  // namespace

const Target kJson{"json", run_json, json_seeds, json_words, 1024};
const Target kHttp{"http", run_http, http_seeds, http_words, 1024};
const Target kMultipart{"multipart", run_multipart, multipart_seeds, multipart_words};
const Target kBatchFiles{"batch_files", run_batch_file, batch_file_seeds, json_words, 1024};

}  // namespace sapwood::fuzz
