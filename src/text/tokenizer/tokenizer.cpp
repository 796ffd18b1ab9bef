// Puts the components of tokenizer.json together.
#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <limits>

#include "base/text_file.h"
#include "base/utf8.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/tiktoken_file.h"
#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/unicode.h"
#include "text/tokenizer/unigram.h"
#include "text/tokenizer/word_piece.h"

namespace sapwood {
namespace tokenization {
namespace {

std::unique_ptr<WordModel> make_model(const TokenizerFile& file, const Vocabulary& vocabulary) {
  const Json& model = file.components["model"];
  if (model.is_null()) {
    throw StartupError("there is no \"model\"");
  }
  // Old files name no type.
  const char* evident_type = model.find("merges")                     ? "BPE"
                             : model.find("unk_id")                   ? "Unigram"
                             : model.find("max_input_chars_per_word") ? "WordPiece"
                                                                      : "of no type";
  const std::string type = string_field(model, "type", evident_type);
  if (type == "BPE") {
    return make_bpe(file, vocabulary);
  }
  if (type == "WordPiece") {
    return make_word_piece(file, vocabulary);
  }
  if (type == "Unigram") {
    return make_unigram(file, vocabulary);
  }
  throw StartupError("the model {} is not supported; BPE, WordPiece and Unigram are", type);
}

class Pipeline final : public Tokenizer {
 public:
  Pipeline(const TokenizerFile& file, const Json& config)
      : vocabulary_(file.spellings, file.ids),
        model_(make_model(file, vocabulary_)),
        normalizer_(file.components["normalizer"]),
        pre_tokenizer_(file.components["pre_tokenizer"]),
        decoder_(file.components["decoder"]),
        added_tokens_(read_added_tokens(file.components, config, vocabulary_, normalizer_)),
        raw_finder_(added_tokens_, /*normalized=*/false),
        normalized_finder_(added_tokens_, /*normalized=*/true) {
    index_tokens();
    framings_ = read_post_processor(file.components["post_processor"], size());
    eos_token_ = find_token(content_of(config["eos_token"]));
  }

  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const override {
    if (valid_bytes(text) < text.size()) {
      return encode(repair_utf8(text), add_special_tokens);
    }
    std::vector<TokenId> tokens;
    encode_around(raw_finder_, text, /*starts_input=*/true, tokens, [&](Passage raw) {
      const Passage normal = normalizer_.normalize(std::move(raw));
      encode_around(
          normalized_finder_, normal.text, normal.starts_input, tokens,
          [&](Passage rest) { model_->encode(pre_tokenizer_.split(std::move(rest)), tokens); });
    });
    return add_special_tokens ? framings_.single.apply(tokens, {}).tokens : std::move(tokens);
  }

  const Framings& framings() const override { return framings_; }

  std::string decode(std::span<const TokenId> tokens, bool skip_special_tokens) const override {
    Detokenizer detokenizer(*this, {}, skip_special_tokens);
    std::string text;
    for (const TokenId token : tokens) {
      text += detokenizer.push(token);
    }
    return text += detokenizer.finish();
  }

  std::string_view token_bytes(TokenId token) const override {
    return has(token) ? token_bytes_[token] : std::string_view();
  }

  std::string opening_bytes(TokenId token) const override {
    return has(token) ? decoder_.bytes_of(spelling(token), /*is_first=*/true) : "";
  }

  DecodingRules decoding_rules() const override { return decoder_.rules(); }

  bool is_special(TokenId token) const override {
    return has(token) && added_by_id_[token] != nullptr && added_by_id_[token]->special;
  }

  std::optional<TokenId> find_token(std::string_view content) const override {
    const auto added = added_tokens_.find(content);
    const TokenId token =
        added != added_tokens_.end() ? added->second.id : vocabulary_.find(content);
    return token == kNoToken || content.empty() ? std::nullopt : std::optional(token);
  }

  std::optional<TokenId> eos_token() const override { return eos_token_; }
  int size() const override { return static_cast<int>(added_by_id_.size()); }

 private:
  // Appends the added tokens of `text`, and has `encode_passage` append those between them.
  static void encode_around(const AddedTokenFinder& finder, std::string_view text,
                            bool starts_input, std::vector<TokenId>& tokens,
                            const auto& encode_passage) {
    for (const auto [span, token] : finder.split(text)) {
      if (token != kNoToken) {
        tokens.push_back(token);
      } else {
        encode_passage(Passage{std::string(span.of(text)), starts_input && span.begin == 0});
      }
    }
  }

  void index_tokens() {
    added_by_id_.resize(vocabulary_.id_limit());
    for (const auto& [content, token] : added_tokens_) {
      added_by_id_.resize(std::max(size(), token.id + 1));
      added_by_id_[token.id] = &token;
    }
    for (TokenId token = 0; token < size(); ++token) {
      const std::string_view text = spelling(token);
      token_bytes_.push_back(text.empty() ? "" : decoder_.bytes_of(text, /*is_first=*/false));
    }
  }

  bool has(TokenId token) const { return token >= 0 && token < size(); }

  std::string_view spelling(TokenId token) const {
    const AddedToken* added = added_by_id_[token];
    return added != nullptr ? added->spelling : vocabulary_.spelling(token);
  }

  Vocabulary vocabulary_;
  std::unique_ptr<WordModel> model_;
  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  Decoder decoder_;
  AddedTokens added_tokens_;
  AddedTokenFinder raw_finder_;
  AddedTokenFinder normalized_finder_;
  std::vector<const AddedToken*> added_by_id_;  // has a place for every id
  StringList token_bytes_;                      // by id
  Framings framings_;
  std::optional<TokenId> eos_token_;
};

// Older checkpoints, which list no added tokens in their config, name special ones in a file apart.
Json read_config(const std::filesystem::path& folder) {
  const auto read_object = [&](std::string_view name) {
    std::error_code error;
    const std::filesystem::path path = folder / name;
    Json object = std::filesystem::exists(path, error) ? read_json_file(path) : Json::object();
    if (!object.is_object()) {
      throw StartupError("{} must hold an object, not {}", path.string(), object.kind());
    }
    return object;
  };
  Json config = read_object("tokenizer_config.json");
  if (config.find("added_tokens_decoder") == nullptr) {
    const Json special_tokens = read_object("special_tokens_map.json");
    for (const auto& [role, token] : special_tokens.as_object()) {
      config.set(role, token);
    }
  }
  return config;
}

constexpr std::string_view kTiktokenName = "tiktoken.model";

std::filesystem::path find_file(const std::filesystem::path& folder) {
  std::error_code error;
  const std::filesystem::path usual = folder / "tokenizer.json";
  const std::filesystem::path tiktoken = folder / kTiktokenName;
  return !exists(usual, error) && exists(tiktoken, error) ? tiktoken : usual;
}

TokenizerFile parse_file(const std::filesystem::path& path, std::string_view text,
                         const Json& config) {
  refuse_lfs_pointer(text, "the file");
  if (text.size() > std::numeric_limits<int32_t>::max()) {
    throw StartupError("the file is larger than 2 GiB");
  }
  return path.filename() == kTiktokenName ? parse_tiktoken_file(text, config)
                                          : parse_tokenizer_file(text);
}

}  // namespace
}  // namespace tokenization

bool Tokenizer::exists_in(const std::filesystem::path& folder) {
  return exists(tokenization::find_file(folder));
}

std::unique_ptr<Tokenizer> Tokenizer::load(const std::filesystem::path& folder) {
  const std::filesystem::path path = tokenization::find_file(folder);
  const Json config = tokenization::read_config(folder);
  return parse(read_text_file(path), config, path);
}

std::unique_ptr<Tokenizer> Tokenizer::parse(std::string_view text, const Json& config,
                                            const std::filesystem::path& path) {
  try {
    return std::make_unique<tokenization::Pipeline>(tokenization::parse_file(path, text, config),
                                                    config);
  } catch (const StartupError& error) {
    throw StartupError("{}: {}", path.string(), error.what());
  }
}

}  // namespace sapwood
