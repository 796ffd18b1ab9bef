// /v1/messages, Anthropic's API.
#include "engine/requests/validation.h"
#include "server/api/block_writer.h"
#include "server/api/chat_job.h"
#include "server/api/prompts.h"
#include "server/api/settings.h"
#include "server/api/transcript.h"
#include "server/api/translation.h"
#include "server/responses.h"
#include "text/parsers/literal_reader.h"

namespace sapwood {
namespace {

using enum Piece::Kind;

void read_assistant_block(Fields& block, Transcript& conversation, std::string& text) {
  const std::string type =
      block.one_of("type", {"text", "thinking", "redacted_thinking", "tool_use"});
  if (type == "text") {
    text += block.required_text("text");
  } else if (type == "thinking") {
    conversation.add_reasoning(block.required_text("thinking"));
  } else if (type == "tool_use") {
    block.child("input");
    conversation.add_call(block.required_text("id"), block.required_text("name"),
                          block.get("input").dump());
  }
}

void read_content_block(Fields& block, Content& content) {
  if (block.one_of("type", {"text", "image"}) == "text") {
    content.add_text(block.required_text("text"));
    return;
  }
  Fields source = block.child("source");
  content.add_image(source.one_of("type", {"base64", "url"}) == "url"
                        ? source.required_text("url")
                        : "data:;base64," + source.required_text("data"));
}

void read_user_block(Fields& block, Transcript& conversation, Content& content) {
  if (block.one_of("type", {"text", "image", "tool_result"}) != "tool_result") {
    read_content_block(block, content);
    return;
  }
  Content result;
  if (block.get("content").is_array()) {
    block.for_each("content", [&](Fields& part) { read_content_block(part, result); });
  } else {
    result = block.text("content", Fields::kAnySize).value_or("");
  }
  conversation.add_result(block.required_text("tool_use_id"), std::move(result));
}

void read_message(Fields& message, Transcript& conversation) {
  const std::string role = message.one_of("role", {"user", "assistant", "system"});
  if (!message.get("content").is_array()) {
    conversation.add_text(role, message.required_text("content"));
  } else if (role == "assistant") {
    std::string text;
    message.for_each("content",
                     [&](Fields& block) { read_assistant_block(block, conversation, text); });
    conversation.add_text(role, std::move(text));
  } else {
    Content content;
    message.for_each("content",
                     [&](Fields& block) { read_user_block(block, conversation, content); });
    if (role != "user" && !content.images.empty()) {
      message.fail("content", "may have images only in a user's message");
    }
    if (content.has_parts()) {
      conversation.add_text(role, std::move(content));
    }
  }
}

// Claude Code opens with a line for Anthropic's billing. It differs in every request, and so would
// keep the whole prompt out of the prefix cache.
std::string read_system(Fields& fields) {
  std::string system = read_text_parts(fields, "system", {"text"});
  if (system.starts_with("x-anthropic-billing-header:")) {
    system.erase(0, std::min(system.find('\n'), system.size() - 1) + 1);
  }
  return system;
}

void translate_tools(Call& call) {
  Json::Array tools;
  call.fields.for_each("tools", [&](Fields& tool) {
    tool.optional_one_of("type", {"custom"});
    tools.push_back(read_flat_tool(tool, "input_schema"));
  });
  call.body.set("tools", std::move(tools));
  if (!call.fields.has("tool_choice")) {
    return;
  }
  Fields choice = call.fields.child("tool_choice");
  const std::string type = choice.one_of("type", {"auto", "any", "tool", "none"});
  const bool is_single = choice.flag("disable_parallel_tool_use").value_or(false);
  call.body.set("tool_choice", type == "tool" ? named_tool_choice(choice.required_text("name"))
                                              : Json(type == "any" ? "required" : type));
  call.body.set("parallel_tool_calls", !is_single);
}

// Templates know the switch under one of two names.
void translate_thinking(Call& call) {
  if (!call.fields.has("thinking")) {
    return;
  }
  const bool thinks =
      call.fields.child("thinking").one_of("type", {"enabled", "adaptive", "disabled"}) !=
      "disabled";
  call.fields.child("chat_template_kwargs");
  const Json& given = call.body["chat_template_kwargs"];
  Json arguments = given.is_object() ? given : Json::object();
  arguments.set("enable_thinking", thinks);
  arguments.set("thinking", thinks);
  call.body.set("chat_template_kwargs", std::move(arguments));
}

void translate_output(Call& call) {
  Fields config = call.fields.child("output_config");
  Json effort = config.get("effort");
  Json format;
  if (config.has("format") || call.fields.has("output_format")) {
    Fields given =
        config.has("format") ? config.child("format") : call.fields.child("output_format");
    given.one_of("type", {"json_schema"});
    format = read_schema_format(given);
  }
  call.body.set("reasoning_effort", std::move(effort));
  call.body.set("response_format", std::move(format));
}

// Leaves the body as that of a chat completion.
void translate(Call& call) {
  Fields& fields = call.fields;
  fields.refuse({"container", "mcp_servers"});
  Transcript conversation;
  fields.for_each("messages", [&](Fields& message) { read_message(message, conversation); });
  if (!fields.has("messages") || fields.get("messages") == Json::array()) {
    fields.fail("messages", "must hold at least one message");
  }
  call.body.set("messages", conversation.messages(read_system(fields)));
  call.body.set("continue_final_message", conversation.ends_with_prefill());
  call.body.set(
      "stop", Json::array_of(fields.texts("stop_sequences", kMaxStopStrings, kMaxStopStringBytes)));
  translate_tools(call);
  translate_thinking(call);
  translate_output(call);
}

// The input of a call must be an object, even if the call was cut off.
Json input_of(const ReplyBlock& call) {
  Result<Json> input = Json::parse(close_json(call.text));
  return input && input->is_object() ? *std::move(input) : Json::object();
}

Json content_block(const ReplyBlock& block) {
  if (block.kind == kCall) {
    return Json::object({{"type", "tool_use"},
                         {"id", block.call_id},
                         {"name", block.name},
                         {"input", input_of(block)}});
  }
  if (block.kind == kReasoning) {
    return Json::object({{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}});
  }
  return Json::object({{"type", "text"}, {"text", block.text}});
}

std::string_view stop_reason(Outcome outcome, const Finish& finish) {
  switch (outcome) {
    case Outcome::kAnswered:
      return finish.stop_string ? "stop_sequence" : "end_turn";
    case Outcome::kCalled:
      return "tool_use";
    case Outcome::kUnfinished:
      return "max_tokens";
    case Outcome::kAborted:
      return "abort";
  }
  SAPWOOD_UNREACHABLE();
}

// Here the input tokens are only those that were not cached.
Json usage_of(const Choice& choice) {
  return Json::object({{"input_tokens", choice.request().prompt.size() - choice.cached_tokens},
                       {"cache_read_input_tokens", choice.cached_tokens},
                       {"cache_creation_input_tokens", 0},
                       {"output_tokens", choice.completion_tokens}});
}

class MessageWriter final : public BlockWriter {
 public:
  MessageWriter(Call& call, ChatRules rules, const std::string& id)
      : BlockWriter(call, std::move(rules)),
        message_(Json::object({{"id", id},
                               {"type", "message"},
                               {"role", "assistant"},
                               {"model", call.service.model_name},
                               {"content", Json::array()},
                               {"stop_reason", nullptr},
                               {"stop_sequence", nullptr}})) {}

  void write_failure(std::string& out, std::string_view cause) override {
    HttpResponse failure = error_response(500, cause);
    reword_for_anthropic(failure);
    write_typed_event(out, *Json::parse(failure.body));
  }

 private:
  void start(std::string& out, const Choice& choice) override {
    message_.set("usage", usage_of(choice));
    write_typed_event(out, Json::object({{"type", "message_start"}, {"message", message_}}));
  }

  void open_block(std::string& out) override {
    Json event = block_event("content_block_start");
    event.set("content_block", content_block(blocks().back()));
    write_typed_event(out, event);
  }

  void extend_block(std::string& out, std::string_view text) override {
    const Piece::Kind kind = blocks().back().kind;
    const auto [type, key] = kind == kCall   ? std::pair{"input_json_delta", "partial_json"}
                             : kind == kText ? std::pair{"text_delta", "text"}
                                             : std::pair{"thinking_delta", "thinking"};
    Json event = block_event("content_block_delta");
    event.set("delta", Json::object({{"type", type}, {key, text}}));
    write_typed_event(out, event);
  }

  void close_block(std::string& out) override {
    write_typed_event(out, block_event("content_block_stop"));
  }

  Json finish(std::string& out, const Choice& choice, const Finish& finish) override {
    const std::string_view reason = stop_reason(reader().outcome(), finish);
    const Json sequence = reason == "stop_sequence" ? Json(*finish.stop_string) : Json();
    const Json delta = Json::object({{"stop_reason", reason}, {"stop_sequence", sequence}});
    write_typed_event(
        out,
        Json::object({{"type", "message_delta"}, {"delta", delta}, {"usage", usage_of(choice)}}));
    write_typed_event(out, Json::object({{"type", "message_stop"}}));

    Json::Array content;
    for (const ReplyBlock& block : blocks()) {
      content.push_back(content_block(block));
    }
    message_.set("content", std::move(content));
    message_.set("stop_reason", reason);
    message_.set("stop_sequence", sequence);
    message_.set("usage", usage_of(choice));
    return std::move(message_);
  }

  Json block_event(std::string_view type) const {
    return Json::object({{"type", type}, {"index", blocks().size() - 1}});
  }

  Json message_;
};

}  // namespace

Result<HttpResponse> routes::create_message(Call& call) {
  if (!call.fields.has("max_tokens")) {
    call.fields.fail("max_tokens", "is required");
  }
  translate(call);
  ChatJob chat = read_chat_job(call, "msg_");
  auto writer = std::make_unique<MessageWriter>(call, std::move(chat.rules), chat.job.id);
  return call.start(std::move(chat.job), std::move(writer));
}

Result<HttpResponse> routes::count_message_tokens(Call& call) {
  translate(call);
  const size_t tokens = encode_chat(call).size();
  if (call.fields.failed()) {
    return call.fields.error();
  }
  return json_response(Json::object({{"input_tokens", tokens}}));
}

}  // namespace sapwood
