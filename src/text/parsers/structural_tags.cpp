#include "text/parsers/structural_tags.h"

#include <algorithm>
#include <map>

namespace sapwood::structural_tags {
namespace {

// Enough for indented JSON, and little enough that a model cannot lose itself in whitespace.
constexpr int kMaxWhitespace = 20;

Json node(std::string_view type, std::string_view key, Json value) {
  Json format = Json::object({{"type", type}});
  format.set(key, std::move(value));
  return format;
}

Json literal(std::string_view text) {
  return node("const_string", "value", text);
}

Json optional(Json format) {
  return node("optional", "content", std::move(format));
}

Json repeated(Json format) {
  return node("star", "content", std::move(format));
}

Json sequence(Json::Array formats) {
  std::erase(formats, literal(""));
  if (formats.size() <= 1) {
    return formats.empty() ? literal("") : std::move(formats.front());
  }
  return node("sequence", "elements", std::move(formats));
}

// The usual spelling of a pattern.
Json spelled(std::string_view pattern, std::string_view name = {}) {
  Json::Array parts;
  for (size_t sign = pattern.find('$'); sign != std::string_view::npos; sign = pattern.find('$')) {
    parts.push_back(literal(pattern.substr(0, sign)));
    const char kind = pattern[sign + 1];
    pattern.remove_prefix(sign + 2);
    if (kind == '(') {
      const size_t end = pattern.find("$)");
      parts.push_back(optional(spelled(pattern.substr(0, end))));
      pattern.remove_prefix(end + 2);
    } else {
      parts.push_back(kind == 'N' ? literal(name)
                                  : regex(kind == '#' ? "[0-9]{1,6}" : "[a-zA-Z0-9]{1,9}"));
    }
  }
  parts.push_back(literal(pattern));
  return sequence(std::move(parts));
}

// The shortest spelling of a pattern that has no other signs than $N and optional parts.
std::string shortest(std::string pattern, std::string_view name) {
  for (size_t start = pattern.find("$("); start != std::string::npos; start = pattern.find("$(")) {
    pattern.erase(start, pattern.find("$)") + 2 - start);
  }
  return pattern.replace(pattern.find("$N"), 2, name);
}

Json schema_of(const Tool& tool) {
  if (!tool.is_strict) {
    return Json::object({{"type", "object"}, {"additionalProperties", true}});
  }
  Json schema = tool.parameters.is_object() ? tool.parameters : Json::object();
  if (schema.as_object().empty()) {
    schema.set("additionalProperties", false);
  }
  if (schema.find("type") == nullptr && schema.find("$ref") == nullptr) {
    schema.set("type", "object");
  }
  return schema;
}

// Values are JSON, and so nearly Python. A parameter's schema needs the definitions of the whole.
Json keyword_value(const Json& whole, Json schema) {
  if (schema["type"] == Json("boolean") && schema["enum"].is_null() && schema["const"].is_null()) {
    return regex("True|False");
  }
  for (const char* key : {"$defs", "definitions"}) {
    if (schema.is_object() && whole.find(key) != nullptr) {
      schema.set(key, whole[key]);
    }
  }
  return json_value(std::move(schema));
}

// Commas follow the parameters before the last required one, and precede those after it.
Json keywords(const Json& schema) {
  if (!schema["properties"].is_object()) {
    const Json any = sequence(
        {regex("[a-zA-Z_][a-zA-Z0-9_]*="), any_of({json_value(true), regex("True|False|None")})});
    return schema["additionalProperties"] == Json(false)
               ? literal("")
               : optional(sequence({any, repeated(sequence({literal(", "), any}))}));
  }
  const Json::Object& properties = schema["properties"].as_object();
  const auto is_required = [&](size_t index) {
    const Json& names = schema["required"];
    return names.is_array() && std::ranges::count(names.as_array(), Json(properties[index].first));
  };
  size_t pivot = properties.size() - 1;
  for (size_t index = 0; index < properties.size(); ++index) {
    pivot = is_required(index) ? index : pivot;
  }
  Json::Array parts;
  for (size_t index = 0; index < properties.size(); ++index) {
    const auto& [name, value] = properties[index];
    Json part = sequence({literal(sapwood::format("{}{}=", index > pivot ? ", " : "", name)),
                          keyword_value(schema, value), literal(index < pivot ? ", " : "")});
    parts.push_back(is_required(index) ? std::move(part) : optional(std::move(part)));
  }
  return sequence(std::move(parts));
}

// Builds the grammars of one form.
struct Section {
  const ToolFormat& format;
  const CallForm& form;
  std::span<const Tool> tools;
  bool is_parallel;

  Json body_and_tail(const Tool& tool) const {
    if (form.body == CallBody::kKeywords) {
      return sequence({keywords(schema_of(tool)), literal(")"), spelled(form.tail)});
    }
    Json body = json_value(schema_of(tool));
    if (form.body == CallBody::kTags) {
      body.set("style", format.tags.grammar_style);
    }
    return sequence({std::move(body), spelled(form.tail)});
  }

  Json any_call(std::string_view head) const {
    Json::Array choices;
    for (const Tool& tool : tools) {
      choices.push_back(sequence({spelled(head, tool.name), body_and_tail(tool)}));
    }
    return any_of(std::move(choices));
  }

  // All that follows the first call.
  Json rest() const {
    const Json more = is_parallel
                          ? repeated(sequence({spelled(form.separator), any_call(form.head)}))
                          : literal("");
    return sequence({more, spelled(form.close)});
  }

  std::string first_head() const { return std::string(form.open) + std::string(form.head); }

  Json from_byte(size_t skipped_bytes) const {
    return sequence({any_call(first_head().substr(skipped_bytes)), rest()});
  }
};

}  // namespace

Json json_value(Json schema) {
  Json format = node("json_schema", "json_schema", std::move(schema));
  format.set("max_whitespace_cnt", kMaxWhitespace);
  return format;
}

Json regex(std::string_view pattern) {
  return node("regex", "pattern", pattern);
}

Json ebnf(std::string_view grammar) {
  return node("grammar", "grammar", grammar);
}

Json any_of(Json::Array formats) {
  return formats.size() == 1 ? std::move(formats.front())
                             : node("or", "elements", std::move(formats));
}

Json calls(const ToolFormat& format, std::span<const Tool> tools, bool is_parallel) {
  Json::Array choices;
  for (const CallForm& form : format.forms) {
    if (form.is_taught) {
      choices.push_back(Section{format, form, tools, is_parallel}.from_byte(0));
    }
  }
  return any_of(std::move(choices));
}

Json text_with_calls(const ToolFormat& format, std::span<const Tool> tools, bool is_parallel) {
  std::map<std::string, Json::Array> sequels;  // by trigger
  for (const CallForm& form : format.forms) {
    if (!form.is_taught) {
      continue;
    }
    if (!form.trigger.empty()) {
      // Where each call has the trigger, the next one is found like the first.
      const Section section{format, form, tools, is_parallel && !form.open.empty()};
      sequels[std::string(form.trigger)].push_back(section.from_byte(form.trigger.size()));
      continue;
    }
    // Each name is a trigger, and brings back the text at once: a grammar for the rest of the
    // section would have to be repeated for every tool.
    const Section section{format, form, tools, /*is_parallel=*/false};
    for (const Tool& tool : tools) {
      sequels[shortest(section.first_head(), tool.name)] = {
          sequence({section.body_and_tail(tool), is_parallel ? literal("") : section.rest()})};
      if (is_parallel && !form.open.empty()) {
        const std::string later = std::string(form.separator) + std::string(form.head);
        sequels[shortest(later, tool.name)] = {section.body_and_tail(tool)};
      }
    }
  }
  Json::Array rules;
  for (auto& [trigger, choices] : sequels) {
    rules.push_back(Json::array({trigger, any_of(std::move(choices))}));
  }
  Json dispatch = node("dispatch", "rules", std::move(rules));
  dispatch.set("loop", is_parallel);
  return dispatch;
}

Json plain_answer(const ReasoningFormat& format, Json answer) {
  return sequence({spelled(format.answer_open), std::move(answer)});
}

Json after_reasoning(const ReasoningFormat& format, ReasoningStart start, Json answer) {
  if (start == ReasoningStart::kClosed) {
    return answer;
  }
  Json thoughts = node("any_text", "excludes", Json::array({format.close}));
  if (!format.interruption.empty()) {
    thoughts.set("excludes", Json::array({format.close, format.interruption}));
  }
  Json reasoning = sequence({thoughts, literal(format.close), spelled(format.next_message)});
  if (start == ReasoningStart::kUndecided) {
    reasoning = optional(sequence({spelled("$(\n$)"), literal(format.open), reasoning}));
  }
  return sequence({std::move(reasoning), std::move(answer)});
}

}  // namespace sapwood::structural_tags
