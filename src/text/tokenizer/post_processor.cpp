#include "text/tokenizer/post_processor.h"

#include <algorithm>

#include "text/tokenizer/fields.h"

namespace sapwood::tokenization {
namespace {

using Piece = Framing::Piece;
using enum Piece::Kind;

TokenId checked_id(const Json& id, TokenId id_limit) {
  if (!id.is_integer() || id.as_integer() < 0 || id.as_integer() >= id_limit) {
    throw StartupError("the post-processor adds {}, which is not the id of a token", id.dump());
  }
  return static_cast<TokenId>(id.as_integer());
}

uint8_t type_of(const Json& piece) {
  const Json& type = piece["type_id"];
  return type.is_integer() ? std::clamp<int64_t>(type.as_integer(), 0, UINT8_MAX) : 0;
}

Framing read_template(const Json& step, std::string_view name, int texts, TokenId id_limit) {
  Framing framing;
  int found = 0;
  for (const Json& piece : list_field(step, name)) {
    if (const Json* text = piece.find("Sequence")) {
      const bool is_second = texts > 1 && (*text)["id"] == Json("B");
      framing.pieces.push_back({is_second ? kSecondText : kFirstText, 0, type_of(*text)});
      ++found;
      continue;
    }
    const Json& special = piece["SpecialToken"];
    const std::string id = string_field(special, "id");
    const Json* token = step["special_tokens"].find(id);
    if (token == nullptr) {
      throw StartupError("the post-processor does not define its special token {}", id);
    }
    for (const Json& each : list_field(*token, "ids")) {
      framing.pieces.push_back({kSpecialToken, checked_id(each, id_limit), type_of(special)});
    }
  }
  if (found != texts) {
    throw StartupError("the post-processor's template has the text {} times, not once", found);
  }
  return framing;
}

// A model that generates never reads a pair, so a broken template for one only leaves none.
Framing read_pair_template(const Json& step, TokenId id_limit) {
  try {
    return read_template(step, "pair", 2, id_limit);
  } catch (const StartupError&) {
    return {};
  }
}

Framings framings_of(const Json& step, TokenId id_limit) {
  const std::string type = string_field(step, "type");
  if (type == "ByteLevel") {  // changes only offsets
    return {};
  }
  if (type == "TemplateProcessing") {
    return {read_template(step, "single", 1, id_limit), read_pair_template(step, id_limit)};
  }
  if (type != "BertProcessing" && type != "RobertaProcessing") {
    throw StartupError("the post-processor {} is not supported", type);
  }
  const auto special = [&](std::string_view role, uint8_t token_type = 0) {
    const Json::Array& content_and_id = list_field(step, role);
    const TokenId id =
        checked_id(content_and_id.empty() ? Json() : content_and_id.back(), id_limit);
    return Piece{kSpecialToken, id, token_type};
  };
  const Framing single{{special("cls"), {kFirstText}, special("sep")}};
  const std::vector<Piece> rest =
      type == "BertProcessing" ? std::vector<Piece>{{kSecondText, 0, 1}, special("sep", 1)}
                               : std::vector<Piece>{special("sep"), {kSecondText}, special("sep")};
  Framing pair = single;
  pair.pieces.insert(pair.pieces.end(), rest.begin(), rest.end());
  return {single, std::move(pair)};
}

}  // namespace

Framings read_post_processor(const Json& component, TokenId id_limit) {
  Framings framings;
  for (const Json* step : steps_of(component, "processors")) {
    Framings added = framings_of(*step, id_limit);
    const bool has_tokens = framings.single.pieces.size() > 1;
    // Hugging Face hands the next step the pieces of a template as if they were a pair of texts.
    if (has_tokens && added.single.pieces.size() > 1) {
      throw StartupError("two post-processors that both add tokens are not supported");
    }
    if (!has_tokens && (*step)["type"] != Json("ByteLevel")) {
      framings = std::move(added);
    }
  }
  return framings;
}

}  // namespace sapwood::tokenization
