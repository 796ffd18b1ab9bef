#include "text/template/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/utf8.h"
#include "text/template/jinja/budget.h"

namespace sapwood::jinja {
namespace {

constexpr char32_t kDottedCapitalI = 0x130;
constexpr char32_t kIotaSubscript = 0x345;
constexpr char32_t kCapitalSigma = 0x3a3;
constexpr char32_t kIota = 0x3b9;
constexpr char32_t kFinalSigma = 0x3c2;

bool is_continuation(char byte) {
  return (byte & 0xc0) == 0x80;
}

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= first && category <= last;
}

bool is_stripped(std::string_view character, const std::string* set) {
  spend_steps(1);
  return set != nullptr ? search(*set, character) != std::string_view::npos
                        : is_space(decode_utf8(character).code);
}

std::u32string fold(char32_t code) {
  std::array<utf8proc_int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  return {folded.begin(), folded.begin() + std::clamp<int>(count, 0, folded.size())};
}

// The characters that grow in upper case are those that grow when folded, capitals aside.
void append_upper(std::string& out, char32_t code) {
  const std::u32string folded = fold(code);
  const bool grows = folded.size() > 1 && !is_upper(code);
  for (const char32_t part : grows ? folded : std::u32string(1, code)) {
    append_utf8(out, utf8proc_toupper(part));
  }
}

void append_title(std::string& out, char32_t code) {
  const std::u32string folded = fold(code);
  const char32_t simple = utf8proc_totitle(code);
  if (folded.size() == 1 || is_upper(code) || utf8proc_category(simple) == UTF8PROC_CATEGORY_LT) {
    append_utf8(out, simple);
    return;
  }
  bool first = true;
  for (const char32_t part : folded) {
    append_utf8(out, first ? utf8proc_totitle(part) : part == kIota ? kIotaSubscript : part);
    first = first && !is_cased(part);
  }
}

// Whether the first character of a range, passing over accents and apostrophes, is cased.
bool leads_to_cased(const auto& first, const auto& last) {
  const auto found = std::find_if_not(first, last, [](char32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK ||
           std::u32string_view(U"'.:·‘’").find(code) != std::u32string_view::npos;
  });
  return found != last && is_cased(*found);
}

void append_lower(std::string& out, std::u32string_view codes, size_t index) {
  if (codes[index] == kDottedCapitalI) {
    out += "i\u0307";
  } else if (codes[index] == kCapitalSigma && leads_to_cased(codes.rend() - index, codes.rend()) &&
             !leads_to_cased(codes.begin() + index + 1, codes.end())) {
    append_utf8(out, kFinalSigma);
  } else {
    append_utf8(out, utf8proc_tolower(codes[index]));
  }
}

}  // namespace

std::string_view take_character(std::string_view& text) {
  const auto next = std::find_if_not(text.begin() + 1, text.end(), is_continuation);
  const std::string_view character(text.begin(), next);
  text.remove_prefix(character.size());
  return character;
}

int64_t count_characters(std::string_view text) {
  spend_bytes(2 * text.size());
  return std::ssize(text) - std::ranges::count_if(text, is_continuation);
}

std::string_view substring(std::string_view text, int64_t start, int64_t stop) {
  const auto skip = [](std::string_view rest, int64_t count) {
    for (; count > 0 && !rest.empty(); --count) {
      take_character(rest);
    }
    return rest;
  };
  const std::string_view from_start = skip(text, start);
  const std::string_view from_stop = skip(from_start, stop - start);
  spend_bytes(2 * (text.size() - from_stop.size()));
  return from_start.substr(0, from_start.size() - from_stop.size());
}

std::u32string decode(std::string_view text) {
  spend_steps(text.size() / 2);
  std::u32string codes;
  while (!text.empty()) {
    codes += decode_utf8(take_character(text)).code;
  }
  return codes;
}

std::string encode(std::u32string_view codes) {
  std::string text;
  for (const char32_t code : codes) {
    append_utf8(text, code);
  }
  return text;
}

std::string reverse_characters(std::string_view text) {
  spend_steps(text.size() / 8);
  std::string reversed(text.size(), '\0');
  while (!text.empty()) {
    const std::string_view character = take_character(text);
    character.copy(reversed.data() + text.size(), character.size());
  }
  return reversed;
}

size_t search(std::string_view text, std::string_view needle, size_t from) {
  if (needle.empty()) {
    return from;
  }
  const auto* found = static_cast<const char*>(
      memmem(text.data() + from, text.size() - from, needle.data(), needle.size()));
  const size_t end = found != nullptr ? found - text.data() + needle.size() : text.size();
  spend_bytes(end - from);
  return found != nullptr ? end - needle.size() : std::string_view::npos;
}

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ') || code == 0x85 ||
         in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_decimal(char32_t code) {
  return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
}

// Beyond the decimals: raised, lowered and circled digits.
bool is_digit(char32_t code) {
  constexpr std::u32string_view kOthers = U"⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉⓪①②③④⑤⑥⑦⑧⑨";
  return is_decimal(code) || kOthers.find(code) != std::u32string_view::npos;
}

bool is_numeric(char32_t code) {
  constexpr std::u32string_view kHanNumerals = U"零一二三四五六七八九十百千万萬亿億兆";
  return in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO) ||
         kHanNumerals.find(code) != std::u32string_view::npos;
}

bool is_alphanumeric(char32_t code) {
  return is_letter(code) || is_numeric(code);
}

bool is_printable(char32_t code) {
  return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool is_lower(char32_t code) {
  return utf8proc_category(code) == UTF8PROC_CATEGORY_LL ||
         (utf8proc_tolower(code) == code && utf8proc_toupper(code) != code);
}

bool is_upper(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category == UTF8PROC_CATEGORY_LU ||
         (category != UTF8PROC_CATEGORY_LT && utf8proc_tolower(code) != code);
}

bool is_cased(char32_t code) {
  return is_lower(code) || is_upper(code) || utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
}

std::string_view strip_left(std::string_view text, const std::string* set) {
  for (std::string_view rest = text; !rest.empty() && is_stripped(take_character(rest), set);) {
    text = rest;
  }
  return text;
}

std::string_view strip_right(std::string_view text, const std::string* set) {
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && is_continuation(text[last])) {
      --last;
    }
    if (!is_stripped(text.substr(last), set)) {
      break;
    }
    text = text.substr(0, last);
  }
  return text;
}

std::string_view strip(std::string_view text, const std::string* set) {
  return strip_right(strip_left(text, set), set);
}

std::string change_case(std::string_view text, Case target) {
  const std::u32string codes = decode(text);
  std::string out;
  for (size_t index = 0; index < codes.size(); ++index) {
    const char32_t code = codes[index];
    const bool starts_word = index == 0 || (target == Case::kTitle && !is_cased(codes[index - 1]));
    if (target == Case::kFolded) {
      out += encode(fold(code));
    } else if (target == Case::kUpper || (target == Case::kSwapped && is_lower(code))) {
      append_upper(out, code);
    } else if (target == Case::kSwapped && !is_upper(code)) {
      append_utf8(out, code);
    } else if (starts_word && (target == Case::kTitle || target == Case::kCapitalized)) {
      append_title(out, code);
    } else {
      append_lower(out, codes, index);
    }
  }
  return out;
}

}  // namespace sapwood::jinja
