#include "text/template/dialect.h"

#include <algorithm>

#include "text/template/jinja/error.h"
#include "text/template/jinja/interpreter.h"

namespace sapwood {
namespace {

constexpr const char* kFirstMark = "FirstProbe";
constexpr const char* kSecondMark = "SecondProbe";

Json message(std::string_view role, Json content) {
  return Json::object({{"role", role}, {"content", std::move(content)}});
}

Json text_part(const char* text) {
  return Json::object({{"type", "text"}, {"text", text}});
}

// The shortest conversation in which `content` has its usual place.
Json conversation_around(std::string_view role, const Json& content) {
  const Json question = message("user", "Hello.");
  Json subject = message(role, content);
  if (role == "user") {
    return Json::array({subject});
  }
  if (role == "assistant") {
    return Json::array({question, subject, question});
  }
  if (role != "tool") {
    return Json::array({subject, question});
  }
  const Json id = "call00001";  // Mistral's templates demand nine characters
  const Json function = Json::object({{"name", "look"}, {"arguments", Json::object()}});
  const Json call = Json::object({{"id", id}, {"type", "function"}, {"function", function}});
  Json caller = message("assistant", "");
  caller.set("tool_calls", Json::array({call}));
  subject.set("tool_call_id", id);
  return Json::array({question, caller, subject});
}

bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

}  // namespace

Dialect::Dialect(std::string source, const jinja::Block& program, const Json& special_tokens)
    : source_(std::move(source)) {
  const auto probe = [&](std::string_view role, const Json& content) -> std::string {
    Json variables = special_tokens;
    variables.set("messages", conversation_around(role, content));
    variables.set("tools", nullptr);
    variables.set("documents", nullptr);
    variables.set("add_generation_prompt", true);
    try {
      return jinja::render(program, variables, {.steps = 200'000});
    } catch (const jinja::TemplateError&) {
      return {};
    }
  };
  has_developer_role_ =
      names_role("developer") && contains(probe("developer", kFirstMark), kFirstMark);
  const Json parts = Json::array({text_part(kFirstMark), text_part(kSecondMark)});
  for (const char* role : {"system", "developer", "user", "assistant", "tool"}) {
    const std::string prompt = probe(role, parts);
    // Printing the list, as Python or as JSON, puts each text in quotes.
    const bool printed =
        contains(prompt, format("{}'", kFirstMark)) || contains(prompt, format("{}\"", kFirstMark));
    if (contains(prompt, kFirstMark) && contains(prompt, kSecondMark) && !printed) {
      roles_with_parts_.emplace_back(role);
    }
  }
}

bool Dialect::names_role(std::string_view role) const {
  return !role.empty() &&
         (contains(source_, format("'{}'", role)) || contains(source_, format("\"{}\"", role)));
}

bool Dialect::reads_parts(std::string_view role) const {
  return std::ranges::count(roles_with_parts_, role) > 0;
}

}  // namespace sapwood
