#include "text/template/chat_template.h"

#include <optional>

#include "text/template/conversation.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/interpreter.h"
#include "text/template/jinja/parser.h"
#include "text/template/jinja/unicode.h"
#include "text/template/rewrites.h"
#include "text/template/template_files.h"

namespace sapwood {
namespace {

using Cause = jinja::TemplateError::Cause;

// Follows the text to continue, so that the prompt can be cut there. Whether the space survives
// shows whether the template trims the text.
constexpr std::string_view kContinuationMark = "CONTINUE_FINAL_MESSAGE_TAG ";

struct CompiledTemplate {
  jinja::Block program;
  Dialect dialect;
};

std::optional<CompiledTemplate> compile(const std::optional<TemplateSource>& source,
                                        const Json& special_tokens) {
  if (!source) {
    return std::nullopt;
  }
  try {
    jinja::Block program = jinja::parse(source->text);
    Dialect dialect(source->text, program, special_tokens);
    return CompiledTemplate{std::move(program), std::move(dialect)};
  } catch (const jinja::TemplateError& error) {
    throw StartupError("{}, line {}: {}", source->origin, error.line, error.what());
  }
}

Error describe(const jinja::TemplateError& error) {
  return {
      .message = error.cause == Cause::kRaised
                     ? format("the chat template refuses the request: {}", error.what())
                     : format("the chat template fails on line {}: {}", error.line, error.what()),
      .param = "messages"};
}

// Whatever transformers can render comes out the same. Only where it would fail, the variables
// are rewritten for another try; if that fails too, the first failure is the one to report.
Result<std::string> render_leniently(const jinja::Block& program, Json variables) {
  std::optional<Error> first_failure;
  while (true) {
    try {
      return jinja::render(program, variables);
    } catch (const jinja::TemplateError& error) {
      first_failure = first_failure.value_or(describe(error));
      if (error.cause != Cause::kFault ||
          !(fill_optional_fields(variables) || write_arguments_as_text(variables))) {
        return *first_failure;
      }
    }
  }
}

Error cannot_continue(std::string_view reason) {
  return {.message = format("continue_final_message is set, but {}", reason),
          .param = "continue_final_message"};
}

Result<std::string> render_continuation(const jinja::Block& program, Json variables) {
  Json messages = variables["messages"];
  Json& final_message = messages.as_array().back();
  Json content = final_message["content"];
  if (content.is_null()) {
    return cannot_continue("the final message has no content");
  }
  if (content.is_array() && content.as_array().back()["text"].is_null()) {
    return cannot_continue("the final message ends with an image");
  }
  const std::string text =
      (content.is_array() ? content.as_array().back()["text"] : content).as_string();
  if (content.is_array()) {
    content.as_array().back().set("text", text + std::string(kContinuationMark));
  } else {
    content = text + std::string(kContinuationMark);
  }
  final_message.set("content", std::move(content));
  variables.set("messages", std::move(messages));

  Result<std::string> rendered = render_leniently(program, std::move(variables));
  if (!rendered) {
    return rendered;
  }
  const std::string_view prompt = *rendered;
  const size_t mark = prompt.rfind(jinja::strip(kContinuationMark));
  if (mark == std::string::npos || jinja::search(prompt, jinja::strip(text)) == std::string::npos) {
    return cannot_continue("the chat template does not keep the text of the final message");
  }
  const std::string_view kept = prompt.substr(0, mark);
  const bool keeps_spaces = prompt.substr(mark).starts_with(kContinuationMark);
  return std::string(keeps_spaces ? kept : jinja::strip_right(kept));
}

class JinjaChatTemplate : public ChatTemplate {
 public:
  JinjaChatTemplate(const TemplateSources& sources, Json special_tokens)
      : special_tokens_(std::move(special_tokens)),
        standard_(compile(sources.standard, special_tokens_)),
        tool_use_(compile(sources.tool_use, special_tokens_)) {}

  Result<std::string> render(const Json& request) const override {
    const auto& chosen = tool_use_ && offers_tools(request) ? tool_use_ : standard_;
    if (!chosen) {
      return Error{.message = "the model has a chat template only for requests with tools",
                   .param = "tools"};
    }
    Result<Conversation> conversation = read_conversation(request, chosen->dialect);
    if (!conversation) {
      return conversation.error();
    }
    Json& variables = conversation->variables;
    for (const auto& [name, token] : special_tokens_.as_object()) {
      if (variables.find(name) == nullptr) {
        variables.set(name, token);
      }
    }
    return conversation->continues_final_message
               ? render_continuation(chosen->program, std::move(variables))
               : render_leniently(chosen->program, std::move(variables));
  }

 private:
  Json special_tokens_;
  std::optional<CompiledTemplate> standard_;
  std::optional<CompiledTemplate> tool_use_;
};

}  // namespace

std::unique_ptr<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder,
                                                 const std::filesystem::path& template_file) {
  const TemplateSources sources =
      template_file.empty() ? read_checkpoint_templates(folder) : read_template_file(template_file);
  if (!sources.standard && !sources.tool_use) {
    return nullptr;
  }
  return std::make_unique<JinjaChatTemplate>(sources, read_special_tokens(folder));
}

std::unique_ptr<ChatTemplate> ChatTemplate::from_settings(
    const Json& settings, const std::filesystem::path& template_file) {
  if (template_file.empty() && settings["chat_template"].is_null()) {
    return nullptr;
  }
  return std::make_unique<JinjaChatTemplate>(
      template_file.empty() ? templates_in(settings) : read_template_file(template_file),
      special_tokens_in(settings));
}

}  // namespace sapwood
