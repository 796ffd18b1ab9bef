// Gathers a conversation that arrives as loose items into the messages of a chat completion.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

namespace sapwood {

// A message's text, and the images between its characters.
struct Content {
  struct Image {
    size_t offset = 0;
    std::string url;
  };

  Content(std::string plain = "") : text(std::move(plain)) {}

  // Texts that follow each other are parted by a newline.
  void add_text(std::string_view more);
  void add_image(std::string url);

  bool has_parts() const { return ends_with_text || !images.empty(); }
  Json as_json() const;

  std::string text;
  std::vector<Image> images;
  bool ends_with_text = false;
};

class Transcript {
 public:
  // Reasoning, text and calls that follow each other make one assistant's message.
  void add_text(std::string_view role, Content content);
  void add_reasoning(std::string_view text);
  void add_call(std::string id, std::string name, std::string arguments);
  void add_result(std::string call_id, Content content);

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
    Content content;
    std::string reasoning;
    std::vector<ToolCall> calls;
    std::string call_id;  // of a result
  };

  Message& assistant_message(bool may_follow_text);
  static Json as_json(const Message& message);

  std::vector<Message> messages_;
};

}  // namespace sapwood
