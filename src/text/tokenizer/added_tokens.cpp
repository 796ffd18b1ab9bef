#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

// As in Hugging Face, the ids written in the files are ignored: a token keeps the id that its
// content has already, or takes the next one.
class Collector {
 public:
  Collector(const Vocabulary& vocabulary, const Normalizer& normalizer)
      : vocabulary_(vocabulary), normalizer_(normalizer), next_id_(vocabulary.count()) {}

  // A later description replaces an earlier one, but what was special stays so.
  void add(const Json& description, bool is_special) {
    const std::string content =
        description.is_string() ? description.as_string() : string_field(description, "content");
    if (content.empty()) {
      return;
    }
    const auto [place, is_new] = tokens_.try_emplace(content);
    AddedToken& token = place->second;
    if (is_new) {
      const TokenId known = vocabulary_.find(content);
      token.id = known != kNoToken ? known : next_id_++;
    }
    token.special |= is_special || bool_field(description, "special", false);
    token.normalized = bool_field(description, "normalized", !token.special);
    token.single_word = bool_field(description, "single_word", false);
    token.strips_left = bool_field(description, "lstrip", false);
    token.strips_right = bool_field(description, "rstrip", false);
    token.spelling = token.normalized ? normalizer_.normalize({content}).text : content;
  }

  // A token with a standard role, such as the "eos_token", is special however it was added.
  void add_with_role(const Json& token) {
    add_named(token);
    if (const auto added = tokens_.find(content_of(token)); added != tokens_.end()) {
      added->second.special = true;
    }
  }

  // Any other token that the config names.
  void add_named(const Json& token) {
    if (!content_of(token).empty() && !tokens_.contains(content_of(token))) {
      add(token, /*is_special=*/true);
    }
  }

  AddedTokens finish() && { return std::move(tokens_); }

 private:
  const Vocabulary& vocabulary_;
  const Normalizer& normalizer_;
  TokenId next_id_;
  AddedTokens tokens_;
};

void add_from_config(const Json& config, Collector& collector) {
  if (const Json& listed = config["added_tokens_decoder"]; listed.is_object()) {
    std::map<int64_t, const Json*> by_id;
    for (const auto& [id, description] : listed.as_object()) {
      by_id[std::strtoll(id.c_str(), nullptr, 10)] = &description;
    }
    for (const auto& [id, description] : by_id) {
      collector.add(*description, /*is_special=*/false);
    }
  }
  for (const std::string_view role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
    collector.add_with_role(config[sapwood::format("{}_token", role)]);
  }
  const Json& extra = config["extra_special_tokens"];
  for (const Json* named : {&config, &extra}) {
    for (size_t index = 0; named->is_object() && index < named->as_object().size(); ++index) {
      if (const auto& [key, token] = named->as_object()[index]; key.ends_with("_token")) {
        collector.add_named(token);
      }
    }
  }
  const bool has_extra_list = extra.is_array() && !extra.as_array().empty();
  for (const Json& token :
       list_field(config, has_extra_list ? "extra_special_tokens" : "additional_special_tokens")) {
    collector.add_named(token);
  }
}

bool is_word_character(std::string_view character) {
  static const Pattern pattern = Pattern::regex(sapwood::format("[{}]", kWordCharacters));
  std::vector<Span> matches;
  pattern.find_all(character, matches);
  return !matches.empty();
}

bool stands_alone(std::string_view text, Span span) {
  const std::string_view before = text.substr(0, span.begin);
  const std::string_view after = text.substr(span.end);
  return (before.empty() ||
          !is_word_character(before.substr(before.size() - last_character(before).bytes))) &&
         (after.empty() || !is_word_character(after.substr(0, first_character(after).bytes)));
}

}  // namespace

AddedTokens read_added_tokens(const Json& components, const Json& config,
                              const Vocabulary& vocabulary, const Normalizer& normalizer) {
  Collector collector(vocabulary, normalizer);
  for (const Json& description : list_field(components, "added_tokens")) {
    collector.add(description, /*is_special=*/false);
  }
  add_from_config(config, collector);
  return std::move(collector).finish();
}

std::string_view content_of(const Json& token) {
  const Json& content = token.is_object() ? token["content"] : token;
  return content.is_string() ? content.as_string() : std::string_view();
}

AddedTokenFinder::AddedTokenFinder(const AddedTokens& tokens, bool normalized) {
  for (const auto& [content, token] : tokens) {
    if (token.normalized == normalized && !token.spelling.empty()) {
      insert(token);
    }
  }
}

void AddedTokenFinder::insert(const AddedToken& token) {
  int node = 0;
  for (const char byte : token.spelling) {
    const int parent = node;
    node = child(parent, byte);
    if (node == 0) {
      node = static_cast<int>(nodes_.size());
      int& link = parent == 0 ? roots_[static_cast<uint8_t>(byte)] : nodes_[parent].first_child;
      nodes_.push_back({.byte = byte, .next_sibling = std::exchange(link, node)});
    }
  }
  nodes_[node].token = &token;
}

int AddedTokenFinder::child(int parent, char byte) const {
  int node = parent == 0 ? roots_[static_cast<uint8_t>(byte)] : nodes_[parent].first_child;
  while (node != 0 && nodes_[node].byte != byte) {
    node = nodes_[node].next_sibling;
  }
  return node;
}

const AddedToken* AddedTokenFinder::longest_at(std::string_view text) const {
  const AddedToken* longest = nullptr;
  int node = 0;
  for (const char byte : text) {
    node = child(node, byte);
    if (node == 0) {
      break;
    }
    longest = nodes_[node].token != nullptr ? nodes_[node].token : longest;
  }
  return longest;
}

std::vector<AddedTokenFinder::Part> AddedTokenFinder::split(std::string_view text) const {
  const auto may_start_token = [&](char byte) { return roots_[static_cast<uint8_t>(byte)] != 0; };
  std::vector<Part> parts;
  size_t taken = 0;      // the end of the last part
  size_t space_end = 0;  // the end of the last white space stripped, so that it is read only once
  for (size_t offset = nodes_.size() > 1 ? 0 : text.size(); offset < text.size();) {
    offset = std::find_if(text.begin() + offset, text.end(), may_start_token) - text.begin();
    const AddedToken* token = longest_at(text.substr(offset));
    if (token == nullptr) {
      ++offset;
      continue;
    }
    Span span = {offset, offset + token->spelling.size()};
    offset = span.end;
    if (token->single_word && !stands_alone(text, span)) {
      continue;
    }
    if (token->strips_left && taken < span.begin) {
      span.begin -= trailing_space_bytes(Span{taken, span.begin}.of(text));
    }
    if (token->strips_right) {
      span.end = std::max(span.end, space_end);
      span.end += leading_space_bytes(text.substr(span.end));
      space_end = span.end;
    }
    if (taken < span.begin) {
      parts.push_back({{taken, span.begin}, kNoToken});
    }
    parts.push_back({span, token->id});
    taken = span.end;
  }
  if (taken < text.size()) {
    parts.push_back({{taken, text.size()}, kNoToken});
  }
  return parts;
}

}  // namespace sapwood::tokenization
