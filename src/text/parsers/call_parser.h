// Finds the tool calls in an answer.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "text/parsers/argument_reader.h"
#include "text/parsers/formats.h"
#include "text/parsers/pattern.h"
#include "text/parsers/piece.h"
#include "text/parsers/tool.h"

namespace sapwood {

// A call begins when its name is known and its arguments start. Until then its text is held back,
// and if it never gets that far, it is ordinary text. Whitespace next to calls is dropped.
class CallParser {
 public:
  // The format and the tools must outlive the parser. Calls beyond `max_calls` are dropped.
  CallParser(const ToolFormat& format, std::span<const Tool> tools, int max_calls);

  void push(std::string_view text, Ending ending, Pieces& out);
  // Something else comes between two pushes. A call under way ends as if the model had stopped.
  void interrupt(Pieces& out);

 private:
  enum class State { kText, kArguments, kObject, kTail, kNextCall };
  enum class Search { kFound, kUndecided, kNone };

  // Each of these returns whether there is more to do with the input at hand.
  bool advance(Pieces& out);
  bool read_text(Pieces& out);
  bool read_arguments(Pieces& out);
  bool read_object(Pieces& out);
  bool read_tail();
  bool read_next_call(Pieces& out);

  Search find_head(bool follows_call, Pieces& out);
  void open_body(const CallForm& form, const Match& head, Pieces& out);
  void begin_call(std::string_view name, Pieces& out);
  void add_arguments(std::string_view json, bool ends_call, Pieces& out) const;

  const ToolFormat& format_;
  std::span<const Tool> tools_;
  int max_calls_;
  std::string first_bytes_;  // with which a call can start

  std::string buffer_;
  std::string_view input_;  // within `push`: the unread end of `buffer_`
  Ending ending_ = Ending::kNotYet;

  State state_ = State::kText;
  Trimmer text_;
  int calls_ = 0;
  const CallForm* form_ = nullptr;  // of the latest call
  std::unique_ptr<ArgumentReader> reader_;
  std::string object_text_;  // a CallBody::kObject with its head, as written
  std::string object_json_;
};

}  // namespace sapwood
