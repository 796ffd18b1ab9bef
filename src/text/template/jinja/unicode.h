// Python's view of UTF-8 text: positions count characters, and classes and cases are Unicode's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sapwood::jinja {

// Removes the first character from `text`, which must not be empty, and returns its bytes.
std::string_view take_character(std::string_view& text);

int64_t count_characters(std::string_view text);

// The characters from `start` up to `stop`, where 0 <= start <= stop. Both may lie past the end.
std::string_view substring(std::string_view text, int64_t start, int64_t stop);

std::u32string decode(std::string_view text);
std::string encode(std::u32string_view codes);
std::string reverse_characters(std::string_view text);

// As std::string_view::find, but in linear time whatever the needle.
size_t search(std::string_view text, std::string_view needle, size_t from = 0);

bool is_space(char32_t code);
bool is_letter(char32_t code);
bool is_decimal(char32_t code);
bool is_digit(char32_t code);
bool is_numeric(char32_t code);
bool is_alphanumeric(char32_t code);
bool is_printable(char32_t code);
bool is_lower(char32_t code);
bool is_upper(char32_t code);
bool is_cased(char32_t code);

// Each removes the characters in `set`, or whitespace if `set` is null.
std::string_view strip_left(std::string_view text, const std::string* set = nullptr);
std::string_view strip_right(std::string_view text, const std::string* set = nullptr);
std::string_view strip(std::string_view text, const std::string* set = nullptr);

enum class Case { kLower, kUpper, kCapitalized, kTitle, kSwapped, kFolded };

// One character may become several: "ß" in upper case is "SS".
std::string change_case(std::string_view text, Case target);

}  // namespace sapwood::jinja
