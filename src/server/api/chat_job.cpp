#include "server/api/chat_job.h"

#include <algorithm>

#include "server/api/chat_constraint.h"
#include "server/api/openai.h"
#include "server/api/prompts.h"
#include "server/api/settings.h"
#include "text/template/conversation.h"

namespace sapwood {
namespace {

constexpr size_t kMaxTools = 1024;
constexpr size_t kMaxToolNameBytes = 256;
constexpr size_t kPromptEndTokens = 24;  // hold any marker, even at a token for each byte

void refuse_unsupported(Fields& fields) {
  fields.refuse({"functions", "function_call", "audio", "web_search_options", "return_meta_info"});
  if (fields.has("modalities") && fields.get("modalities") != Json::array({"text"})) {
    fields.fail("modalities", R"(is not supported, other than as ["text"])");
  }
}

Generation read_chat_settings(Call& call) {
  Fields& fields = call.fields;
  Generation settings;
  Request& request = settings.request;
  if (call.service.options.sampling_defaults == SamplingDefaults::kModel) {
    request.sampling = call.model().default_sampling;
  }
  const int older_limit = read_token_limit(fields, "max_tokens").value_or(kUnlimitedTokens);
  request.max_new_tokens = read_token_limit(fields, "max_completion_tokens").value_or(older_limit);
  request.logprobs.output = fields.flag("logprobs").value_or(false);
  request.logprobs.top_count =
      fields.integer("top_logprobs", 0, LogprobsWanted::kMaxTop).value_or(0);
  if (request.logprobs.top_count > 0 && !request.logprobs.output) {
    fields.fail("top_logprobs", "needs logprobs to be true");
  }
  settings.continues_prompt = fields.flag("continue_final_message").value_or(false);
  return settings;
}

std::vector<Tool> read_tools(Fields& fields) {
  std::vector<Tool> tools;
  fields.for_each("tools", [&](Fields& tool) {
    Fields function = tool.child("function");
    const std::string name = function.required_text("name", kMaxToolNameBytes);
    if (name.empty() || name.find_first_of(kNameEnds) != std::string::npos) {
      function.fail("name", "must be one word, with no quotes, brackets, commas or equals signs");
    } else if (std::ranges::count(tools, name, &Tool::name) > 0) {
      function.fail("name", sapwood::format("is '{}', like that of an earlier tool", name));
    } else if (tools.size() == kMaxTools) {
      fields.fail("tools", format("may list at most {} tools", kMaxTools));
    }
    tools.push_back({name, function.get("parameters"), function.flag("strict").value_or(false)});
  });
  return tools;
}

// The template has checked the same, unless the request brings its own `input_ids`.
CallDemand read_demand(Fields& fields, std::vector<Tool>& tools) {
  const Json& choice = fields.get("tool_choice");
  CallDemand demand{.is_required = choice.is_object() || choice == Json("required"),
                    .is_parallel = fields.flag("parallel_tool_calls").value_or(true)};
  if (choice.is_object()) {
    std::erase_if(tools, [&](const Tool& tool) { return choice["function"]["name"] != tool.name; });
    demand.is_parallel = false;
  }
  if (demand.is_required && tools.empty()) {
    fields.fail("tool_choice", "asks for a tool that is not among the tools");
  }
  for (Tool& tool : tools) {
    tool.is_strict |= demand.is_required;
  }
  return demand;
}

// What the request says about thinking, if anything.
std::optional<bool> read_thinking(const Json& body) {
  for (const char* name : {"enable_thinking", "thinking"}) {
    if (const Json& value = body["chat_template_kwargs"][name]; value.is_bool()) {
      return value.as_bool();
    }
  }
  return body["reasoning_effort"] == Json("none") ? std::optional(false) : std::nullopt;
}

// Whether the final message, which the reply continues, breaks off inside its reasoning.
bool continues_reasoning(const Json& body, const ReasoningFormat& format) {
  const Json& messages = body["messages"];
  const std::string text = messages.is_array() && !messages.as_array().empty()
                               ? messages.as_array().back()["content"].dump()
                               : "";
  const size_t open = text.rfind(format.open);
  return open != std::string::npos && text.find(format.close, open) == std::string::npos;
}

// The prompt decides where it can: it is what the model goes by.
ReasoningStart find_start(const Call& call, const Generation& generation,
                          const ReasoningFormat& format) {
  const std::span<const TokenId> prompt = generation.request.prompt;
  const std::string end = call.tokenizer()->decode(
      prompt.last(std::min(prompt.size(), kPromptEndTokens)), /*skip_special_tokens=*/false);
  if (trim(end).ends_with(format.open)) {
    return ReasoningStart::kOpened;
  }
  if (generation.continues_prompt) {
    return continues_reasoning(call.body, format) ? ReasoningStart::kMidway
                                                  : ReasoningStart::kClosed;
  }
  if (trim(end).ends_with(format.close)) {
    return ReasoningStart::kClosed;
  }
  return format.starts_open && read_thinking(call.body).value_or(true) ? ReasoningStart::kOpened
                                                                       : ReasoningStart::kUndecided;
}

int count_earlier_calls(const Json& messages) {
  int calls = 0;
  for (size_t index = 0; messages.is_array() && index < messages.as_array().size(); ++index) {
    const Json& list = messages.as_array()[index]["tool_calls"];
    calls += list.is_array() ? static_cast<int>(list.as_array().size()) : 0;
  }
  return calls;
}

// Also sets what the engine must do for these rules to work.
ChatRules read_rules(Call& call, Generation& generation) {
  const ChatFormat& format = call.service.chat_format;
  ChatRules rules{.reply = {.format = {.reasoning = format.replies.reasoning}},
                  .earlier_calls = count_earlier_calls(call.body["messages"]),
                  .streams_reasoning = call.fields.flag("stream_reasoning").value_or(true)};
  ReplyRules& reply = rules.reply;
  reply.tools = offers_tools(call.body) ? read_tools(call.fields) : std::vector<Tool>();
  CallDemand demand = read_demand(call.fields, reply.tools);
  if (call.fields.failed() || (demand.is_required && !require_tokenizer(call, "tool_choice"))) {
    return rules;
  }
  if (!reply.tools.empty()) {
    // A grammar can hold any model to some format.
    const bool needs_format = format.replies.tools == nullptr && demand.is_required;
    reply.format.tools = needs_format ? find_tool_format("hermes") : format.replies.tools;
    reply.max_calls = demand.is_parallel ? reply.max_calls : 1;
    generation.marker_tokens = format.tool_tokens;
  }
  if (reply.format.reasoning != nullptr) {
    reply.start = find_start(call, generation, *reply.format.reasoning);
    generation.marker_tokens.insert(generation.marker_tokens.end(), format.reasoning_tokens.begin(),
                                    format.reasoning_tokens.end());
  }
  const Thinking thinking{.asked = read_thinking(call.body), .is_habit = format.reasons_unasked};
  if (Result<Constraint> constraint =
          constrain_reply(reply, demand, thinking, generation.constraint)) {
    generation.constraint = *std::move(constraint);
  } else {
    call.fields.fail(constraint.error());
  }
  if (!call.fields.flag("separate_reasoning").value_or(true)) {
    reply.format.reasoning = nullptr;
  }
  return rules;
}

}  // namespace

ChatJob read_chat_job(Call& call, std::string_view id_prefix) {
  refuse_unsupported(call.fields);
  Generation settings = read_chat_settings(call);
  std::vector<Prompt> prompts;
  prompts.push_back(read_chat_prompt(call));
  ChatJob chat{.job = read_openai_job(call, id_prefix, std::move(settings), std::move(prompts))};
  if (!call.fields.failed()) {
    chat.rules = read_rules(call, chat.job.prompts.front().generation);
  }
  return chat;
}

}  // namespace sapwood
