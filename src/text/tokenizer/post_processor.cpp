#include "text/tokenizer/post_processor.h"

#include "text/tokenizer/fields.h"

namespace sapwood::tokenization {
namespace {

TokenId checked_id(const Json& id, TokenId id_limit) {
  if (!id.is_integer() || id.as_integer() < 0 || id.as_integer() >= id_limit) {
    throw StartupError("the post-processor adds {}, which is not the id of a token", id.dump());
  }
  return static_cast<TokenId>(id.as_integer());
}

Frame template_frame(const Json& step, TokenId id_limit) {
  Frame frame;
  int texts = 0;
  for (const Json& piece : list_field(step, "single")) {
    if (piece.find("Sequence") != nullptr) {
      ++texts;
      continue;
    }
    const std::string name = string_field(piece["SpecialToken"], "id");
    const Json* token = step["special_tokens"].find(name);
    if (token == nullptr) {
      throw StartupError("the post-processor does not define its special token {}", name);
    }
    for (const Json& id : list_field(*token, "ids")) {
      (texts == 0 ? frame.before : frame.after).push_back(checked_id(id, id_limit));
    }
  }
  if (texts != 1) {
    throw StartupError("the post-processor's template has the text {} times, not once", texts);
  }
  return frame;
}

Frame frame_of(const Json& step, TokenId id_limit) {
  const std::string type = string_field(step, "type");
  if (type == "ByteLevel") {  // changes only offsets
    return {};
  }
  if (type == "TemplateProcessing") {
    return template_frame(step, id_limit);
  }
  if (type == "BertProcessing" || type == "RobertaProcessing") {
    const auto id_of = [&](std::string_view role) {
      const Json::Array& content_and_id = list_field(step, role);
      return checked_id(content_and_id.empty() ? Json() : content_and_id.back(), id_limit);
    };
    return {.before = {id_of("cls")}, .after = {id_of("sep")}};
  }
  throw StartupError("the post-processor {} is not supported", type);
}

}  // namespace

Frame read_post_processor(const Json& component, TokenId id_limit) {
  Frame frame;
  for (const Json* step : steps_of(component, "processors")) {
    Frame added = frame_of(*step, id_limit);
    if (added.before.empty() && added.after.empty()) {
      continue;
    }
    // Hugging Face hands the next step the pieces of a template as if they were a pair of texts.
    if (!frame.before.empty() || !frame.after.empty()) {
      throw StartupError("two post-processors that both add tokens are not supported");
    }
    frame = std::move(added);
  }
  return frame;
}

}  // namespace sapwood::tokenization
