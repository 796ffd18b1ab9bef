#include "server/api/translation.h"

namespace sapwood {

std::string read_text_parts(Fields& fields, std::string_view name,
                            std::initializer_list<std::string_view> types) {
  if (!fields.get(name).is_array()) {
    return fields.text(name, Fields::kAnySize).value_or("");
  }
  std::vector<std::string> texts;
  fields.for_each(name, [&](Fields& part) {
    part.one_of("type", types);
    texts.push_back(part.required_text("text"));
  });
  return join(texts, "\n");
}

Json read_flat_tool(Fields& tool, std::string_view schema_name) {
  Json function = Json::object({{"name", tool.required_text("name")}});
  if (std::optional<std::string> description = tool.text("description", Fields::kAnySize)) {
    function.set("description", std::move(*description));
  }
  tool.child(schema_name);
  function.set("parameters", tool.get(schema_name));
  if (tool.flag("strict").value_or(false)) {
    function.set("strict", true);
  }
  Json holder = Json::object({{"type", "function"}});
  holder.set("function", std::move(function));
  return holder;
}

Json named_tool_choice(std::string_view name) {
  return Json::object({{"type", "function"}, {"function", Json::object({{"name", name}})}});
}

Json read_schema_format(Fields& format) {
  if (!format.get("schema").is_object()) {
    format.fail("schema", "is required, and must be an object");
  }
  const Json named = Json::object({{"name", "reply"}, {"schema", format.get("schema")}});
  return Json::object({{"type", "json_schema"}, {"json_schema", named}});
}

}  // namespace sapwood
