#include "text/template/conversation.h"

#include <algorithm>

#include "base/strings.h"

namespace sapwood {
namespace {

using Names = std::initializer_list<std::string_view>;

// Thrown inside this file only, so that each check can be one line.
struct Refusal {
  Error error;
};

// A place in the request, and what it holds: null if it is absent.
struct Field {
  Field operator[](std::string_view key) const {
    return {value[key], path.empty() ? std::string(key) : format("{}.{}", path, key)};
  }
  Field operator[](size_t index) const {
    return {value.as_array()[index], format("{}[{}]", path, index)};
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw Refusal{
        {.message = format("{} {}", path.empty() ? "the request" : path, problem), .param = path}};
  }

  void require(bool satisfied, std::string_view wanted) const {
    if (!satisfied) {
      refuse(value.is_null() ? format("is required, and must be {}", wanted)
                             : format("must be {}, not {}", wanted, value.kind()));
    }
  }

  void allow(bool satisfied, std::string_view wanted) const {
    require(satisfied || value.is_null(), wanted);
  }

  const std::string& text() const {
    require(value.is_string(), "a string");
    return value.as_string();
  }

  const std::string& one_of(Names choices) const {
    if (std::ranges::count(choices, text()) == 0) {
      const std::vector<std::string> names(choices.begin(), choices.end());
      refuse(format("must be one of {}, not '{:.64}'", join(names, ", "), text()));
    }
    return text();
  }

  bool flag(bool fallback) const {
    allow(value.is_bool(), "a boolean");
    return value.is_bool() ? value.as_bool() : fallback;
  }

  // Of an optional list.
  size_t size() const {
    allow(value.is_array(), "a list");
    return value.is_array() ? value.as_array().size() : 0;
  }

  Json without_nulls() const {
    require(value.is_object(), "an object");
    Json::Object members = value.as_object();
    std::erase_if(members, [](const Json::Member& member) { return member.second.is_null(); });
    return members;
  }

  const Json& value;
  std::string path;
};

// Null for an empty or absent list.
Json read_list(const Field& list, const auto& read_item) {
  Json::Array items;
  items.reserve(list.size());
  for (size_t index = 0; index < list.size(); ++index) {
    items.push_back(read_item(list[index]));
  }
  return items.empty() ? Json() : Json(std::move(items));
}

// A tool or a call of one: {"type": "function", "function": {"name": ...}}.
Json read_function_holder(const Field& field) {
  Json holder = field.without_nulls();
  if (!field["type"].value.is_null()) {
    field["type"].one_of({"function"});
  }
  holder.set("function", field["function"].without_nulls());
  field["function"]["name"].text();
  return holder;
}

Json read_tool(const Field& field) {
  Json tool = read_function_holder(field);
  const Field description = field["function"]["description"];
  const Field parameters = field["function"]["parameters"];
  description.allow(description.value.is_string(), "a string");
  parameters.allow(parameters.value.is_object(), "an object");
  return tool;
}

// Text that is no JSON object stays text: it may be a call that the token limit cut off.
Json read_arguments(const Field& field) {
  const Json& sent = field.value;
  field.allow(sent.is_string() || sent.is_object(), "a string or an object");
  if (!sent.is_string()) {
    return sent.is_null() ? Json::object() : sent;
  }
  Result<Json> parsed = Json::parse(sent.as_string());
  if (parsed && parsed->is_object()) {
    return *std::move(parsed);
  }
  const bool is_blank = sent.as_string().find_first_not_of(" \t\r\n") == std::string::npos;
  return is_blank || (parsed && parsed->is_null()) ? Json::object() : sent;
}

Json read_tool_call(const Field& field) {
  Json call = read_function_holder(field);
  field["id"].allow(field["id"].value.is_string(), "a string");
  Json function = call["function"];
  function.set("arguments", read_arguments(field["function"]["arguments"]));
  call.set("function", std::move(function));
  return call;
}

Json read_part(const Field& field) {
  Json part = field.without_nulls();
  const std::string& type = field["type"].text();
  if (type == "refusal") {
    return Json::object({{"type", "text"}, {"text", field["refusal"].text()}});
  }
  if (type == "image") {  // only marks the place; the server has taken the image out
    return Json::object({{"type", "image"}});
  }
  if (type != "text") {
    field.refuse(format("is of type '{:.64}', which is not supported", type));
  }
  field["text"].text();
  return part;
}

Json read_parts(const Field& content, bool keeps_parts) {
  Json parts = read_list(content, read_part);
  if (parts.is_null()) {
    return "";
  }
  if (keeps_parts) {
    return parts;
  }
  std::vector<std::string> texts;
  for (const Json& part : parts.as_array()) {
    if (part["text"].is_null()) {
      content.refuse("has an image, but the chat template takes only text in this role");
    }
    texts.push_back(part["text"].as_string());
  }
  return join(texts, "\n");
}

std::string_view read_role(const Field& field, const Dialect& dialect) {
  if (field.text() == "developer") {
    return dialect.has_developer_role() ? "developer" : "system";
  }
  const Names standard{"system", "developer", "user", "assistant", "tool", "function"};
  const bool is_own = std::ranges::count(standard, field.text()) == 0 &&  //
                      dialect.names_role(field.text());
  return is_own ? field.text() : field.one_of(standard);
}

// Templates read the reasoning under one of two names, so transformers supplies both.
void alias_reasoning(Json& message) {
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (Json reasoning = message[name]; !reasoning.is_null()) {
      Json thinking = message["thinking"].is_null() ? reasoning : message["thinking"];
      message.erase("thinking");
      message.as_object().emplace(message.as_object().begin(), "thinking", std::move(thinking));
      message.set("reasoning_content", std::move(reasoning));
      return;
    }
  }
}

Json read_message(const Field& field, const Dialect& dialect) {
  Json message = field.without_nulls();
  const std::string_view role = read_role(field["role"], dialect);
  message.set("role", role);
  const Field content = field["content"];
  const bool needs_content = role == "system" || role == "developer" || role == "user";
  if (content.value.is_array()) {
    message.set("content", read_parts(content, dialect.reads_parts(role)));
  } else if (needs_content || !content.value.is_null()) {
    content.require(content.value.is_string(), "a string or a list of parts");
  }
  for (const char* name : {"name", "tool_call_id", "reasoning_content"}) {
    field[name].allow(field.value[name].is_string(), "a string");
  }
  if (Json calls = read_list(field["tool_calls"], read_tool_call); calls.is_null()) {
    message.erase("tool_calls");
  } else {
    message.set("tool_calls", std::move(calls));
  }
  alias_reasoning(message);
  return message;
}

void check_tool_choice(const Field& choice, const Json& tools) {
  choice.allow(choice.value.is_string() || choice.value.is_object(), "a string or an object");
  if (choice.value.is_object()) {
    const Field name = choice["function"]["name"];
    const Json wanted = name.text();
    const auto is_named = [&](const Json& tool) { return tool["function"]["name"] == wanted; };
    if (tools.is_null() || std::ranges::none_of(tools.as_array(), is_named)) {
      name.refuse(format("is '{:.64}', which is not among the tools", name.text()));
    }
  } else if (choice.value.is_string() &&
             choice.one_of({"none", "auto", "required"}) == "required" && tools.is_null()) {
    choice.refuse("is 'required', but there are no tools");
  }
}

void add_reasoning_effort(const Field& effort, Json& variables) {
  if (effort.value.is_null()) {
    return;
  }
  variables.set("reasoning_effort", effort.value);
  if (effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"}) ==
      "none") {
    variables.set("enable_thinking", false);
    variables.set("thinking", false);
  }
}

void add_own_variables(const Field& own, Json& variables) {
  own.allow(own.value.is_object(), "an object");
  if (own.value.is_null()) {
    return;
  }
  for (const char* name : {"messages", "chat_template"}) {
    if (own.value.find(name) != nullptr) {
      own[name].refuse("cannot be set");
    }
  }
  Json::Object& members = variables.as_object();
  std::erase_if(members, [&](const Json::Member& member) { return own.value.find(member.first); });
  members.insert(members.end(), own.value.as_object().begin(), own.value.as_object().end());
}

Conversation read_request(const Field& request, const Dialect& dialect) {
  request.require(request.value.is_object(), "an object");
  const Field messages = request["messages"];
  messages.require(messages.value.is_array(), "a list");
  if (messages.size() == 0) {
    messages.refuse("must hold at least one message");
  }
  Json variables = Json::object();
  variables.set("messages",
                read_list(messages, [&](const Field& one) { return read_message(one, dialect); }));
  Json tools = read_list(request["tools"], read_tool);
  check_tool_choice(request["tool_choice"], tools);
  variables.set("tools", offers_tools(request.value) ? std::move(tools) : Json());
  variables.set("documents", read_list(request["documents"], [](const Field& document) {
                  return document.without_nulls();
                }));
  const bool continues = request["continue_final_message"].flag(false);
  variables.set("add_generation_prompt", request["add_generation_prompt"].flag(!continues));
  add_reasoning_effort(request["reasoning_effort"], variables);
  add_own_variables(request["chat_template_kwargs"], variables);
  if (continues && variables["add_generation_prompt"] == Json(true)) {
    request["continue_final_message"].refuse("and add_generation_prompt cannot both be true");
  }
  return {std::move(variables), continues};
}

}  // namespace

bool offers_tools(const Json& request) {
  const Json& tools = request["tools"];
  return tools.is_array() && !tools.as_array().empty() && request["tool_choice"] != Json("none");
}

Result<Conversation> read_conversation(const Json& request, const Dialect& dialect) {
  try {
    return read_request({request, ""}, dialect);
  } catch (const Refusal& refusal) {
    return refusal.error;
  }
}

}  // namespace sapwood
