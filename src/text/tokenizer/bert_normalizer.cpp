#include "text/tokenizer/bert_normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <span>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/unicode.h"
#include "text/tokenizer/unicode_versions.h"

namespace sapwood::tokenization {
namespace {

using Range = std::pair<char32_t, char32_t>;

constexpr Range kIdeographs[] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},
                                 {0x20000, 0x2a6df}, {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf},
                                 {0x2f800, 0x2fa1f}};

// Hugging Face takes these categories from Unicode 8. The tables hold what has changed since, less
// the marks that `escapes_normalization` knows.
constexpr Range kLaterFormats[] = {
    {0x890, 0x891}, {0x8e2, 0x8e2}, {0x110cd, 0x110cd}, {0x13430, 0x1343f}};
constexpr Range kLaterMarks[] = {
    {0x8d4, 0x8e1},     {0x1885, 0x1886},   {0x1dfb, 0x1dfb},   {0xa8c5, 0xa8c5},
    {0xa9bd, 0xa9bd},   {0x1123e, 0x1123e}, {0x11438, 0x1143f}, {0x11442, 0x11444},
    {0x11446, 0x11446}, {0x11c30, 0x11c36}, {0x11c38, 0x11c3d}, {0x11c3f, 0x11c3f},
    {0x11c92, 0x11ca7}, {0x11caa, 0x11cb0}, {0x11cb2, 0x11cb3}, {0x11cb5, 0x11cb6},
    {0x1e000, 0x1e006}, {0x1e008, 0x1e018}, {0x1e01b, 0x1e021}, {0x1e023, 0x1e024},
    {0x1e026, 0x1e02a}, {0x1e944, 0x1e94a}};
constexpr Range kFormerMarks[] = {{0x1734, 0x1734}};

bool is_among(std::span<const Range> ranges, char32_t code) {
  const auto range = std::ranges::lower_bound(ranges, code, {}, &Range::second);
  return range != ranges.end() && range->first <= code;
}

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool is_control(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  const bool is_layout = code == '\t' || code == '\n' || code == '\r';
  return (category == UTF8PROC_CATEGORY_CC && !is_layout) || category == UTF8PROC_CATEGORY_CO ||
         (category == UTF8PROC_CATEGORY_CF && !is_among(kLaterFormats, code)) || code == 0xfffd;
}

bool is_accent(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_MN
             ? !escapes_normalization(code) && !is_among(kLaterMarks, code)
             : is_among(kFormerMarks, code);
}

struct BertNormalizer {
  void operator()(Passage& passage) const {
    rewrite_characters(passage, [this](std::string& out, char32_t code, std::string_view bytes) {
      if (cleans && is_control(code)) {
        return;
      }
      if (parts_ideographs && is_among(kIdeographs, code)) {
        out.append(" ").append(bytes).append(" ");
      } else {
        out += cleans && leading_space_bytes(bytes) > 0 ? " " : bytes;
      }
    });
    if (strips_accents) {
      passage.text = normalize(passage.text, {.compatibility = false, .composed = false});
      rewrite_characters(passage, [](std::string& out, char32_t code, std::string_view bytes) {
        out += is_accent(code) ? "" : bytes;
      });
    }
    if (lowers) {
      passage.text = lowercase(passage.text);
    }
  }

  bool cleans;
  bool parts_ideographs;
  bool strips_accents;
  bool lowers;
};

}  // namespace

Normalizer::Step normalize_as_bert(const Json& step) {
  const bool lowers = bool_field(step, "lowercase", true);
  return BertNormalizer{.cleans = bool_field(step, "clean_text", true),
                        .parts_ideographs = bool_field(step, "handle_chinese_chars", true),
                        .strips_accents = bool_field(step, "strip_accents", lowers),
                        .lowers = lowers};
}

}  // namespace sapwood::tokenization
