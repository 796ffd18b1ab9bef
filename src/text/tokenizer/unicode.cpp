#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/check.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode_versions.h"

namespace sapwood::tokenization {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == ' ' || code == 0x85 || code == 0xa0 ||
         code == 0x1680 || (code >= 0x2000 && code <= 0x200a) || code == 0x2028 || code == 0x2029 ||
         code == 0x202f || code == 0x205f || code == 0x3000;
}

int combining_class(utf8proc_int32_t code) {
  return utf8proc_get_property(code)->combining_class;
}

// A character that normalizing neither changes nor joins to the one before it. These few ranges
// hold most text, and spare it the table lookups.
bool is_settled(char32_t code) {
  return code < 0xa0 || (code >= 0x4e00 && code <= 0x9fff);
}

void append_decomposed(Codes& codes, char32_t code, NormalForm form) {
  std::array<utf8proc_int32_t, 18> parts;  // U+FDFA has the most
  const int options = UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0);
  const auto count =
      utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(),
                              static_cast<utf8proc_option_t>(options), nullptr);
  SAPWOOD_CHECK(count >= 0 && count <= std::ssize(parts));
  for (int index = 0; index < count; ++index) {
    codes.push_back(parts[index]);
  }
}

// utf8proc's own sort takes quadratic time on a long run of marks.
void order_marks(Codes& codes) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto run_end = std::find_if(run, codes.end(), is_starter);
    if (run_end - run > 1) {
      std::stable_sort(run, run_end, [](utf8proc_int32_t left, utf8proc_int32_t right) {
        return combining_class(left) < combining_class(right);
      });
    }
    run = run_end;
  }
}

// Moves decomposed `codes` to the end of `text`, in the wanted form.
void flush(Codes& codes, NormalForm form, std::string& text) {
  order_marks(codes);
  if (form.composed) {
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  }
  for (const utf8proc_int32_t code : codes) {
    append_utf8(text, code);
  }
  codes.clear();
}

// The length of the start of `text` that is normal in every form. It leaves out the last settled
// character before an unsettled one, as the two may compose.
size_t settled_bytes(std::string_view text) {
  size_t last = 0;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = first_character(text.substr(offset));
    if (!is_settled(character.code)) {
      return last;
    }
    last = offset;
    offset += character.bytes;
  }
  return text.size();
}

}  // namespace

size_t valid_bytes(std::string_view bytes) {
  const auto* const data = reinterpret_cast<const utf8proc_uint8_t*>(bytes.data());
  const auto size = std::ssize(bytes);
  utf8proc_ssize_t offset = 0;
  while (offset < size) {
    utf8proc_int32_t code = 0;
    const auto length =
        data[offset] < 0x80 ? 1 : utf8proc_iterate(data + offset, size - offset, &code);
    if (length < 0) {
      break;
    }
    offset += length;
  }
  return offset;
}

size_t leading_space_bytes(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && is_space(first_character(rest).code)) {
    rest.remove_prefix(first_character(rest).bytes);
  }
  return text.size() - rest.size();
}

size_t trailing_space_bytes(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && is_space(last_character(rest).code)) {
    rest.remove_suffix(last_character(rest).bytes);
  }
  return text.size() - rest.size();
}

bool is_mark(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  const bool was_mark_in_unicode_9 = code == 0x1cf2 || code == 0x1cf3;
  return was_mark_in_unicode_9 ||
         (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME &&
          !escapes_normalization(code));
}

std::string lowercase(std::string_view text) {
  std::string lowered;
  lowered.reserve(text.size());
  while (!text.empty()) {
    const Character character = first_character(text);
    append_utf8(lowered, utf8proc_tolower(static_cast<utf8proc_int32_t>(character.code)));
    if (character.code == U'İ') {  // the only one that becomes two: it keeps its dot
      append_utf8(lowered, 0x307);
    }
    text.remove_prefix(character.bytes);
  }
  return lowered;
}

std::string normalize(std::string_view text, NormalForm form) {
  std::string normal;
  normal.reserve(text.size());
  Codes codes;
  while (!text.empty()) {
    const size_t settled = settled_bytes(text);
    normal += text.substr(0, settled);
    text.remove_prefix(settled);
    for (bool is_first = true; !text.empty(); is_first = false) {
      const Character character = first_character(text);
      if (!is_first && is_settled(character.code)) {
        break;
      }
      if (escapes_normalization(character.code)) {
        flush(codes, form, normal);
        append_utf8(normal, character.code);
      } else {
        append_decomposed(codes, character.code, form);
      }
      text.remove_prefix(character.bytes);
    }
    flush(codes, form, normal);
  }
  return normal;
}

}  // namespace sapwood::tokenization
