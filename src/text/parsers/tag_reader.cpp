#include "text/parsers/tag_reader.h"

#include <utility>

#include "text/parsers/literal_reader.h"

namespace sapwood {
namespace {

// Appends the text as a JSON string, less the closing quote and perhaps the opening one.
void append_open_string(std::string& json, std::string_view text, bool with_opening_quote) {
  const size_t start = json.size();
  append_json_string(json, text);
  json.pop_back();
  json.erase(start, with_opening_quote ? 0 : 1);
}

// Whether a text that starts like this may be a literal of one of the kinds, strings aside.
bool may_be_literal(std::string_view trimmed, const ValueKinds& kinds) {
  if (trimmed.empty()) {
    return true;
  }
  const char first = trimmed.front();
  if (first == '[' || first == '{') {
    return first == '[' ? kinds.list : kinds.object;
  }
  if (first == '-' || (first >= '0' && first <= '9')) {
    return kinds.number;
  }
  const bool may_be_constant = std::string_view("tTfFnN").find(first) != std::string_view::npos &&
                               trimmed.size() <= std::string_view("false").size();
  return kinds.constant && may_be_constant;
}

}  // namespace

ArgumentReader::Status TagReader::read(std::string_view& input, Ending ending, std::string& json) {
  json += std::exchange(has_brace_, true) ? "" : "{";
  while (true) {
    if (!is_in_value_) {
      const Match tag = Match(input).then(tags_.open);
      if (!tag.found()) {
        return read_end(tag, input, ending, json);
      }
      open_value(tag, json);
      input.remove_prefix(tag.size());
    }
    const size_t end = find_marker(input, tags_.close);
    const bool is_closed = input.substr(end).starts_with(tags_.close);
    const size_t taken = is_closed || ending == Ending::kNotYet ? end : input.size();
    hold(input.substr(0, taken));
    input.remove_prefix(taken);
    if (!is_closed) {
      break;
    }
    input.remove_prefix(tags_.close.size());
    close_value(json);
  }
  if (ending == Ending::kStopped) {
    close_value(json);
    json += '}';
    return Status::kBroken;
  }
  if (ending == Ending::kCut) {
    stream_held(held_.size(), json);
    return Status::kCut;
  }
  if (must_be_string()) {
    stream_held(held_.size() - (held_.ends_with('\n') ? 1 : 0), json);
  }
  return Status::kReading;
}

// No whole opening tag follows.
ArgumentReader::Status TagReader::read_end(const Match& tag, std::string_view& input, Ending ending,
                                           std::string& json) {
  const Match closing = Match(input).then("</");
  const bool is_undecided = tag.is_partial() || closing.is_partial();
  if (is_undecided && ending == Ending::kNotYet) {
    return Status::kReading;
  }
  if (is_undecided && ending == Ending::kCut) {
    if (!tag.name().empty()) {
      json += has_parameter_ ? ", " : "";
      append_open_string(json, tag.name(), /*with_opening_quote=*/true);
    }
    input = {};
    return Status::kCut;
  }
  json += '}';
  return closing.found() || closing.is_partial() ? Status::kWhole : Status::kBroken;
}

void TagReader::open_value(const Match& tag, std::string& json) {
  json += std::exchange(has_parameter_, true) ? ", " : "";
  append_json_string(json, tag.name());
  json += ": ";
  kinds_ = kinds_of_parameter(parameters_, tag.name());
  if (tag.word() == "true") {
    kinds_ = {.string = true, .is_shaped = kinds_.is_shaped};
  } else if (tag.word() == "false") {
    kinds_ = {};
  }
  is_in_value_ = true;
  is_before_padding_ = tags_.pads_with_newlines;
  is_streaming_ = false;
}

void TagReader::hold(std::string_view text) {
  if (!text.empty() && std::exchange(is_before_padding_, false) && text.starts_with('\n')) {
    text.remove_prefix(1);
  }
  held_ += text;
}

void TagReader::stream_held(size_t bytes, std::string& json) {
  append_open_string(json, std::string_view(held_).substr(0, bytes),
                     /*with_opening_quote=*/!std::exchange(is_streaming_, true));
  held_.erase(0, bytes);
}

void TagReader::close_value(std::string& json) {
  if (tags_.pads_with_newlines && held_.ends_with('\n')) {
    held_.pop_back();
  }
  const bool tries_literal =
      !is_streaming_ && (!kinds_.string || may_be_literal(trim(held_), kinds_));
  if (const auto literal = tries_literal ? literal_as_json(held_) : std::nullopt) {
    json += *literal;
  } else {
    held_ = kinds_.is_shaped ? std::string(trim(held_)) : held_;
    stream_held(held_.size(), json);
    json += '"';
  }
  held_.clear();
  is_in_value_ = false;
}

bool TagReader::must_be_string() const {
  return is_streaming_ ||
         (kinds_.string && !kinds_.is_shaped && !may_be_literal(trim(held_), kinds_));
}

}  // namespace sapwood
