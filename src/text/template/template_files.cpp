#include "text/template/template_files.h"

#include "base/text_file.h"
#include "text/template/built_in_templates.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

// A dangling link counts as present, so that reading it fails by name.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_settings(const fs::path& path) {
  return is_present(path) ? read_json_file(path) : Json();
}

std::optional<TemplateSource> read_if_present(const fs::path& path) {
  if (!is_present(path)) {
    return std::nullopt;
  }
  return TemplateSource{path.string(), read_text_file(path)};
}

// `field` is a template, a list of {"name", "template"}, or an object of templates by name.
TemplateSources from_field(const Json& field, const fs::path& file) {
  const auto pick = [&](std::string_view name) -> std::optional<TemplateSource> {
    const Json* text = field.is_string() && name == "default" ? &field : field.find(name);
    if (field.is_array()) {
      for (const Json& entry : field.as_array()) {
        text = entry["name"] == Json(name) ? &entry["template"] : text;
      }
    }
    if (text == nullptr) {
      return std::nullopt;
    }
    const std::string origin = format("the {} chat_template of {}", name, file.string());
    if (!text->is_string()) {
      throw StartupError("{} is {}, not a string", origin, text->kind());
    }
    return TemplateSource{origin, text->as_string()};
  };
  TemplateSources sources{pick("default"), pick("tool_use")};
  if (!sources.standard && !sources.tool_use) {
    throw StartupError("{} holds no chat_template, or none named 'default' or 'tool_use'",
                       file.string());
  }
  return sources;
}

// A token is its text, or an object with the text under "content". Null takes a token away.
void copy_token(const Json::Member& member, Json& tokens) {
  const auto& [name, token] = member;
  const Json& text = token.is_object() ? token["content"] : token;
  if (text.is_string()) {
    tokens.set(name, text);
  } else if (token.is_null()) {
    tokens.erase(name);
  }
}

void copy_tokens(const Json& settings, Json& tokens) {
  if (!settings.is_object()) {
    return;
  }
  for (const Json::Member& member : settings.as_object()) {
    if (member.first.ends_with("_token")) {
      copy_token(member, tokens);
    }
  }
  for (const char* group : {"extra_special_tokens", "model_specific_special_tokens"}) {
    if (settings[group].is_object()) {
      for (const Json::Member& member : settings[group].as_object()) {
        copy_token(member, tokens);
      }
    }
  }
}

}  // namespace

TemplateSources read_template_file(const fs::path& path) {
  if (path.extension() == ".json") {
    return from_field(read_json_file(path)["chat_template"], path);
  }
  return {.standard = TemplateSource{path.string(), read_text_file(path)}};
}

TemplateSources read_checkpoint_templates(const fs::path& folder) {
  const fs::path named = folder / "additional_chat_templates";
  TemplateSources files{read_if_present(named / "default.jinja"),
                        read_if_present(named / "tool_use.jinja")};
  if (!files.standard) {
    files.standard = read_if_present(folder / "chat_template.jinja");
  }
  if (files.standard || files.tool_use) {
    return files;
  }
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    const Json settings = read_settings(folder / name);
    if (const Json& field = settings["chat_template"]; !field.is_null()) {
      return from_field(field, folder / name);
    }
  }
  const Json config = read_settings(folder / "config.json");
  const Json& model_type = config["model_type"];
  return {.standard = find_built_in_template(model_type.is_string() ? model_type.as_string() : "")};
}

Json read_special_tokens(const fs::path& folder) {
  const Json settings = read_settings(folder / "tokenizer_config.json");
  Json tokens = special_tokens_in(settings);
  // Only in the older layout does the separate map count, and there it wins.
  if (settings.find("added_tokens_decoder") == nullptr) {
    copy_tokens(read_settings(folder / "special_tokens_map.json"), tokens);
  }
  return tokens;
}

TemplateSources templates_in(const Json& settings) {
  return from_field(settings["chat_template"], "the checkpoint");
}

Json special_tokens_in(const Json& settings) {
  Json tokens = Json::object();
  copy_tokens(settings, tokens);
  return tokens;
}

}  // namespace sapwood
