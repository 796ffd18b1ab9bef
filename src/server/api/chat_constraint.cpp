#include "server/api/chat_constraint.h"

#include <algorithm>

#include "text/parsers/structural_tags.h"

namespace sapwood {
namespace {

namespace tags = structural_tags;
using Kind = Constraint::Kind;

// Null for no constraint, and for one so malformed that its compiler had better describe it.
Json as_format(const Constraint& constraint) {
  if (constraint.kind == Kind::kRegex) {
    return tags::regex(constraint.text);
  }
  if (constraint.kind == Kind::kEbnf) {
    return tags::ebnf(constraint.text);
  }
  const Result<Json> parsed = Json::parse(constraint.text);
  if (constraint.kind == Kind::kNone || !parsed) {
    return {};
  }
  return constraint.kind == Kind::kJsonSchema ? tags::json_value(*parsed) : (*parsed)["format"];
}

// A schema describes an answer. A regex or a grammar may well describe all that the model writes,
// so there a model reasons first only if the prompt or the request makes it.
ReasoningStart start_of_grammar(const ReplyRules& rules, Thinking thinking, bool is_raw) {
  if (rules.format.reasoning == nullptr) {
    return ReasoningStart::kClosed;
  }
  const bool is_framed = !rules.format.reasoning->framing.empty();
  const bool may_open = thinking.asked.value_or(is_framed || (thinking.is_habit && !is_raw));
  return rules.start == ReasoningStart::kUndecided && !may_open ? ReasoningStart::kClosed
                                                                : rules.start;
}

// Null if the answer is free.
Json answer_of(const ReplyRules& rules, CallDemand demand, Json own, bool is_raw) {
  const ToolFormat* tool_format = is_raw ? nullptr : rules.format.tools;
  if (demand.is_required) {
    return tags::calls(*tool_format, rules.tools, demand.is_parallel);
  }
  if (own.is_null()) {
    const bool is_bound = !demand.is_parallel || std::ranges::any_of(rules.tools, &Tool::is_strict);
    return tool_format != nullptr && is_bound
               ? tags::text_with_calls(*tool_format, rules.tools, demand.is_parallel)
               : Json();
  }
  if (rules.format.reasoning != nullptr && rules.start != ReasoningStart::kClosed) {
    own = tags::plain_answer(*rules.format.reasoning, std::move(own));
  }
  return tool_format == nullptr
             ? own
             : tags::any_of({own, tags::calls(*tool_format, rules.tools, demand.is_parallel)});
}

}  // namespace

Result<Constraint> constrain_reply(const ReplyRules& rules, CallDemand demand, Thinking thinking,
                                   const Constraint& own) {
  const bool is_raw = own.kind != Kind::kNone && own.kind != Kind::kJsonSchema;
  if (demand.is_required && is_raw) {
    return Error{.message =
                     "tool_choice asks for a call, so regex, ebnf and structural tags "
                     "cannot be used",
                 .param = "tool_choice"};
  }
  const Json own_format = as_format(own);
  if (own.kind != Kind::kNone && own_format.is_null()) {
    return own;
  }
  Json format = answer_of(rules, demand, own_format, is_raw);
  const ReasoningStart start = start_of_grammar(rules, thinking, is_raw);
  if (!format.is_null() && start != ReasoningStart::kClosed) {
    format = tags::after_reasoning(*rules.format.reasoning, start, std::move(format));
  }
  if (format == own_format) {
    return own;
  }
  Json tag = Json::object({{"type", "structural_tag"}});
  tag.set("format", std::move(format));
  return Constraint{.kind = Kind::kStructuralTag, .text = tag.dump()};
}

}  // namespace sapwood
