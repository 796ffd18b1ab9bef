#include "text/parsers/formats.h"

#include <algorithm>

namespace sapwood {
namespace {

using Text = std::string_view;

// The form with another head, as models write it now and then.
CallForm variant(CallForm form, Text head) {
  form.head = head;
  form.is_taught = false;
  return form;
}

// The form with the keys of its object in any order. Its object lies between `head` and `tail`.
CallForm any_object(CallForm form, Text head = {}, Text tail = {}) {
  form.body = CallBody::kObject;
  form.tail = tail;
  return variant(form, head);
}

std::vector<CallForm> hermes(Text head, Text tail) {
  const CallForm form{.trigger = "<tool_call>", .head = head, .tail = tail, .separator = "\n"};
  return {form, any_object(form, "<tool_call>", "</tool_call>")};
}

std::vector<CallForm> tagged(Text head, Text tail, Text separator) {
  return {{.trigger = "<tool_call>",
           .head = head,
           .body = CallBody::kTags,
           .tail = tail,
           .separator = separator}};
}

std::vector<CallForm> llama3() {
  constexpr Text kOtherHead = R"-({$("type": "function", $)"name": "$N", "arguments": )-";
  const CallForm bare{.head = R"-({$("type": "function", $)"name": "$N", "parameters": )-",
                      .tail = "}",
                      .separator = "; "};
  CallForm marked = bare;
  marked.trigger = marked.open = "<|python_tag|>";
  return {bare, marked, variant(bare, kOtherHead), variant(marked, kOtherHead), any_object(marked)};
}

std::vector<CallForm> mistral() {
  const CallForm list{.trigger = "[TOOL_CALLS]",
                      .open = "[TOOL_CALLS]$( $)[",
                      .head = R"({"name": "$N", "arguments": )",
                      .tail = R"($(, "id": "$*"$)})",
                      .separator = ", ",
                      .close = "]"};
  return {{.trigger = "[TOOL_CALLS]", .head = "[TOOL_CALLS]$N$([CALL_ID]$*$)[ARGS]"},
          list,
          any_object(list)};
}

std::vector<CallForm> deepseek(Text head, Text tail, Text separator) {
  constexpr Text kOpen = "<｜tool▁calls▁begin｜>";
  return {{.trigger = kOpen,
           .open = kOpen,
           .head = head,
           .tail = tail,
           .separator = separator,
           .close = "<｜tool▁calls▁end｜>"}};
}

ToolFormat dsml(Text name, Text trigger, Text open, Text close) {
  return {.names = {name},
          .sign = trigger,
          .forms = {{.trigger = trigger,
                     .open = open,
                     .head = "<｜DSML｜invoke name=\"$N\">\n",
                     .body = CallBody::kTags,
                     .tail = "\n</｜DSML｜invoke>\n",
                     .close = close}},
          .tags = {.open = R"(<｜DSML｜parameter name="$K" string="$*">)",
                   .close = "</｜DSML｜parameter>",
                   .grammar_style = "deepseek_xml"}};
}

// The recipient may come after the channel or before it. <|call|> is usually an EOS token.
std::vector<CallForm> harmony() {
  const CallForm after{
      .trigger = "<|channel|>commentary to=",
      .head = "<|channel|>commentary to=functions.$N$( $)$(<|constrain|>$)$(json$)<|message|>",
      .tail = "$(<|call|>$)",
      .separator = "<|start|>assistant"};
  CallForm before = after;
  before.trigger = " to=functions.";
  before.head = " to=functions.$N<|channel|>commentary $(<|constrain|>$)json<|message|>";
  return {after, before,
          variant(after, "<|channel|>$* to=functions.$N$(<|constrain|>$)$( $*$)<|message|>"),
          variant(before, " to=functions.$N$(<|channel|>$*<|message|>$)")};
}

template <class Format>
const Format* find_named(std::span<const Format> formats, Text name) {
  const auto found = std::ranges::find_if(
      formats, [&](const Format& format) { return std::ranges::count(format.names, name) > 0; });
  return found == formats.end() ? nullptr : &*found;
}

constexpr ParameterTags kGlmTags{.open = "<arg_key>$K</arg_key><arg_value>",
                                 .close = "</arg_value>",
                                 .grammar_style = "glm_xml"};

}  // namespace

// Some signs quote the call of `probe` that reply_format.cpp renders.
std::span<const ToolFormat> tool_formats() {
  static const std::vector<ToolFormat> formats = {
      {.names = {"qwen3_coder"},
       .sign = "<tool_call>\n<function=",
       .forms = tagged("<tool_call>\n<function=$N>\n", "\n</function>\n</tool_call>", "\n"),
       .tags = {.open = "<parameter=$K>",
                .close = "</parameter>",
                .pads_with_newlines = true,
                .grammar_style = "qwen_xml"}},
      {.names = {"glm", "glm45"},
       .sign = "</arg_key>\n<arg_value>",
       .forms = tagged("<tool_call>$N\n", "\n</tool_call>", "\n"),
       .tags = kGlmTags},
      {.names = {"glm47"},
       .sign = "</arg_key><arg_value>",
       .forms = tagged("<tool_call>$N", "</tool_call>", ""),
       .tags = kGlmTags},
      {.names = {"qwen", "qwen25"},
       .sign = "<tool_call>\n{",
       .forms = hermes("<tool_call>\n{\"name\": \"$N\", \"arguments\": ", "}\n</tool_call>")},
      {.names = {"hermes"},
       .sign = "<tool_call>",
       .forms =
           hermes("<tool_call>$(\n$){\"name\": \"$N\", \"arguments\": ", "}$(\n$)</tool_call>")},
      {.names = {"mistral"},
       .sign = "[TOOL_CALLS]",
       .forms = mistral(),
       .ids = CallIds::kNineCharacters},
      {.names = {"deepseekv3"},
       .sign = "function<｜tool▁sep｜>",
       .forms = deepseek("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$N\n```json\n",
                         "\n```<｜tool▁call▁end｜>", "\n")},
      {.names = {"deepseekv31"},
       .sign = "<｜tool▁sep｜>",
       .forms = deepseek("<｜tool▁call▁begin｜>$N<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "")},
      dsml("deepseekv32", "<｜DSML｜function_calls>", "<｜DSML｜function_calls>\n",
           "</｜DSML｜function_calls>"),
      dsml("deepseekv4", "<｜DSML｜tool_calls>", "<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"),
      {.names = {"kimi_k2"},
       .sign = "<|tool_calls_section_begin|>",
       .forms = {{.trigger = "<|tool_calls_section_begin|>",
                  .open = "<|tool_calls_section_begin|>",
                  .head = "<|tool_call_begin|>$(functions.$)$N:$#<|tool_call_argument_begin|>",
                  .tail = "<|tool_call_end|>",
                  .close = "<|tool_calls_section_end|>"}},
       .ids = CallIds::kCounted},
      {.names = {"gpt-oss"},
       .sign = "<|channel|>commentary",
       .forms = harmony(),
       .has_one_text_with_calls = true},
      {.names = {"llama3"}, .sign = R"({"name": "probe", "parameters": {"key")", .forms = llama3()},
      {.names = {"pythonic"},
       .sign = "[probe(key=",
       .forms = {{.open = "[",
                  .head = "$N(",
                  .body = CallBody::kKeywords,
                  .separator = ", ",
                  .close = "]"}}},
  };
  return formats;
}

std::span<const ReasoningFormat> reasoning_formats() {
  static const std::vector<ReasoningFormat> formats = {
      {.names = {"gpt-oss"},
       .sign = "<|channel|>analysis",
       .open = "<|channel|>analysis<|message|>",
       .close = "<|end|>",
       .next_message = "<|start|>assistant",
       .answer_open = "<|channel|>final$( <|constrain|>json$)<|message|>",
       .framing = {"<|start|>assistant", "<|channel|>final$(<|constrain|>$)$( $*$)<|message|>",
                   "<|channel|>commentary<|message|>", "<|end|>", "<|return|>"}},
      {.names = {"kimi_k2"},
       .sign = "</think><|tool_calls_section_begin|>",
       .open = "<think>",
       .close = "</think>",
       .interruption = "<|tool_calls_section_begin|>"},
      {.names = {"glm45"},
       .sign = "<arg_key>",
       .open = "<think>",
       .close = "</think>",
       .interruption = "<tool_call>"},
      {.names = {"qwen3", "deepseek-v3", "deepseek-v4", "nemotron_3"},
       .sign = "think>",
       .open = "<think>",
       .close = "</think>"},
      {.names = {"deepseek-r1", "qwen3-thinking"},
       .open = "<think>",
       .close = "</think>",
       .starts_open = true},
      {.names = {"kimi"}, .sign = "◁think▷", .open = "◁think▷", .close = "◁/think▷"},
      {.names = {"mistral"}, .sign = "[THINK]", .open = "[THINK]", .close = "[/THINK]"},
  };
  return formats;
}

const ToolFormat* find_tool_format(std::string_view name) {
  return find_named(tool_formats(), name);
}

const ReasoningFormat* find_reasoning_format(std::string_view name) {
  return find_named(reasoning_formats(), name);
}

}  // namespace sapwood
