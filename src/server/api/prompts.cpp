#include "server/api/prompts.h"

#include "server/api/images.h"
#include "text/parsers/pattern.h"

namespace sapwood {
namespace {

// The engine refuses a prompt that is left too long.
Prompt make_prompt(Call& call, std::string_view name, std::vector<TokenId> tokens,
                   std::optional<std::string> text) {
  if (tokens.empty()) {
    call.fields.fail(name, "must not be empty");
  }
  const int max_tokens = call.model().max_prompt_tokens;
  if (call.service.options.allow_auto_truncate && std::ssize(tokens) > max_tokens) {
    tokens.resize(max_tokens);
    text.reset();
  }
  return {.generation = {.request = {.prompt = std::move(tokens)}}, .text = std::move(text)};
}

Prompt read_prompt(Call& call, std::string_view name, const Json& value) {
  if (value.is_array()) {
    return make_prompt(call, name, call.fields.tokens(name, value, call.model().vocabulary), {});
  }
  if (!value.is_string()) {
    call.fields.fail(name, sapwood::format("must be a text or token ids, not {}", value.kind()));
    return {};
  }
  if (!require_tokenizer(call, name)) {
    return {};
  }
  const std::string& text = value.as_string();
  return make_prompt(call, name, call.tokenizer()->encode(text, /*add_special_tokens=*/true), text);
}

void add_default_template_arguments(Json& body, const Json& defaults) {
  const Json& given = body["chat_template_kwargs"];
  if (!defaults.is_object() || defaults.as_object().empty() ||
      !(given.is_null() || given.is_object())) {
    return;
  }
  Json merged = given.is_null() ? Json::object() : given;
  for (const auto& [name, value] : defaults.as_object()) {
    if (merged.find(name) == nullptr) {
      merged.set(name, value);
    }
  }
  body.set("chat_template_kwargs", std::move(merged));
}

// For a model that may think, remark and call in one turn, but whose template takes only one text.
void merge_remarks_into_reasoning(Json& body) {
  if (!body["messages"].is_array()) {
    return;
  }
  Json messages = body["messages"];
  for (Json& message : messages.as_array()) {
    const Json& reasoning = message["reasoning_content"];
    const Json& remark = message["content"];
    const Json& calls = message["tool_calls"];
    if (calls.is_array() && calls != Json::array() && reasoning.is_string() && remark.is_string()) {
      const std::string both =
          sapwood::format("{}\n\n{}", reasoning.as_string(), remark.as_string());
      message.set("reasoning_content", trim(both));
      message.erase("content");
    }
  }
  body.set("messages", std::move(messages));
}

std::vector<TokenId> render_chat(Call& call) {
  if (call.fields.failed() || !require_tokenizer(call, "messages")) {
    return {};
  }
  const ChatTemplate* chat_template = call.service.engine.chat_template();
  if (chat_template == nullptr) {
    call.fields.fail("messages",
                     "need a chat template, and this model has none: restart the "
                     "server with --chat-template, or use /v1/completions");
    return {};
  }
  add_default_template_arguments(call.body, call.service.options.default_chat_template_kwargs);
  if (const ToolFormat* tools = call.service.chat_format.replies.tools;
      tools != nullptr && tools->has_one_text_with_calls) {
    merge_remarks_into_reasoning(call.body);
  }
  const Result<std::string> text = chat_template->render(call.body);
  if (!text) {
    call.fields.fail(text.error());
    return {};
  }
  // The template writes the BOS token itself.
  return call.tokenizer()->encode(*text, /*add_special_tokens=*/false);
}

}  // namespace

bool is_batch(const Json& value) {
  return value.is_array() && !value.as_array().empty() && !value.as_array().front().is_number();
}

bool require_tokenizer(Call& call, std::string_view name) {
  if (call.tokenizer() == nullptr) {
    call.fields.fail(name, "needs a tokenizer, and the server runs with --skip-tokenizer-init");
  }
  return call.tokenizer() != nullptr;
}

std::vector<Prompt> read_prompts(Call& call, std::string_view name) {
  const Json& value = call.fields.get(name);
  const std::span<const Json> items = inputs_of(value, is_batch(value));
  if (value.is_null()) {
    call.fields.fail(name, "is required");
  } else if (items.size() > kMaxChoices) {
    call.fields.fail(name, format("may list at most {} prompts", kMaxChoices));
  }
  std::vector<Prompt> prompts;
  for (size_t index = 0; index < items.size() && !call.fields.failed(); ++index) {
    prompts.push_back(read_prompt(call, name, items[index]));
  }
  return prompts;
}

std::vector<TokenId> encode_chat(Call& call) {
  ImageSources images = take_chat_images(call);
  Prompt prompt{.generation = {.request = {.prompt = render_chat(call)}}};
  add_images(call, {std::move(images)}, {&prompt, 1});
  return std::move(prompt.generation.request.prompt);
}

Prompt read_chat_prompt(Call& call) {
  ImageSources images = take_chat_images(call);
  const bool has_ids = call.fields.has("input_ids");
  const std::string_view name = has_ids ? "input_ids" : "messages";
  std::vector<TokenId> tokens =
      has_ids ? call.fields.tokens(name, call.fields.get(name), call.model().vocabulary)
              : render_chat(call);
  Prompt prompt = make_prompt(call, name, std::move(tokens), {});
  add_images(call, {std::move(images)}, {&prompt, 1});
  return prompt;
}

}  // namespace sapwood
