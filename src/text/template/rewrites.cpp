#include "text/template/rewrites.h"

#include <algorithm>

#include "text/template/jinja/printing.h"

namespace sapwood {
namespace {

// Applies `change` to each item of the list `owner[key]`, and tells whether any changed.
bool change_each(Json& owner, std::string_view key, const auto& change) {
  if (!owner[key].is_array()) {
    return false;
  }
  Json list = owner[key];
  const bool changed = std::ranges::count_if(list.as_array(), change) > 0;
  owner.set(key, std::move(list));
  return changed;
}

bool fill(Json& object, std::string_view key, const Json& fallback) {
  const bool is_absent = object.is_object() && object.find(key) == nullptr;
  if (is_absent) {
    object.set(key, fallback);
  }
  return is_absent;
}

}  // namespace

bool fill_optional_fields(Json& variables) {
  const bool messages_changed = change_each(
      variables, "messages", [](Json& message) { return fill(message, "content", ""); });
  const Json no_parameters = Json::object({{"type", "object"}, {"properties", Json::object()}});
  const bool tools_changed = change_each(variables, "tools", [&](Json& tool) {
    Json function = tool["function"];
    const bool lacked_description = fill(function, "description", "");
    if (!fill(function, "parameters", no_parameters) && !lacked_description) {
      return false;
    }
    tool.set("function", std::move(function));
    return true;
  });
  const bool lacked_tools = variables["tools"].is_null();
  if (lacked_tools) {
    variables.set("tools", Json::array());
  }
  return messages_changed || tools_changed || lacked_tools;
}

bool write_arguments_as_text(Json& variables) {
  return change_each(variables, "messages", [](Json& message) {
    return change_each(message, "tool_calls", [](Json& call) {
      Json function = call["function"];
      if (!function["arguments"].is_object()) {
        return false;
      }
      function.set("arguments", jinja::to_json(jinja::Value::from_json(function["arguments"]), {}));
      call.set("function", std::move(function));
      return true;
    });
  });
}

}  // namespace sapwood
