// /v1/responses, OpenAI's API for agents.
#include "server/responses.h"

#include <ctime>

#include "server/api/block_writer.h"
#include "server/api/chat_job.h"
#include "server/api/settings.h"
#include "server/api/translation.h"
#include "server/random_id.h"

namespace sapwood {
namespace {

using enum Piece::Kind;

Error not_stored(std::string_view id, std::string param) {
  return {.message = sapwood::format("there is no stored response '{:.100}'", id),
          .param = std::move(param),
          .kind = ErrorKind::kNotFound};
}

Content read_content(Fields& item, std::string_view name) {
  if (!item.get(name).is_array()) {
    return item.text(name, Fields::kAnySize).value_or("");
  }
  Content content;
  item.for_each(name, [&](Fields& part) {
    const std::string type =
        part.one_of("type", {"input_text", "output_text", "text", "refusal", "input_image"});
    if (type == "input_image") {
      part.refuse({"file_id"});
      content.add_image(part.required_text("image_url"));
    } else {
      content.add_text(part.required_text(type == "refusal" ? "refusal" : "text"));
    }
  });
  return content;
}

void read_item(Fields& item, Transcript& conversation) {
  const std::string type =
      item.has("type")
          ? item.one_of("type", {"message", "reasoning", "function_call", "function_call_output"})
          : "message";
  if (type == "message") {
    const std::string role = item.one_of("role", {"user", "assistant", "system", "developer"});
    Content content = read_content(item, "content");
    if (role != "user" && !content.images.empty()) {
      item.fail("content", "may have images only in a user's message");
    }
    conversation.add_text(role, std::move(content));
  } else if (type == "reasoning") {
    const std::string text = read_text_parts(item, "content", {"reasoning_text", "text"});
    conversation.add_reasoning(text.empty() ? read_text_parts(item, "summary", {"summary_text"})
                                            : text);
  } else if (type == "function_call") {
    conversation.add_call(item.required_text("call_id"), item.required_text("name"),
                          item.required_text("arguments"));
  } else {
    conversation.add_result(item.required_text("call_id"), read_content(item, "output"));
  }
}

Transcript read_conversation(Call& call) {
  Fields& fields = call.fields;
  Transcript conversation;
  if (const auto id = fields.text("previous_response_id", kMaxNameBytes)) {
    if (const auto previous = call.service.responses.find(*id)) {
      conversation = previous->conversation;
      if (previous->is_running) {
        fields.fail("previous_response_id", "names a response that is still in progress");
      }
    } else {
      fields.fail(not_stored(*id, "previous_response_id"));
    }
  }
  if (fields.get("input").is_array()) {
    fields.for_each("input", [&](Fields& item) { read_item(item, conversation); });
  } else {
    conversation.add_text("user", fields.required_text("input"));
  }
  return conversation;
}

Json read_format(Fields format) {
  if (!format.has("type")) {
    return {};
  }
  const std::string type = format.one_of("type", {"text", "json_object", "json_schema"});
  return type == "json_schema" ? read_schema_format(format) : Json::object({{"type", type}});
}

// Leaves the body as that of a chat completion.
void translate(Call& call, const Transcript& conversation) {
  Fields& fields = call.fields;
  fields.refuse({"conversation", "prompt", "max_tool_calls"});
  if (fields.has("truncation")) {
    fields.one_of("truncation", {"disabled"});
  }
  Json::Array tools;
  fields.for_each("tools", [&](Fields& tool) {
    tool.one_of("type", {"function"});
    tools.push_back(read_flat_tool(tool, "parameters"));
  });
  Json choice = fields.get("tool_choice");
  if (choice.is_object()) {
    Fields named = fields.child("tool_choice");
    named.one_of("type", {"function"});
    choice = named_tool_choice(named.required_text("name"));
  }
  const std::optional<int> limit = read_token_limit(fields, "max_output_tokens");
  const std::string instructions = fields.text("instructions", Fields::kAnySize).value_or("");
  Json effort = fields.child("reasoning").get("effort");
  Json format = read_format(fields.child("text").child("format"));

  call.body.set("messages", conversation.messages(instructions));
  call.body.set("tools", std::move(tools));
  call.body.set("tool_choice", std::move(choice));
  call.body.set("max_completion_tokens", limit ? Json(*limit) : Json());
  call.body.set("reasoning_effort", std::move(effort));
  call.body.set("response_format", std::move(format));
}

// A response that has just begun. It repeats much of its request.
Json empty_response(const Call& call) {
  Json response = Json::object({{"id", random_id("resp_")},
                                {"object", "response"},
                                {"created_at", std::time(nullptr)},
                                {"model", call.service.model_name},
                                {"status", "in_progress"},
                                {"error", nullptr},
                                {"incomplete_details", nullptr},
                                {"output", Json::array()},
                                {"usage", nullptr}});
  const Json::Object repeated = {
      {"background", false},
      {"instructions", nullptr},
      {"max_output_tokens", nullptr},
      {"metadata", Json::object()},
      {"parallel_tool_calls", true},
      {"previous_response_id", nullptr},
      {"reasoning", nullptr},
      {"store", true},
      {"temperature", nullptr},
      {"text", Json::object({{"format", Json::object({{"type", "text"}})}})},
      {"tool_choice", "auto"},
      {"tools", Json::array()},
      {"top_p", nullptr},
      {"truncation", "disabled"}};
  for (const auto& [name, fallback] : repeated) {
    response.set(name, call.body[name].is_null() ? fallback : call.body[name]);
  }
  return response;
}

Json content_part(const ReplyBlock& block) {
  if (block.kind == kReasoning) {
    return Json::object({{"type", "reasoning_text"}, {"text", block.text}});
  }
  return Json::object(
      {{"type", "output_text"}, {"text", block.text}, {"annotations", Json::array()}});
}

Json output_item(const ReplyBlock& block, const std::string& id, bool is_done) {
  const char* status = !is_done ? "in_progress" : block.is_whole ? "completed" : "incomplete";
  Json item = Json::object({{"id", id}, {"status", status}});
  if (block.kind == kCall) {
    item.set("type", "function_call");
    item.set("call_id", block.call_id);
    item.set("name", block.name);
    item.set("arguments", block.text);
    return item;
  }
  item.set("type", block.kind == kText ? "message" : "reasoning");
  item.set(block.kind == kText ? "role" : "summary",
           block.kind == kText ? "assistant" : Json::array());
  item.set("content", is_done ? Json::array({content_part(block)}) : Json::array());
  return item;
}

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(Call& call, ChatRules rules, Json response, Transcript conversation)
      : BlockWriter(call, std::move(rules)),
        store_(call.fields.flag("store").value_or(true) ? &call.service.responses : nullptr),
        response_(std::move(response)),
        conversation_(std::move(conversation)) {}

  void write_failure(std::string& out, std::string_view cause) override {
    response_.set("status", "failed");
    response_.set("error", Json::object({{"code", "server_error"}, {"message", cause}}));
    send(out, "failed", {{"response", response_}});
  }

 private:
  void start(std::string& out, const Choice& /*choice*/) override {
    send(out, "created", {{"response", response_}});
    send(out, "in_progress", {{"response", response_}});
  }

  void open_block(std::string& out) override {
    const ReplyBlock& block = blocks().back();
    item_id_ = random_id(block.kind == kCall ? "fc_" : block.kind == kText ? "msg_" : "rs_");
    send_of_item(out, "output_item.added", "item", output_item(block, item_id_, /*is_done=*/false));
    if (block.kind != kCall) {
      send_of_item(out, "content_part.added", "part", content_part(block));
    }
  }

  void extend_block(std::string& out, std::string_view text) override {
    send_of_item(out, text_event("delta"), "delta", text);
  }

  void close_block(std::string& out) override {
    const ReplyBlock& block = blocks().back();
    send_of_item(out, text_event("done"), block.kind == kCall ? "arguments" : "text", block.text);
    if (block.kind != kCall) {
      send_of_item(out, "content_part.done", "part", content_part(block));
    }
    output_.push_back(output_item(block, item_id_, /*is_done=*/true));
    send_of_item(out, "output_item.done", "item", output_.back());
  }

  Json finish(std::string& out, const Choice& choice, const Finish& /*finish*/) override {
    std::string_view status = "completed";
    if (reader().outcome() == Outcome::kUnfinished) {
      status = "incomplete";
      response_.set("incomplete_details", Json::object({{"reason", "max_output_tokens"}}));
    } else if (reader().outcome() == Outcome::kAborted) {
      status = "failed";
      response_.set("error", Json::object({{"code", "server_error"}, {"message", "aborted"}}));
    }
    response_.set("status", status);
    response_.set("output", std::move(output_));
    response_.set("usage", usage(choice));
    if (store_ != nullptr) {
      store();
    }
    send(out, status, {{"response", response_}});
    return std::move(response_);
  }

  Json usage(const Choice& choice) const {
    const size_t input_tokens = choice.request().prompt.size();
    return Json::object(
        {{"input_tokens", input_tokens},
         {"input_tokens_details",
          Json::object({{"cached_tokens", choice.cached_tokens}, {"cache_write_tokens", 0}})},
         {"output_tokens", choice.completion_tokens},
         {"output_tokens_details",
          Json::object({{"reasoning_tokens", reader().reasoning_tokens()}})},
         {"total_tokens", input_tokens + choice.completion_tokens}});
  }

  void store() {
    // Opens the assistant's message, which even an empty reply has.
    conversation_.add_text("assistant", {});
    for (const ReplyBlock& block : blocks()) {
      if (block.kind == kCall) {
        conversation_.add_call(block.call_id, block.name, block.text);
      } else if (block.kind == kText) {
        conversation_.add_text("assistant", block.text);
      } else {
        conversation_.add_reasoning(block.text);
      }
    }
    store_->put({response_["id"].as_string(), response_.dump(), std::move(conversation_)});
  }

  std::string text_event(std::string_view stage) const {
    const Piece::Kind kind = blocks().back().kind;
    const char* subject = kind == kCall   ? "function_call_arguments"
                          : kind == kText ? "output_text"
                                          : "reasoning_text";
    return sapwood::format("{}.{}", subject, stage);
  }

  // An event about the last block.
  void send_of_item(std::string& out, std::string_view type, const char* key, Json value) {
    Json::Object members = {{"output_index", blocks().size() - 1}};
    if (!type.starts_with("output_item")) {
      members.emplace_back("item_id", item_id_);
    }
    if (!type.starts_with("output_item") && blocks().back().kind != kCall) {
      members.emplace_back("content_index", 0);
    }
    if (type.starts_with("output_text")) {
      members.emplace_back("logprobs", Json::array());
    }
    members.emplace_back(key, std::move(value));
    send(out, type, std::move(members));
  }

  void send(std::string& out, std::string_view type, Json::Object members) {
    members.emplace(members.begin(), "type", sapwood::format("response.{}", type));
    members.emplace_back("sequence_number", events_++);
    write_typed_event(out, std::move(members));
  }

  ResponseStore* store_;  // null if the response is not to be kept
  Json response_;
  Transcript conversation_;
  Json::Array output_;   // the closed blocks
  std::string item_id_;  // of the last block
  int events_ = 0;
};

// Answers at once, with the response as it begins.
Result<HttpResponse> start_in_background(Call& call, Job job, std::unique_ptr<ReplyWriter> writer,
                                         const Json& response, Transcript conversation) {
  if (job.streamed || call.request.is_batch_line || call.fields.flag("store") == false) {
    call.fields.fail("background", "cannot go with stream, with store set to false, or in a batch");
  }
  if (call.fields.failed()) {
    return call.fields.error();
  }
  const std::string& id = response["id"].as_string();
  call.service.responses.put({id, response.dump(), std::move(conversation), /*is_running=*/true});
  const Status started = call.service.background.start(id, std::move(job), std::move(writer));
  if (!started) {
    call.service.responses.erase(id);
    return started.error();
  }
  return json_response(response);
}

}  // namespace

Result<HttpResponse> routes::create_response(Call& call) {
  call.service.background.settle();
  Json response = empty_response(call);
  Transcript conversation = read_conversation(call);
  translate(call, conversation);
  ChatJob chat = read_chat_job(call, "resp_");
  if (!call.fields.has("rid")) {
    chat.job.id = response["id"].as_string();
  }
  if (call.fields.flag("background").value_or(false)) {
    auto writer =
        std::make_unique<ResponseWriter>(call, std::move(chat.rules), response, conversation);
    return start_in_background(call, std::move(chat.job), std::move(writer), response,
                               std::move(conversation));
  }
  return call.start(std::move(chat.job),
                    std::make_unique<ResponseWriter>(call, std::move(chat.rules),
                                                     std::move(response), std::move(conversation)));
}

Result<HttpResponse> routes::stored_response(Call& call) {
  const std::string id(call.path_id);
  call.service.background.settle();
  if (call.request.method == "DELETE") {
    call.service.background.cancel(id);
    if (!call.service.responses.erase(id)) {
      return not_stored(id, "");
    }
    return json_response(Json::object({{"id", id}, {"object", "response"}, {"deleted", true}}));
  }
  if (call.request.parameter("stream") == "true") {
    return Error{.message = "stream is not supported for a stored response", .param = "stream"};
  }
  const auto stored = call.service.responses.find(id);
  if (stored == nullptr) {
    return not_stored(id, "");
  }
  return HttpResponse{.headers = {{"Content-Type", "application/json"}}, .body = stored->document};
}

// A response that has ended stays as it is.
Result<HttpResponse> routes::cancel_response(Call& call) {
  const std::string id(call.path_id);
  call.service.background.settle();
  const bool was_running = call.service.background.cancel(id);
  const auto stored = call.service.responses.find(id);
  if (stored == nullptr) {
    return not_stored(id, "");
  }
  Result<Json> response = Json::parse(stored->document);
  if (!response || (*response)["background"] != Json(true)) {
    return invalid("only a response that was created with background set can be cancelled");
  }
  if (was_running) {
    response->set("status", "cancelled");
    call.service.responses.put({id, response->dump(), stored->conversation});
  }
  return json_response(*response);
}

}  // namespace sapwood
