// Writes the tokenizer.json that a GGUF file's vocabulary stands for. The file keeps the tokens
// and the merges, but only a name for how text is split into words.
#include <algorithm>
#include <unordered_map>

#include "checkpoint/gguf/container.h"
#include "checkpoint/gguf/gguf.h"

namespace sapwood::gguf {
namespace {

enum TokenType : int64_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused };

constexpr std::string_view kSpaceMark = "\u2581";

// Patterns are facts of each vocabulary: any other would give other tokens.
constexpr std::string_view kContractions = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
constexpr std::string_view kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

std::vector<std::string> gpt4_pattern(std::string_view digits) {
  return {format(R"({}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{})",
                 kContractions, digits, kSpaces)};
}

// Words end where lower case turns to upper case.
std::vector<std::string> cased_pattern(std::string_view ending, std::string_view digits) {
  return {format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})",
                 R"([^\r\n\p{L}\p{N}]?)", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                 R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending, digits, kSpaces)};
}

std::vector<std::string> deepseek_patterns() {
  return {
      R"(\p{N}{1,3})", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
      R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" +
          std::string(kSpaces)};
}

struct Splitting {
  std::vector<std::string> names;
  std::vector<std::string> patterns;
  bool uses_gpt2_pattern = false;  // after those
  bool prefers_whole_words = false;
  bool composes = false;  // NFC
  bool adds_bos = false;  // unless the file says otherwise
};

Splitting find_splitting(const Container& container) {
  constexpr std::string_view kOne = R"(\p{N})";
  constexpr std::string_view kThree = R"(\p{N}{1,3})";
  const std::vector<Splitting> known = {
      {{"gpt-2"}, {}, true},
      {{"smollm", "starcoder"}, {std::string(kOne)}, true},
      {{"llama-bpe", "llama3", "llama-v3"}, gpt4_pattern(kThree), false, true, false, true},
      {{"smaug-bpe", "glm4", "chatglm-bpe"}, gpt4_pattern(kThree), false, true},
      {{"dbrx"}, gpt4_pattern(kThree)},
      {{"qwen2", "deepseek-r1-qwen"}, gpt4_pattern(kOne), false, false, true},
      {{"gpt-4o"}, cased_pattern(format("{}?", kContractions), kThree), false, true},
      {{"tekken"}, cased_pattern("", kOne), false, true, false, true},
      {{"deepseek-v3"}, deepseek_patterns()},
  };
  const Json& name = container.metadata["tokenizer.ggml.pre"];
  for (const Splitting& splitting : known) {
    if (name.is_null() ||
        (name.is_string() && std::ranges::count(splitting.names, name.as_string()) > 0)) {
      return splitting;
    }
  }
  throw StartupError(
      "{}: the pre-tokenizer {} is not supported; name the original model with --tokenizer-path",
      container.origin(), name.dump());
}

class Vocabulary {
 public:
  explicit Vocabulary(const Container& container)
      : container_(container),
        tokens_(list("tokens", &Json::is_string)),
        types_(list("token_type", &Json::is_integer)) {
    ids_.reserve(tokens_.size());
    for (int id = 0; id < std::ssize(tokens_); ++id) {
      // Converters pad the list to the size of the embedding.
      if (!text(id).empty() && (type(id) != kUnused || !text(id).starts_with("[PAD"))) {
        ids_.emplace(text(id), id);
      }
    }
  }

  bool empty() const { return tokens_.empty(); }
  const Json& key(std::string_view name) const {
    return container_.metadata[format("tokenizer.ggml.{}", name)];
  }
  bool flag(std::string_view name, bool fallback) const {
    return key(name).is_bool() ? key(name).as_bool() : fallback;
  }

  // The text of the token with a role such as "bos", or null.
  Json role(std::string_view name) const {
    const Json& id = key(format("{}_token_id", name));
    const bool exists =
        id.is_integer() && id.as_integer() >= 0 && id.as_integer() < std::ssize(tokens_);
    return exists && is_listed(static_cast<int>(id.as_integer())) ? tokens_[id.as_integer()]
                                                                  : Json();
  }

  Json ids() const {
    Json::Object members;
    for (int id = 0; id < std::ssize(tokens_); ++id) {
      if (is_listed(id)) {
        members.emplace_back(text(id), id);
      }
    }
    return members;
  }

  Json added_tokens(bool strips_after_markers) const {
    Json added = Json::array();
    for (int id = 0; id < std::ssize(tokens_); ++id) {
      if (type(id) >= kUnknown && type(id) <= kUserDefined && is_listed(id)) {
        const bool strips =
            strips_after_markers && text(id).starts_with("<|") && text(id) != "<|endoftext|>";
        added.push_back(Json::object({{"id", id},
                                      {"content", text(id)},
                                      {"special", type(id) != kUserDefined},
                                      {"normalized", false},
                                      {"rstrip", strips}}));
      }
    }
    return added;
  }

  // SentencePiece joins the neighbours that make the token with the best score.
  Json merges_by_score() const {
    const Json::Array& scores = list("scores", &Json::is_number);
    std::vector<int> order;
    for (int id = 0; id < std::ssize(tokens_) && id < std::ssize(scores); ++id) {
      if (type(id) == kNormal && is_listed(id)) {
        order.push_back(id);
      }
    }
    std::ranges::stable_sort(order, std::greater(), [&](int id) { return scores[id].as_number(); });
    Json merges = Json::array();
    for (const int id : order) {
      constexpr size_t kMaxTokenBytes = 1024;  // trying every cut takes quadratic time
      const std::string_view whole = text(id);
      if (whole.size() > kMaxTokenBytes) {
        throw StartupError("{}: token {} is longer than {} bytes", container_.origin(), id,
                           kMaxTokenBytes);
      }
      for (size_t cut = 1; cut < whole.size(); ++cut) {
        if (ids_.contains(whole.substr(0, cut)) && ids_.contains(whole.substr(cut))) {
          merges.push_back(Json::array({whole.substr(0, cut), whole.substr(cut)}));
        }
      }
    }
    return merges;
  }

  Json frame(bool adds_bos) const {
    Json pieces = Json::array();
    Json special = Json::object();
    const auto add = [&](const std::string& name, bool by_default) {
      if (flag(format("add_{}_token", name), by_default) && !role(name).is_null()) {
        pieces.push_back(Json::object({{"SpecialToken", Json::object({{"id", name}})}}));
        special.set(name, Json::object({{"ids", Json::array({key(name + "_token_id")})}}));
      }
    };
    add("bos", adds_bos);
    pieces.push_back(Json::object({{"Sequence", Json::object({{"id", "A"}})}}));
    add("eos", false);
    return Json::object(
        {{"type", "TemplateProcessing"}, {"single", pieces}, {"special_tokens", special}});
  }

 private:
  const Json::Array& list(std::string_view name, bool (Json::*is_item)() const) const {
    static const Json::Array kNone;
    const Json& value = key(name);
    if (!value.is_null() &&
        (!value.is_array() || !std::ranges::all_of(value.as_array(), is_item))) {
      throw StartupError("{}: tokenizer.ggml.{} has the wrong type", container_.origin(), name);
    }
    return value.is_null() ? kNone : value.as_array();
  }

  const std::string& text(int id) const { return tokens_[id].as_string(); }
  int64_t type(int id) const { return id < std::ssize(types_) ? types_[id].as_integer() : kNormal; }
  bool is_listed(int id) const {
    const auto found = ids_.find(text(id));
    return found != ids_.end() && found->second == id;
  }

  const Container& container_;
  const Json::Array& tokens_;
  const Json::Array& types_;
  std::unordered_map<std::string_view, int> ids_;  // of the first token with each text
};

Json step(std::string_view type, std::initializer_list<Json::Member> fields = {}) {
  Json result = Json::object(fields);
  result.set("type", type);
  return result;
}

Json replacement(std::string_view text, std::string_view content) {
  return step("Replace", {{"pattern", Json::object({{"String", text}})}, {"content", content}});
}

void describe_byte_level(const Container& container, const Vocabulary& vocabulary, Json& model,
                         Json& file) {
  const Splitting splitting = find_splitting(container);
  Json steps = Json::array();
  for (const std::string& pattern : splitting.patterns) {
    steps.push_back(step("Split", {{"pattern", Json::object({{"Regex", pattern}})},
                                   {"behavior", "Isolated"},
                                   {"invert", false}}));
  }
  steps.push_back(
      step("ByteLevel", {{"add_prefix_space", false}, {"use_regex", splitting.uses_gpt2_pattern}}));
  file.set("normalizer", splitting.composes ? step("NFC") : Json());
  file.set("pre_tokenizer", step("Sequence", {{"pretokenizers", steps}}));
  file.set("post_processor", vocabulary.frame(splitting.adds_bos));
  file.set("decoder", step("ByteLevel"));
  model.set("ignore_merges", splitting.prefers_whole_words);
  model.set("merges",
            vocabulary.key("merges").is_null() ? Json::array() : vocabulary.key("merges"));
}

void describe_sentencepiece(const Vocabulary& vocabulary, Json& model, Json& file) {
  Json normalizers = Json::array();
  Json decoders = Json::array({replacement(kSpaceMark, " "), step("ByteFallback"), step("Fuse")});
  if (vocabulary.flag("add_space_prefix", true)) {
    normalizers.push_back(step("Prepend", {{"prepend", kSpaceMark}}));
    decoders.push_back(step("Strip", {{"content", " "}, {"start", 1}, {"stop", 0}}));
  }
  normalizers.push_back(replacement(" ", kSpaceMark));
  file.set("normalizer", step("Sequence", {{"normalizers", normalizers}}));
  file.set("post_processor", vocabulary.frame(/*adds_bos=*/true));
  file.set("decoder", step("Sequence", {{"decoders", decoders}}));
  model.set("byte_fallback", true);
  model.set("fuse_unk", true);
  model.set("unk_token", vocabulary.role("unknown"));
  model.set("merges", vocabulary.merges_by_score());
}

Json read_settings(const Container& container, const Vocabulary& vocabulary) {
  Json settings = Json::object({{"bos_token", vocabulary.role("bos")},
                                {"eos_token", vocabulary.role("eos")},
                                {"unk_token", vocabulary.role("unknown")},
                                {"pad_token", vocabulary.role("padding")}});
  if (const Json& standard = container.metadata["tokenizer.chat_template"]; !standard.is_null()) {
    Json templates = Json::object({{"default", standard}});
    if (const Json* for_tools = container.metadata.find("tokenizer.chat_template.tool_use")) {
      templates.set("tool_use", *for_tools);
    }
    settings.set("chat_template", std::move(templates));
  }
  return settings;
}

}  // namespace

Json read_template_settings(const std::filesystem::path& path) {
  const Container container(path);
  return read_settings(container, Vocabulary(container));
}

TokenizerFiles read_tokenizer(const std::filesystem::path& path) {
  const Container container(path);
  const Vocabulary vocabulary(container);
  if (vocabulary.empty()) {
    throw StartupError(
        "{} has no vocabulary; name a model that has one with "
        "--tokenizer-path, or serve token ids with --skip-tokenizer-init",
        container.origin());
  }
  const Json& kind = vocabulary.key("model");
  const bool is_phi3 = kind == "llama" && container.metadata["general.architecture"] == "phi3";
  Json file = Json::object({{"added_tokens", vocabulary.added_tokens(is_phi3)}});
  Json model = step("BPE");
  model.set("vocab", vocabulary.ids());
  if (kind == "gpt2") {
    describe_byte_level(container, vocabulary, model, file);
  } else if (kind == "llama") {
    describe_sentencepiece(vocabulary, model, file);
  } else {
    throw StartupError(
        "{}: the tokenizer model {} is not supported; name the original model with "
        "--tokenizer-path",
        container.origin(), kind.dump());
  }
  file.set("model", std::move(model));
  return {file.dump(), read_settings(container, vocabulary)};
}

}  // namespace sapwood::gguf
