#include "text/parsers/call_parser.h"

#include <algorithm>

#include "text/parsers/literal_reader.h"
#include "text/parsers/tag_reader.h"

namespace sapwood {
namespace {

using enum Piece::Kind;

const Json kNoSchema;

Match match_head(const CallForm& form, std::string_view lead, std::string_view input) {
  Match head = Match(input).then(lead).then(form.head);
  if (form.body != CallBody::kKeywords) {
    head.before(form.body == CallBody::kTags ? '<' : '{');
  }
  return head;
}

// Null unless they are an object, which some models write inside a string.
Json arguments_in(const Json& call) {
  const Json& given = call.find("arguments") != nullptr ? call["arguments"] : call["parameters"];
  if (given.is_null() || given == Json("")) {
    return Json::object();
  }
  const Result<Json> parsed = given.is_string() ? Json::parse(given.as_string()) : given;
  return parsed && parsed->is_object() ? *parsed : Json();
}

// A closing marker may be missing, and one that is cut off is no text. False until that is known.
bool skip_closing(std::string_view pattern, Ending ending, std::string_view& input) {
  const Match marker = Match(input).then(pattern);
  if (marker.is_partial() && ending == Ending::kNotYet) {
    return false;
  }
  input.remove_prefix(marker.is_partial() ? input.size() : marker.found() ? marker.size() : 0);
  return true;
}

}  // namespace

CallParser::CallParser(const ToolFormat& format, std::span<const Tool> tools, int max_calls)
    : format_(format), tools_(tools), max_calls_(max_calls) {
  for (const CallForm& form : format.forms) {
    first_bytes_ += trim_start(form.open.empty() ? form.head : form.open).front();
  }
}

void CallParser::push(std::string_view text, Ending ending, Pieces& out) {
  buffer_ += text;
  input_ = buffer_;
  ending_ = ending;
  while (advance(out)) {
  }
  buffer_.erase(0, buffer_.size() - input_.size());
  if (ending != Ending::kNotYet && calls_ == 0) {
    text_.flush(kText, out);
  }
}

void CallParser::interrupt(Pieces& out) {
  if (state_ == State::kArguments) {
    push({}, Ending::kStopped, out);
  }
}

bool CallParser::advance(Pieces& out) {
  switch (state_) {
    case State::kText:
      return read_text(out);
    case State::kArguments:
      return read_arguments(out);
    case State::kObject:
      return read_object(out);
    case State::kTail:
      return read_tail();
    case State::kNextCall:
      return read_next_call(out);
  }
  SAPWOOD_UNREACHABLE();
}

bool CallParser::read_text(Pieces& out) {
  const std::string_view plain = input_.substr(0, input_.find_first_of(first_bytes_));
  text_.put(plain, kText, out);
  input_.remove_prefix(plain.size());
  if (input_.empty()) {
    return false;
  }
  const Search search = find_head(/*follows_call=*/false, out);
  if (search == Search::kNone) {
    text_.put(input_.substr(0, 1), kText, out);
    input_.remove_prefix(1);
  }
  return search != Search::kUndecided;
}

bool CallParser::read_arguments(Pieces& out) {
  std::string json;
  const ArgumentReader::Status status = reader_->read(input_, ending_, json);
  const bool is_whole = status == ArgumentReader::Status::kWhole;
  add_arguments(json, is_whole, out);
  if (status == ArgumentReader::Status::kReading) {
    return false;
  }
  state_ = is_whole ? State::kTail : State::kText;
  return true;
}

bool CallParser::read_object(Pieces& out) {
  const std::string_view offered = input_;
  const ArgumentReader::Status status = reader_->read(input_, ending_, object_json_);
  object_text_ += offered.substr(0, offered.size() - input_.size());
  if (status == ArgumentReader::Status::kReading) {
    return false;
  }
  const Result<Json> call =
      status == ArgumentReader::Status::kWhole ? Json::parse(object_json_) : Json();
  const Json arguments = call ? arguments_in(*call) : Json();
  if (arguments.is_object() && (*call)["name"].is_string()) {
    begin_call((*call)["name"].as_string(), out);
    add_arguments(arguments.dump(), /*ends_call=*/true, out);
    state_ = State::kTail;
  } else {
    text_.put(object_text_, kText, out);
    state_ = State::kText;
  }
  return true;
}

bool CallParser::read_tail() {
  if (!skip_closing(form_->tail, ending_, input_)) {
    return false;
  }
  state_ = State::kNextCall;
  return true;
}

bool CallParser::read_next_call(Pieces& out) {
  if (const Search search = find_head(/*follows_call=*/true, out); search != Search::kNone) {
    return search == Search::kFound;
  }
  if (!skip_closing(form_->close, ending_, input_)) {
    return false;
  }
  state_ = State::kText;
  return true;
}

CallParser::Search CallParser::find_head(bool follows_call, Pieces& out) {
  for (const CallForm& form : format_.forms) {
    if (follows_call && form.open != form_->open) {
      continue;
    }
    const Match head = match_head(form, follows_call ? form.separator : form.open, input_);
    const auto is_named = [&](const Tool& tool) {
      return head.found() ? tool.name == head.name() : tool.name.starts_with(head.name());
    };
    if (form.trigger.empty() && std::ranges::none_of(tools_, is_named)) {
      continue;
    }
    if (head.found()) {
      open_body(form, head, out);
      return Search::kFound;
    }
    if (head.is_partial() && ending_ == Ending::kNotYet) {
      return Search::kUndecided;
    }
  }
  return Search::kNone;
}

void CallParser::open_body(const CallForm& form, const Match& head, Pieces& out) {
  form_ = &form;
  if (form.body == CallBody::kTags) {
    const auto tool = std::ranges::find(tools_, head.name(), &Tool::name);
    reader_ = std::make_unique<TagReader>(format_.tags,
                                          tool != tools_.end() ? tool->parameters : kNoSchema);
  } else {
    reader_ = std::make_unique<LiteralReader>(
        form.body == CallBody::kKeywords ? LiteralReader::of_keywords() : LiteralReader());
  }
  if (form.body == CallBody::kObject) {
    object_text_ = input_.substr(0, head.size());
    object_json_.clear();
    state_ = State::kObject;
  } else {
    begin_call(head.name(), out);
    state_ = State::kArguments;
  }
  input_.remove_prefix(head.size());
}

void CallParser::begin_call(std::string_view name, Pieces& out) {
  text_.drop_held();
  if (!text_.has_passed_text()) {
    text_.drop_until_text();
  }
  if (++calls_ <= max_calls_) {
    out.push_back({kCall, std::string(name)});
  }
}

void CallParser::add_arguments(std::string_view json, bool ends_call, Pieces& out) const {
  if (calls_ > max_calls_) {
    return;
  }
  append_piece(out, kArguments, json);
  if (ends_call) {
    out.push_back({kCallEnd, {}});
  }
}

}  // namespace sapwood
