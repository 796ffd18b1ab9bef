// The history of a terminal chat, and the prompt that it makes.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace sapwood::cli {

class Conversation {
 public:
  struct Prompt {
    std::vector<TokenId> tokens;
    int skipped_exchanges = 0;  // the oldest ones, left out to make room
  };

  Conversation(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
               std::string system_prompt, Json template_variables);

  // Has at most `max_tokens`, unless the question alone is longer.
  Result<Prompt> prompt_for(const std::string& question, int max_tokens) const;

  // Keeps the exchange, and forgets those that its prompt skipped.
  void record(const Prompt& prompt, std::string question, std::string answer);
  void clear() { exchanges_.clear(); }

 private:
  struct Exchange {
    std::string question;
    std::string answer;
  };

  Json request(int skipped_exchanges, const std::string& question) const;

  const ChatTemplate& chat_template_;
  const Tokenizer& tokenizer_;
  std::string system_prompt_;
  Json template_variables_;
  std::vector<Exchange> exchanges_;
};

}  // namespace sapwood::cli
