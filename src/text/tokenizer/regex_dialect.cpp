#include "text/tokenizer/regex_dialect.h"

#include <cctype>
#include <vector>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

constexpr int kMaxDepth = 64;

// Members of sets. PCRE2's own \s takes U+180E, and its \w leaves out marks.
constexpr std::string_view kSpace =
    R"(\t-\r\x20\x85\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000})";
constexpr std::string_view kWord = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
constexpr std::string_view kLatinNumbers = R"(\xb2\xb3\xb9\xbc-\xbe)";  // in \w, but not in [\w]
constexpr std::string_view kHexDigit = "0-9A-Fa-f";

// A set of characters. PCRE2 has no nested sets or intersections, so those become groups.
struct Set {
  std::string members;              // as written between brackets
  std::vector<std::string> others;  // atoms that match one character

  std::string atom(bool negated) const {
    if (others.empty()) {
      return sapwood::format("[{}{}]", negated ? "^" : "", members);
    }
    const std::string any = join(others, "|") + (members.empty() ? "" : "|[" + members + "]");
    return negated ? "(?:(?!" + any + ")(?s:.))" : "(?:" + any + ")";
  }
};

class Translator {
 public:
  explicit Translator(std::string_view source) : rest_(source) {}

  std::string translate() {
    std::string pattern = alternatives(0);
    if (!rest_.empty()) {
      throw StartupError("a parenthesis closes nothing");
    }
    return pattern;
  }

 private:
  bool accept(std::string_view text) {
    const bool found = rest_.starts_with(text);
    rest_.remove_prefix(found ? text.size() : 0);
    return found;
  }

  std::string take(size_t bytes) {
    if (bytes > rest_.size()) {
      throw StartupError("it ends too soon");
    }
    std::string taken(rest_.substr(0, bytes));
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string take_character() { return take(rest_.empty() ? 1 : first_character(rest_).bytes); }

  std::string take_until(char end) {
    std::string taken = take(rest_.find(end));
    rest_.remove_prefix(1);
    return taken;
  }

  static void check_depth(int depth) {
    if (depth > kMaxDepth) {
      throw StartupError("it is nested more than {} levels deep", kMaxDepth);
    }
  }

  std::string alternatives(int depth) {
    check_depth(depth);
    std::string pattern;
    while (!rest_.empty() && rest_[0] != ')') {
      pattern += accept("|") ? "|" : repeated(atom(depth));
    }
    return pattern;
  }

  // A second quantifier repeats the first, so x{1,3}+ is not possessive and x{2}? is not lazy.
  std::string repeated(std::string pattern) {
    bool has_quantifier = false;
    for (std::string next = quantifier(); !next.empty(); next = quantifier()) {
      if (has_quantifier) {
        pattern = sapwood::format("(?:{})", pattern);
      }
      pattern += next;
      has_quantifier = true;
    }
    return pattern;
  }

  std::string quantifier() {
    if (rest_.find_first_of("*+?") == 0) {
      return take(rest_.find_first_of("+?", 1) == 1 ? 2 : 1);
    }
    const size_t close = rest_.find_first_not_of("0123456789,", 1);
    if (!rest_.starts_with('{') || close == std::string_view::npos || rest_[close] != '}' ||
        rest_.find_first_not_of(',', 1) == close) {
      return "";
    }
    std::string bounds = take(close + 1);
    if (bounds[1] == ',') {
      bounds.insert(1, "0");
    }
    const bool is_lazy = bounds.find(',') != std::string::npos && accept("?");
    return is_lazy ? bounds + "?" : bounds;
  }

  std::string atom(int depth) {
    if (accept("(")) {
      return group(depth + 1);
    }
    if (accept("[")) {
      return bracketed_set(depth + 1);
    }
    return accept("\\") ? escaped_atom() : take_character();
  }

  std::string group(int depth) {
    std::string opening = "(";
    if (accept("?")) {
      for (const std::string_view kind : {":", "=", "!", "<=", "<!", ">", "i:", "-i:"}) {
        if (accept(kind)) {
          opening = sapwood::format("(?{}", kind);
          break;
        }
      }
      if (opening == "(" && accept("i)")) {  // takes in the rest of its group, alternatives too
        return "(?i:" + alternatives(depth) + ")";
      }
      if (opening == "(") {
        throw StartupError("the group (?{} is not supported", take_character());
      }
    }
    const std::string inside = alternatives(depth);
    return opening + inside + take(1);
  }

  std::string escaped_atom() {
    std::string word = sapwood::format("[{}{}]", kWord, kLatinNumbers);
    if (accept("w")) {
      return word;
    }
    if (accept("W")) {
      return "[^" + word.substr(1);
    }
    if (accept("b")) {
      return sapwood::format("(?:(?<={0})(?!{0})|(?<!{0})(?={0}))", word);
    }
    if (rest_.find_first_of("AZz") == 0) {
      return "\\" + take(1);
    }
    Set set;
    add_escape(set);
    return set.members.empty() ? set.others.front() : set.atom(/*negated=*/false);
  }

  std::string bracketed_set(int depth) {
    check_depth(depth);
    const bool negated = accept("^");
    Set set = set_operand(depth);
    while (accept("&&")) {
      const std::string left = set.atom(/*negated=*/false);
      const std::string right = set_operand(depth).atom(/*negated=*/false);
      set = {.others = {sapwood::format("(?={}){}", left, right)}};
    }
    take(1);
    return set.atom(negated);
  }

  Set set_operand(int depth) {
    Set set;
    do {
      if (rest_.starts_with("[:")) {
        throw StartupError("POSIX classes such as [:alpha:] are not supported");
      }
      if (accept("[")) {
        set.others.push_back(bracketed_set(depth + 1));
      } else if (accept("\\")) {
        add_escape(set);
      } else {
        const std::string character = take_character();
        set.members += character == "^" || character == "]" ? "\\" + character : character;
      }
    } while (!rest_.starts_with(']') && !rest_.starts_with("&&"));
    return set;
  }

  void add_escape(Set& set) {
    const std::string name = take_character();
    const auto letter = static_cast<unsigned char>(name[0]);
    const int lower = std::tolower(letter);
    if (lower == 's' || lower == 'w' || lower == 'h') {
      const std::string_view members = lower == 's' ? kSpace : lower == 'w' ? kWord : kHexDigit;
      if (letter == lower) {
        set.members += members;
      } else {
        set.others.push_back(sapwood::format("[^{}]", members));
      }
    } else if (lower == 'p' && accept("{")) {
      const bool negated = accept("^") != (letter == 'P');
      set.members += sapwood::format("\\{}{{{}}}", negated ? 'P' : 'p', property(take_until('}')));
    } else if (letter == 'u' || letter == 'x') {
      set.members += "\\x{" + (accept("{") ? take_until('}') : take(letter == 'u' ? 4 : 2)) + "}";
    } else if (letter == 'v') {
      set.members += "\\x0b";
    } else if (std::isalnum(letter) == 0 || name.find_first_of("dDtnrfae") == 0) {
      set.members += "\\" + name;
    } else {
      throw StartupError("\\{} is not supported", name);
    }
  }

  // For PCRE2 a bare script name also takes the characters that are only used with that script.
  static std::string property(const std::string& name) {
    const bool is_category = name.size() <= 2 && name != "Yi";
    const bool is_binary = name == "Alphabetic" || name == "White_Space" || name == "Uppercase" ||
                           name == "Lowercase" || name == "Any" || name.starts_with("Emoji");
    return is_category || is_binary ? name : "sc=" + name;
  }

  std::string_view rest_;
};

}  // namespace

std::string translate_regex(std::string_view source) {
  return Translator(source).translate();
}

}  // namespace sapwood::tokenization
