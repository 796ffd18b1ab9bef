#include "server/api/transcript.h"

namespace sapwood {

void Transcript::add_text(std::string_view role, std::string text) {
  if (role == "assistant") {
    assistant_message(/*may_follow_text=*/false).content += text;
  } else {
    messages_.push_back({.role = std::string(role), .content = std::move(text)});
  }
}

void Transcript::add_reasoning(std::string_view text) {
  assistant_message(/*may_follow_text=*/false).reasoning += text;
}

void Transcript::add_call(std::string id, std::string name, std::string arguments) {
  assistant_message(/*may_follow_text=*/true)
      .calls.push_back({std::move(id), std::move(name), std::move(arguments)});
}

void Transcript::add_result(std::string call_id, std::string text) {
  messages_.push_back({.role = "tool", .content = std::move(text), .call_id = std::move(call_id)});
}

Json Transcript::messages(std::string_view instructions) const {
  Message opening{.role = instructions.empty() ? "" : "system",
                  .content = std::string(instructions)};
  auto message = messages_.begin();
  for (; message != messages_.end() && (message->role == "system" || message->role == "developer");
       ++message) {
    opening.content += (opening.role.empty() ? "" : "\n\n") + message->content;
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
    bytes +=
        sizeof message + message.content.size() + message.reasoning.size() + message.call_id.size();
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
      (may_follow_text || messages_.back().content.empty() || !messages_.back().calls.empty());
  return goes_on ? messages_.back() : messages_.emplace_back(Message{.role = "assistant"});
}

Json Transcript::as_json(const Message& message) {
  Json json = Json::object({{"role", message.role}});
  json.set("content", message.content);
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
