// Gathers a conversation that arrives as loose items into the messages of a chat completion.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace sapwood {

class Transcript {
 public:
  // Reasoning, text and calls that follow each other make one assistant's message.
  void add_text(std::string_view role, std::string text);
  void add_reasoning(std::string_view text);
  void add_call(std::string id, std::string name, std::string arguments);
  void add_result(std::string call_id, std::string text);

  // The instructions and all system and developer messages at the start become one message, since
  // many templates allow no more.
  Json messages(std::string_view instructions) const;

  bool ends_with_prefill() const;
  size_t bytes() const;

 private:
  struct ToolCall {
    std::string id;
    std::string name;
    std::string arguments;
  };
  struct Message {
    std::string role;
    std::string content;
    std::string reasoning;
    std::vector<ToolCall> calls;
    std::string call_id;  // of a result
  };

  Message& assistant_message(bool may_follow_text);
  static Json as_json(const Message& message);

  std::vector<Message> messages_;
};

}  // namespace sapwood
