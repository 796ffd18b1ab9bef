#include "server/http/multipart.h"

#include <algorithm>

#include "server/http/message.h"
#include "server/http/wire.h"

namespace sapwood {
namespace {

constexpr size_t kMaxParts = 32;
constexpr size_t kMaxBoundaryBytes = 70;
constexpr std::string_view kLineEnd = "\r\n";

void skip_any(std::string_view& text, std::string_view letters) {
  text.remove_prefix(std::min(text.find_first_not_of(letters), text.size()));
}

// Leaves the rest, from the first of `ends` on.
std::string_view take_until(std::string_view& text, std::string_view ends) {
  const std::string_view taken = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(taken.size());
  return taken;
}

std::string take_value(std::string_view& text) {
  if (!text.starts_with('"')) {
    return std::string(take_until(text, "; \t"));
  }
  std::string value;
  for (text.remove_prefix(1); !text.empty() && text[0] != '"'; text.remove_prefix(1)) {
    // Any other backslash is itself, as in a Windows path.
    text.remove_prefix(text.starts_with("\\\"") || text.starts_with("\\\\") ? 1 : 0);
    value += text[0];
  }
  return value;
}

// Of a header such as `form-data; name="file"; filename="a; b.jsonl"`.
std::optional<std::string> find_parameter(std::string_view header, std::string_view name) {
  for (take_until(header, ";"); !header.empty(); take_until(header, ";")) {
    skip_any(header, "; \t");
    const std::string key = to_lower(take_until(header, "=;"));
    skip_any(header, "=");
    std::string value = take_value(header);
    if (key == name) {
      return value;
    }
  }
  return std::nullopt;
}

// `text` begins with the end of its boundary's line.
Result<FormPart> parse_part(std::string_view text) {
  const size_t gap = text.substr(0, kMaxHeaderBytes).find("\r\n\r\n");
  const size_t start =
      to_lower(text.substr(0, std::min(gap, kMaxHeaderBytes))).find("\r\ncontent-disposition:");
  if (gap == std::string_view::npos || start == std::string::npos) {
    return invalid("a part of the form has no Content-Disposition header");
  }
  std::string_view headers = text.substr(start + kLineEnd.size());
  const std::string_view disposition = take_until(headers, kLineEnd);
  return FormPart{.name = find_parameter(disposition, "name").value_or(""),
                  .filename = find_parameter(disposition, "filename"),
                  .content = text.substr(gap + 2 * kLineEnd.size())};
}

}  // namespace

Result<std::vector<FormPart>> parse_form(std::string_view content_type, std::string_view body) {
  const std::string boundary = find_parameter(content_type, "boundary").value_or("");
  if (!to_lower(content_type).starts_with("multipart/form-data") || boundary.empty() ||
      boundary.size() > kMaxBoundaryBytes) {
    return invalid("the body must be multipart/form-data with a boundary, as `curl -F` sends it");
  }
  const std::string delimiter = sapwood::format("\r\n--{}", boundary);
  const std::string_view opening = std::string_view(delimiter).substr(kLineEnd.size());
  const size_t first = body.find(opening);
  body.remove_prefix(first == std::string_view::npos ? body.size() : first + opening.size());

  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    const size_t end = body.find(delimiter);
    if (end == std::string_view::npos) {
      return invalid("the form ends before its last boundary");
    }
    if (parts.size() == kMaxParts) {
      return invalid("a form may have at most {} parts", kMaxParts);
    }
    Result<FormPart> part = parse_part(body.substr(0, end));
    if (!part) {
      return part.error();
    }
    parts.push_back(*std::move(part));
    body.remove_prefix(end + delimiter.size());
  }
  return parts;
}

}  // namespace sapwood
