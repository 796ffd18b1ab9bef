#include "cli/conversation.h"

#include <span>
#include <utility>

namespace sapwood::cli {

Conversation::Conversation(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                           std::string system_prompt, Json template_variables)
    : chat_template_(chat_template),
      tokenizer_(tokenizer),
      system_prompt_(std::move(system_prompt)),
      template_variables_(std::move(template_variables)) {}

Result<Conversation::Prompt> Conversation::prompt_for(const std::string& question,
                                                      int max_tokens) const {
  for (int skipped = 0;; ++skipped) {
    const Result<std::string> text = chat_template_.render(request(skipped, question));
    if (!text) {
      return text.error();
    }
    std::vector<TokenId> tokens = tokenizer_.encode(*text, /*add_special_tokens=*/false);
    if (std::ssize(tokens) <= max_tokens || skipped == std::ssize(exchanges_)) {
      return Prompt{std::move(tokens), skipped};
    }
  }
}

void Conversation::record(const Prompt& prompt, std::string question, std::string answer) {
  exchanges_.erase(exchanges_.begin(), exchanges_.begin() + prompt.skipped_exchanges);
  exchanges_.push_back({std::move(question), std::move(answer)});
}

Json Conversation::request(int skipped_exchanges, const std::string& question) const {
  Json messages = Json::array();
  const auto say = [&messages](const char* role, const std::string& content) {
    messages.push_back(Json::object({{"role", role}, {"content", content}}));
  };
  if (!system_prompt_.empty()) {
    say("system", system_prompt_);
  }
  for (const Exchange& exchange : std::span(exchanges_).subspan(skipped_exchanges)) {
    say("user", exchange.question);
    say("assistant", exchange.answer);
  }
  say("user", question);
  return Json::object({{"messages", messages}, {"chat_template_kwargs", template_variables_}});
}

}  // namespace sapwood::cli
