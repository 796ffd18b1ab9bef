#include "server/api/transcript.h"

namespace sapwood {

void Content::add_text(std::string_view more) {
  text.append(std::exchange(ends_with_text, true) ? "\n" : "").append(more);
}

void Content::add_image(std::string url) {
  images.push_back({text.size(), std::move(url)});
  ends_with_text = false;
}

Json Content::as_json() const {
  if (images.empty()) {
    return text;
  }
  Json::Array parts;
  size_t done = 0;
  const auto add_text_up_to = [&](size_t end) {
    if (end > done) {
      parts.push_back(Json::object({{"type", "text"}, {"text", text.substr(done, end - done)}}));
    }
    done = end;
  };
  for (const auto& [offset, url] : images) {
    add_text_up_to(offset);
    parts.push_back(Json::object({{"type", "image_url"}, {"image_url", url}}));
  }
  add_text_up_to(text.size());
  return parts;
}

void Transcript::add_text(std::string_view role, Content content) {
  if (role == "assistant") {
    assistant_message(/*may_follow_text=*/false).content.text += content.text;
  } else {
    messages_.push_back({.role = std::string(role), .content = std::move(content)});
  }
}

void Transcript::add_reasoning(std::string_view text) {
  assistant_message(/*may_follow_text=*/false).reasoning += text;
}

void Transcript::add_call(std::string id, std::string name, std::string arguments) {
  assistant_message(/*may_follow_text=*/true)
      .calls.push_back({std::move(id), std::move(name), std::move(arguments)});
}

void Transcript::add_result(std::string call_id, Content content) {
  messages_.push_back(
      {.role = "tool", .content = std::move(content), .call_id = std::move(call_id)});
}

Json Transcript::messages(std::string_view instructions) const {
  Message opening{.role = instructions.empty() ? "" : "system",
                  .content = std::string(instructions)};
  auto message = messages_.begin();
  for (; message != messages_.end() && (message->role == "system" || message->role == "developer");
       ++message) {
    opening.content.text += (opening.role.empty() ? "" : "\n\n") + message->content.text;
    opening.role = opening.role.empty() ? message->role : opening.role;
  }
  Json::Array list;
  if (!opening.role.empty()) {
    list.push_back(as_json(opening));
  }
  for (; message != messages_.end(); ++message) {
    list.push_back(as_json(*message));
  }
  return list;
}

bool Transcript::ends_with_prefill() const {
  return !messages_.empty() && messages_.back().role == "assistant" &&
         messages_.back().calls.empty();
}

size_t Transcript::bytes() const {
  size_t bytes = 0;
  for (const Message& message : messages_) {
    bytes += sizeof message + message.content.text.size() + message.reasoning.size() +
             message.call_id.size();
    for (const Content::Image& image : message.content.images) {
      bytes += sizeof image + image.url.size();
    }
    for (const ToolCall& call : message.calls) {
      bytes += sizeof call + call.id.size() + call.name.size() + call.arguments.size();
    }
  }
  return bytes;
}

// Nothing may come between calls and their results, so a message with calls takes all that follows.
Transcript::Message& Transcript::assistant_message(bool may_follow_text) {
  const bool goes_on =
      !messages_.empty() && messages_.back().role == "assistant" &&
      (may_follow_text || messages_.back().content.text.empty() || !messages_.back().calls.empty());
  return goes_on ? messages_.back() : messages_.emplace_back(Message{.role = "assistant"});
}

Json Transcript::as_json(const Message& message) {
  Json json = Json::object({{"role", message.role}});
  json.set("content", message.content.as_json());
  if (!message.reasoning.empty()) {
    json.set("reasoning_content", message.reasoning);
  }
  if (message.role == "tool") {
    json.set("tool_call_id", message.call_id);
  }
  Json::Array calls;
  for (const ToolCall& call : message.calls) {
    const Json function = Json::object({{"name", call.name}, {"arguments", call.arguments}});
    calls.push_back(Json::object({{"id", call.id}, {"type", "function"}, {"function", function}}));
  }
  if (!calls.empty()) {
    json.set("tool_calls", std::move(calls));
  }
  return json;
}

}  // namespace sapwood
