// Reads arguments that are written as a tag for each parameter, and types them by the schema.
#pragma once

#include <string>

#include "text/parsers/argument_reader.h"
#include "text/parsers/formats.h"
#include "text/parsers/pattern.h"
#include "text/parsers/tool.h"

namespace sapwood {

// A value is streamed once it can only be a string. Any other is held until its closing tag,
// because it becomes a string after all if it is no literal.
class TagReader final : public ArgumentReader {
 public:
  // Both must outlive the reader.
  TagReader(const ParameterTags& tags, const Json& parameters)
      : tags_(tags), parameters_(parameters) {}

  Status read(std::string_view& input, Ending ending, std::string& json) override;

 private:
  Status read_end(const Match& tag, std::string_view& input, Ending ending, std::string& json);
  void open_value(const Match& tag, std::string& json);
  void hold(std::string_view text);
  void stream_held(size_t bytes, std::string& json);
  void close_value(std::string& json);
  bool must_be_string() const;

  const ParameterTags& tags_;
  const Json& parameters_;
  bool has_brace_ = false;
  bool has_parameter_ = false;

  // Of the current value.
  bool is_in_value_ = false;
  bool is_before_padding_ = false;
  bool is_streaming_ = false;
  ValueKinds kinds_;
  std::string held_;
};

}  // namespace sapwood
