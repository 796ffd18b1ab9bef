// The table is the size of a trie in bytes, the trie as a double array of 32-bit units, and the
// replacements, each ending with a zero byte.
#include "text/tokenizer/character_map.h"

#include <utf8proc.h>

#include <cstring>
#include <optional>

#include "base/base64.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

// A grapheme of at most this many bytes is looked up whole, and a longer one by its characters.
constexpr size_t kMaxWholeBytes = 5;

struct Unit {
  bool has_leaf() const { return (bits >> 8 & 1) != 0; }
  uint32_t label() const { return bits & 0x800000ff; }
  uint32_t offset() const { return bits >> 10 << ((bits & 0x200) >> 6); }
  uint32_t value() const { return bits & 0x7fffffff; }

  uint32_t bits = 0;
};

size_t first_grapheme_bytes(std::string_view text) {
  const auto is_plain = [](char byte) { return byte >= ' ' && byte < 0x7f; };
  if (text.size() == 1 || (is_plain(text[0]) && is_plain(text[1]))) {
    return 1;
  }
  Character last = first_character(text);
  size_t bytes = last.bytes;
  for (utf8proc_int32_t state = 0; bytes < text.size(); bytes += last.bytes) {
    const Character next = first_character(text.substr(bytes));
    if (utf8proc_grapheme_break_stateful(static_cast<utf8proc_int32_t>(last.code),
                                         static_cast<utf8proc_int32_t>(next.code), &state)) {
      break;
    }
    last = next;
  }
  return bytes;
}

class CharacterMap {
 public:
  explicit CharacterMap(std::string_view table) {
    uint32_t trie_bytes = 0;
    table.copy(reinterpret_cast<char*>(&trie_bytes), sizeof trie_bytes);
    if (trie_bytes < sizeof(Unit) || table.size() < sizeof trie_bytes + uint64_t{trie_bytes}) {
      throw StartupError("the precompiled_charsmap of Precompiled is not a whole table in base64");
    }
    units_.resize(trie_bytes / sizeof(Unit));
    table.copy(reinterpret_cast<char*>(units_.data()), units_.size() * sizeof(Unit),
               sizeof trie_bytes);
    replacements_ = table.substr(sizeof trie_bytes + trie_bytes);
    if (valid_bytes(replacements_) < replacements_.size()) {
      throw StartupError("the replacements of Precompiled are not valid UTF-8");
    }
  }

  void operator()(Passage& passage) const {
    std::string mapped;
    mapped.reserve(passage.text.size());
    for (std::string_view rest = passage.text; !rest.empty();) {
      const std::string_view grapheme = rest.substr(0, first_grapheme_bytes(rest));
      append_mapped(grapheme, mapped);
      rest.remove_prefix(grapheme.size());
    }
    passage.text = std::move(mapped);
  }

 private:
  void append_mapped(std::string_view grapheme, std::string& mapped) const {
    if (const auto whole = grapheme.size() <= kMaxWholeBytes ? find(grapheme) : std::nullopt) {
      mapped += *whole;
      return;
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, first_character(grapheme).bytes);
      mapped += find(character).value_or(character);
      grapheme.remove_prefix(character.size());
    }
  }

  // The replacement for the shortest start of `key` that has one. It stands for all of the key.
  std::optional<std::string_view> find(std::string_view key) const {
    size_t place = units_[0].offset();
    for (const unsigned char byte : key) {
      place ^= byte;
      if (byte == 0 || place >= units_.size() || units_[place].label() != byte) {
        return std::nullopt;
      }
      const Unit unit = units_[place];
      place ^= unit.offset();
      if (unit.has_leaf()) {
        return replacement_at(place);
      }
    }
    return std::nullopt;
  }

  // A leaf of a damaged table may point anywhere.
  std::optional<std::string_view> replacement_at(size_t leaf) const {
    const size_t start = leaf < units_.size() ? units_[leaf].value() : replacements_.size();
    if (start >= replacements_.size() || (replacements_[start] & 0xc0) == 0x80) {
      return std::nullopt;
    }
    return &replacements_[start];
  }

  std::vector<Unit> units_;
  std::string replacements_;
};

}  // namespace

Normalizer::Step map_characters(const Json& step) {
  return CharacterMap(decode_base64(string_field(step, "precompiled_charsmap")).value_or(""));
}

}  // namespace sapwood::tokenization
