// /v1/responses, OpenAI's API for agents.
#include "server/responses.h"

#include "server/api/chat_job.h"
#include "server/api/response_writer.h"
#include "server/api/settings.h"
#include "server/api/translation.h"

namespace sapwood {
namespace {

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
  const std::string type = item.optional_one_of("type", {"message", "reasoning", "function_call",
                                                         "function_call_output"})
                               .value_or("message");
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
  fields.optional_one_of("truncation", {"disabled"});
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
    auto writer = make_response_writer(call, std::move(chat.rules), response, conversation);
    return start_in_background(call, std::move(chat.job), std::move(writer), response,
                               std::move(conversation));
  }
  return call.start(std::move(chat.job),
                    make_response_writer(call, std::move(chat.rules), std::move(response),
                                         std::move(conversation)));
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
